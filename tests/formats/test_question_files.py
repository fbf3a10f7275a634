import csv
import io
import json
import sys
from collections import Counter

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import InputWarning
from mlx_referee.formats.parquet import parquet_rows
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question
from mlx_referee.storage.bundled import EXAMPLES
from support.challenges import referee

HEADER = [
    "Pre-Revision Question",
    "Question",
    "Correct Answer",
    *(f"Incorrect Answer {n}" for n in (1, 2, 3)),
    "Record ID",
]
ROWS = [
    ["old", 'A "dry" cell, at 25 °C;\n\nwhich ion moves?', "Zn²", "1,5", "a; b", "007", "r1"],
    ["old", "Which gas is lightest?", "Hydrogen", "Helium", "Neon", "Helium", "r2"],
]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="questions.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_questions(tmp_path / name, **options).cases

    return read


def test_gpqa_options_are_shuffled_reproducibly_and_the_key_follows(read):
    first, second = read(table([HEADER, *ROWS]))
    assert (first.id, first.expected_response) == ("r1", "Zn²")
    assert first.prompt.startswith(f"{ROWS[0][1]}\n\nA) ")
    assert all(f") {option}\n" in first.prompt for option in ROWS[0][2:6])
    assert f"\n{first.answer_key}) Zn²\n" in first.prompt
    assert second.prompt.count("Helium") == 1
    assert read(table([HEADER, *ROWS[::-1]])) == (second, first)
    many = read(table([HEADER[1:6], *([f"Question {n}", *"wxyz"] for n in range(200))]))
    assert min(Counter(question.answer_key for question in many)[key] for key in "ABCD") > 30


CLEAN = table([HEADER, *ROWS])
SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": table([HEADER, *ROWS], "\t").replace("\n", "\r\n").encode("utf-16"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no-break spaces": CLEAN.replace("Which gas", "Which\xa0gas"),
    "semicolons": "sep=;\n" + table([HEADER, *ROWS], ";"),
    "all quoted": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "header case and spaces": table([[f" {h.upper().replace(' ', '_')} " for h in HEADER], *ROWS]),
    "title rows": table([["Questions", "", ""], [], ["From 3 May, draft"], HEADER, *ROWS]),
    "blank rows": table([HEADER, [], ROWS[0], [""] * 7, ROWS[1], [" "]]),
    "an empty column each side": table([["", *row, ""] for row in [HEADER, *ROWS]]),
    "a repeated header": table([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "JSON": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
    "JSON Lines": "\n\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED[form]) == read(CLEAN)


def test_other_names_for_gpqas_columns_keep_the_options(read):
    gpqa = read("Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2\nWhich?,x,y,z\n")
    assert read("Question,Correct,Wrong 1,Wrong 2\nWhich?,x,y,z\n") == gpqa
    assert (
        read('{"question": "Which?", "correct_answer": "x", "incorrect_answers": ["y", "z"]}')
        == gpqa
    )


def test_a_plain_table_and_an_mlxfast_file_keep_what_they_say(read):
    assert read("Question,Answer\nHow many?,007\n") == (
        Question(id="q1", prompt="How many?", expected_response="007"),
    )
    case = {
        "id": 7,
        "prompt": "P",
        "answer_key": "B",
        "accepted_token_sequences": [[1, 2]],
        "accepted_responses": ["B."],
    }
    assert read(json.dumps({"version": 1, "cases": [case]})) == (
        Question(
            id="7",
            prompt="P",
            answer_key="B",
            accepted_token_sequences=((1, 2),),
            accepted_responses=("B.",),
        ),
    )


@pytest.mark.parametrize(
    "content",
    [
        "question,A,B,answer\nWhich?,x,y,b\n",
        '{"question": "Which?", "choices": ["x", "y"], "answer": "y"}',
        '{"question": "Which?", "choices": {"A": "x", "B": "y"}, "answer": "B", "score": NaN}',
        '{"question": "Which?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}',
        '{"question": "Which?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}',
        '{"question": {"stem": "Which?", "choices": [{"label": "B", "text": "x"}, {"label": "A", "text": "y"}]}, "answerKey": "A"}',
    ],
)
def test_options_that_are_already_in_order_stay_in_it(read, content):
    (question,) = read(content)
    assert question.prompt.startswith("Which?\n\nA) x\nB) y\n")
    assert (question.answer_key, question.expected_response) == ("B", "y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nIf hot, why?,SECRET\n", "row 2: has more cells than the header"),
        (
            'question,answer\n"a\nb",c\n"SECRET,d\ne,f\n',
            "row 3 (line 4): a double quote is not closed",
        ),
        ("question,answer\na,b\nTotal: SECRET\n", "row 3: has no answer"),
        ("question,answer\n,SECRET\n", "row 2: has no question"),
        ("question,answer\nSECRET,a\nSECRET,b\n", "row 3: has the same question as row 2"),
        ("question,prompt,answer\na,b,c\n", "row 1: two columns could be the question"),
        (
            "question,answer,incorrect answer 1\na,SECRET,SECRET\n",
            "row 2: its correct answer is also among",
        ),
        ("a,b\nSECRET,d\n", "has no header row with a question column"),
        ("Question,Solution\na,SECRET\n", "row 1: only the question column is known"),
        ('[{"question": "a", "choices": ["1", "2", "3"], "answer": 2}]', "could be a position"),
        (
            '{"question": "a", "choices": {"text": ["x", "SECRET"], "label": ["A", "B"]}, "answerKey": "C"}',
            "its answer key is not one of its options' labels",
        ),
        ('{"question": "SECRET \\ud800"}', "question 1: the question has half of a surrogate"),
        ("SECRET,w,x,y,z,A\nWhich?,w,x,y,B\n", '"question,A,B,C,D,answer key"'),
        ("question,answer\n", "holds no question"),
        (
            '{"question": "a"}\n{"question": SECRET}\n',
            "line 2, column 14: is not valid JSON",
        ),
        (
            '[{"question": "a", "choices": ["x", "y"], "answer": 1}]',
            "question 1: its answer is a number that could be",
        ),
        (
            '[{"prompt": "a", "accepted_token_sequences": [["SECRET"]]}]',
            "accepted_token_sequences[0][0]",
        ),
        (
            "question,A,B,answer\nWhich?,B,C,B\n",
            "row 2: its answer is one option's letter and another's text",
        ),
    ],
)
def test_an_ambiguous_file_names_the_row_and_the_cause_but_quotes_nothing(read, content, message):
    with pytest.raises(UsageError) as raised:
        read(content)
    assert message in str(raised.value)
    assert "SECRET" not in str(raised.value)


PIECES = [
    "question",
    "answer",
    "A",
    "B",
    "choices",
    ",",
    ";",
    "\n",
    '"',
    "{",
    "}",
    "[",
    "]",
    ":",
    "x",
    " ",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_questions_or_an_explanation(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"question,answer\n{text}")
    try:
        assert all(question.prompt for question in read_questions(path).cases)
    except UsageError as error:
        assert str(error).startswith(str(path))  # noqa: PT017


def test_the_commands_output_reads_back_unchanged(tmp_path):
    printed = referee("questions", EXAMPLES / "dense/public/questions.json", expect=0).stdout
    (tmp_path / "again.json").write_text(printed)
    assert referee("questions", tmp_path / "again.json", expect=0).stdout == printed
    assert len(json.loads(printed)["cases"]) == 24


MMLU = [["Which, of these?", "B", "prompt", "2", "A", "B"], ["And these?", *"wxyz", "D"]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_mmlus_csv_is_read_with_no_header_as_with_the_one_that_is_suggested(read, delimiter):
    with pytest.warns(InputWarning, match="is read as MMLU's CSV"):
        questions = read(table([MMLU[0], [], [*MMLU[1], ""]], delimiter))
    assert [(q.answer_key, q.expected_response) for q in questions] == [("B", "prompt"), ("D", "z")]
    assert questions == read("question,A,B,C,D,answer key\n" + table(MMLU))


@pytest.mark.parametrize(("answer", "first", "right"), [(1, 0, "1"), (1, 1, "2"), (2.0, 0, "0")])
def test_a_flag_says_where_positions_are_counted_from(read, answer, first, right):
    row = json.dumps({"question": "Which?", "choices": ["2", "1", "0"], "answer": answer})
    with pytest.raises(UsageError, match="--answers-from 0"):
        read(row)
    assert read(row, answers_from=first)[0].expected_response == right
    with pytest.raises(UsageError, match="no position counted from 3"):
        read(row, answers_from=3)


def test_mmlus_csv_may_have_positions_for_answers(read):
    with pytest.warns(InputWarning, match="is read as MMLU's CSV"):
        (question,) = read("Which?,w,x,y,z,3\n", answers_from=0)
    assert (question.answer_key, question.expected_response) == ("D", "z")


@pytest.mark.parametrize(("key", "answer"), [("2", "y"), ("", "02"), ("", "2.0")])
def test_an_options_own_text_needs_no_flag(read, key, answer):
    (question,) = read(f"question,A,B,answer key,answer\nWhich?,x,{answer},{key},{answer}\n")
    assert (question.answer_key, question.expected_response) == ("B", answer)


@pytest.mark.parametrize("lost", [None, float("nan")])
def test_an_answer_that_one_row_has_lost_is_warned_of(read, lost):
    rows = [{"question": q, "choices": [*"xy"], "answer": a} for q, a in [("a", "A"), ("b", lost)]]
    with pytest.warns(InputWarning, match="question 2: has options but no answer"):
        assert [question.answer_key for question in read(json.dumps(rows))] == ["A", None]


def test_a_repeated_question_is_left_out(read):
    with pytest.warns(InputWarning, match=r"Left out 1 of 3 questions.\n.*: row 4"):
        assert [q.prompt for q in read("question,answer\na,1\nb,2\na,1\n")] == ["a", "b"]


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.mark.parametrize(
    "row",
    [
        {"question": "At 5 °C?", "subject": b"\xff", "choices": [*"wxyz"], "answer": 2},
        {
            "question": "At 5 °C?",
            "choices": {"text": [*"wxyz"], "label": [*"1234"]},
            "answerKey": "3",
        },
    ],
    ids=["MMLU", "ARC"],
)
def test_parquet_is_read_as_the_hub_serves_it(read, row):
    expected = read("question,A,B,C,D,answer\nAt 5 °C?,w,x,y,z,C\n")
    assert read(as_parquet([row]), "test.parquet", answers_from=0) == expected


def test_parquet_that_cannot_be_read_says_why(read, tmp_path, monkeypatch):
    content = as_parquet([{"question": "long " * 2000}] * 50)
    with pytest.raises(UsageError, match="not a whole Parquet file"):
        read(content[:-20], "cut.parquet")
    packed = tmp_path / "packed.parquet"
    packed.write_bytes(content)
    with pytest.raises(UsageError, match="unpacks to over 100,000 bytes"):
        list(parquet_rows(packed, 100_000, bool))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="pip install pyarrow"):
        read(content, "test.parquet")


def test_the_command_refuses_another_encoding_and_takes_its_name(tmp_path):
    file = tmp_path / "q.csv"
    file.write_bytes("question,A,B,answer\nМост?,да,нет,1\n".encode("cp1251"))
    refused = referee("questions", file, "--answers-from", 0, expect=2)
    assert f"{file}: line 2: is not utf-8 text" in refused.stderr
    assert "--encoding" in refused.stderr
    named = referee("questions", file, "--answers-from", 0, "--encoding", "cp1251", expect=0)
    assert (json.loads(named.stdout)["cases"][0]["expected_response"], named.stderr) == ("нет", "")
