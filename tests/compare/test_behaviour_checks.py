"""The checks of text, on the installed mlx-lm and on a copy of it with faults planted."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest

from mlx_referee.compare.checks.behaviour.cases import behaviour_cases
from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.story import story_table
from mlx_referee.compare.checks.behaviour.tool_formats import tool_formats
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides, CheckSubject
from mlx_referee.compare.checks.examination import Examination
from mlx_referee.compare.checks.small_tokenizers import write_tokenizer
from mlx_referee.compare.checks.stand_ins import write_table_model
from mlx_referee.completions import CompletionRequest, Ending, Piece
from mlx_referee.formats.settings import Limits
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import Reply
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import PACKAGE
from support.installed_mlx_lm import MLX_LM, copy_mlx_lm, replace_once

OWN = "the model's own tokenizer"
OWN_TEMPLATE = """{% for message in messages %}
{%- if message.role == 'system' %}{{ raise_exception('No system turns.') }}{% endif %}
{{- message.role }}: {{ message.content }}
{%- for call in message.tool_calls or [] %}{% set tool_call = call.function %}<tool_call>
{{- {'name': tool_call.name, 'arguments': tool_call.arguments} | tojson }}</tool_call>
{%- endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""


class Plant(NamedTuple):
    """A change to mlx-lm, and the smallest case that should show it."""

    file: str
    old: str
    new: str
    check: str
    subject: str
    request: str
    account: str
    verdict: str = "changed"


# Each reaches requests that the others do not, so one HEAD can have them all.
PLANTS = {
    "a second BOS with tools": Plant(
        "tokenizer_utils.py",
        '        kwargs["return_dict"] = False\n',
        '        kwargs["return_dict"] = False\n'
        '        if "tools" in kwargs:\n'
        "            return [1] + self._tokenizer.apply_chat_template(*args, **kwargs)\n",
        *("prompt", OWN, "tools:", "gives the model [1, "),
    ),
    "half characters": Plant(
        "tokenizer_utils.py",
        'if not force and text.endswith("\\ufffd"):',
        "if False:",
        *("text", "a SentencePiece", "characters split over tokens", "gives the text"),
    ),
    "text held to the end of a line": Plant(
        "tokenizer_utils.py",
        "return self._text + self._current_text",
        "return self._text",
        *("text", "wrapped byte-level", "a sentence", "does not stream its text: 16 words"),
    ),
    "only the first of a list of end tokens": Plant(
        "utils.py",
        'config["eos_token_id"] = eos_token_id',
        'config["eos_token_id"] = eos_token_id[:2] if isinstance(eos_token_id, list) else eos_token_id',
        *("stopping", "wrapped byte-level", "the end token 6", "where right is [] (5 in all)"),
    ),
    "only the first stop string": Plant(
        "generate.py",
        "for w in stop_words or []:",
        "for w in (stop_words or [])[:1]:",
        *("stopping", OWN, "the second of two stop strings", 'where right is "we"'),
    ),
    "a boolean as a number": Plant(
        "tool_parsers/qwen3_coder.py",
        'return param_value.lower() == "true"',
        'return int(param_value.lower() == "true")',
        *("tool-calls", "qwen3_coder", "numbers and booleans", '{"on": 1, "mute": 0}, where'),
    ),
    "a format that is no longer inferred": Plant(
        "tokenizer_utils.py",
        'elif "<|tool_calls_section_begin|>" in chat_template:',
        "elif False:",
        *("tool-calls", "kimi_k2", "text and a call", "it has no parser"),
    ),
    "a flag that is not passed on": Plant(
        "generate.py",
        "        args.top_p,\n",
        "        1.0,\n",
        *("command", "byte-level", "top-p", 'where right is " at that café"'),
    ),
    "a fix of a known gap": Plant(
        "tokenizer_utils.py",
        "res = byte_decoder.get(c, False)\n            if res:",
        "res = byte_decoder.get(c)\n            if res is not None:",
        *("text", "a byte-level", "a NUL character", "gives our own answer", "fixed"),
    ),
}


@dataclass
class Compared:
    examination: Examination
    judged: list


def bench_for(folder):
    launcher = Launcher(choose_sandbox(official=False)).with_threads(1)
    return Bench(
        launcher=launcher,
        limits=Limits(),
        model_folder=folder,
        max_tokens=2048,
        chunk_tokens=64,
        progress=Progress(),
    )


def planted_copy(folder):
    copy_mlx_lm(folder)
    for plant in PLANTS.values():
        replace_once(folder / "mlx_lm" / plant.file, plant.old, plant.new)
    return folder


@pytest.fixture
def compared(tmp_path, monkeypatch):
    for budget in ("SHRINKING_SECONDS", "ALL_SHRINKING_SECONDS"):  # the machine may be busy
        monkeypatch.setattr(f"{Examination.__module__}.{budget}", 600)
    own = tmp_path / "workshop" / "own"
    write_table_model(own, story_table(), eos_token_id=2)
    markers = ("<tool_call>", "</tool_call>", "<think>", "</think>")
    write_tokenizer(own, "byte-level", added=markers, chat_template=OWN_TEMPLATE)
    code = tmp_path / "engine"
    code.mkdir()
    shutil.copy(PACKAGE / "worker/engines/mlx_lm_runtime.py", code / "runtime.py")
    bench = bench_for(own)
    cases = behaviour_cases(bench, own.parent, CheckSubject(OWN, own), every_format=True)
    base = Engine("baseline", code, own)
    head = replace(base, side="candidate", packages=(planted_copy(tmp_path / "head"),))
    sides = CheckedSides(
        base=CheckedSide(bench, base, own.parent, seed=0),
        head=CheckedSide(bench, head, own.parent, seed=0),
    )
    with ExitStack() as stack:
        stack.callback(sides.base.close)
        stack.callback(sides.head.close)
        examination = Examination(sides, ("changed", "fixed"), Progress())
        yield Compared(examination, examination.judge_all(cases))


@pytest.mark.slow
def test_the_release_is_right_and_each_plant_is_shown_in_one_request(compared):
    for each in compared.judged:
        is_unsure = each.case.is_lenient or not each.case.probes[0].expected
        allowed = (True, None) if is_unsure else (True,)
        assert getattr(each.base, "right", False) in allowed, (each.case.describe(), each.base)

    on_own = [each.case for each in compared.judged if each.case.subject.title == OWN]
    assert {case.check for case in on_own} == {"prompt", "text", "stopping", "tool-calls"}
    assert "a system turn" not in [probe.about for case in on_own for probe in case.probes]

    for name, plant in PLANTS.items():
        suspects = [
            compared.examination.smallest(each)
            for each in compared.judged
            if (each.case.check, each.verdict) == (plant.check, plant.verdict)
            and plant.subject in each.case.subject.title
        ]
        shown = [each for each in suspects if each.case.describe().startswith(plant.request)]
        assert shown, (name, [each.case.describe() for each in suspects])
        assert len(shown[0].case.probes) == 1, name
        assert plant.account in str(shown[0].head), name

    calls = [each for each in compared.judged if each.case.check == "tool-calls"]
    blamed = {each.case.subject.title.split()[-1] for each in calls if each.verdict != "passed"}
    assert blamed == {"kimi_k2", "qwen3_coder", "qwen3_coder_escaped"}


def test_every_tool_parser_of_mlx_lm_has_a_format():
    parsers = {file.stem for file in (MLX_LM / "tool_parsers").glob("[!_]*.py")}
    assert parsers <= tool_formats().keys()


@pytest.mark.slow
def test_a_tokenizer_that_cannot_be_loaded_leaves_the_stand_ins(tmp_path, caplog):
    own = tmp_path / "own"
    write_table_model(own, story_table())
    (own / "tokenizer.json").write_text("{")
    cases = behaviour_cases(bench_for(own), tmp_path, CheckSubject(OWN, own), every_format=True)
    assert cases
    assert OWN not in {case.subject.title for case in cases}
    assert "Text is checked only on stand-ins" in caplog.text


@pytest.mark.parametrize(
    ("pieces", "right", "is_right"),
    [
        (["a", " b"], " a b", True),
        (["a", " b"], "  a b", False),
        (["a", "", "\ufffd\ufffd"], "a\ufffd", True),
        (["a", ""], "a\ufffd", True),
        (["a", "\ufffd", "é"], "aé", False),
        (["a", "a b"], "a b", False),
        (["", "", "a b c", " d"], "a b c d", True),
        (["", "", "a b c d e f"], "a b c d e f", False),
    ],
)
def test_only_what_a_reader_would_notice_is_a_fault(pieces, right, is_right):
    reply = Reply(
        request=CompletionRequest(max_tokens=len(pieces)),
        pieces=[Piece(0, 0, text) for text in pieces],
        ending=Ending(request=0, reason="length"),
    )
    assert (not ExpectedReply(texts=(right,), is_streamed=True).fault(reply)) == is_right
