import csv
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.errors import UsageError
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
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options
    ).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="questions.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_questions(tmp_path / name).cases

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
    "Windows-1252": CLEAN.encode("cp1252"),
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
        ("question,answer\n", "holds no question"),
        (
            '{"question": "a"}\n{"question": SECRET}\n',
            "line 2: line 1, column 14: is not valid JSON",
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
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(f"question,answer\n{text}")
    try:
        assert all(question.prompt for question in read_questions(path).cases)
    except UsageError as error:
        assert str(error).startswith(str(path))  # noqa: PT017


def test_the_commands_output_reads_back_unchanged(tmp_path):
    printed = referee("questions", EXAMPLES / "dense/public/questions.json", expect=0).stdout
    (tmp_path / "again.json").write_text(printed)
    assert referee("questions", tmp_path / "again.json", expect=0).stdout == printed
    assert len(json.loads(printed)["cases"]) == 24
