"""Lists the cases of the checks `prompt`, `text`, `stopping`, `tool-calls` and `command`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_referee.compare.checks.behaviour.answers import OwnAnswers, UnreadableTokenizerError
from mlx_referee.compare.checks.behaviour.commands import command_cases
from mlx_referee.compare.checks.behaviour.prompts import conversation_cases, prompt_cases
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase
from mlx_referee.compare.checks.behaviour.stop_strings import (
    hard_stop_string_cases,
    stop_string_cases,
)
from mlx_referee.compare.checks.behaviour.stopping import going_on_case, stopping_cases
from mlx_referee.compare.checks.behaviour.subjects import (
    BYTE_LEVEL,
    OTHER_KINDS,
    StandInWriter,
    TextSubject,
)
from mlx_referee.compare.checks.behaviour.texts import rare_text_cases, story_cases, text_cases
from mlx_referee.compare.checks.behaviour.tool_calls import format_cases, own_template_cases
from mlx_referee.compare.checks.behaviour.tool_formats import tool_formats, write_format
from mlx_referee.compare.checks.case import CheckCase
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.formats.text import neutralise
from mlx_referee.measure.bench import Bench

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_log = logging.getLogger(__name__)


def behaviour_cases(
    bench: Bench, workshop: Path, own_tokenizer: CheckSubject | None, *, every_format: bool
) -> list[CheckCase[Any]]:
    """`own_tokenizer` has the tokenizer, template and end tokens of the bench's model.

    `every_format` adds the tool formats and templates that belong to particular other models.
    """
    mounts = [workshop, *bench.model_mounts] if own_tokenizer else [workshop]
    with bench.launcher.trusted("answers", mounts) as worker:
        cases: list[CheckCase[Any]] = []
        if own_tokenizer:
            cases += _own_cases(bench, worker, own_tokenizer)
        writer = StandInWriter(workshop, worker)
        cases += _stand_in_cases(writer)
        if every_format:
            cases += _cases_of_every_format(writer)
        return cases


def _own_cases(bench: Bench, worker: "Worker", subject: CheckSubject) -> Iterator[ReplyCase]:
    try:
        answers = OwnAnswers(worker, bench.model_folder, trust_remote_code=bench.trust_remote_code)
    except UnreadableTokenizerError as error:
        _log.warning(
            "Text is checked only on stand-ins. transformers cannot load the model's tokenizer: %s",
            neutralise(str(error)),
        )
        return
    model = TextSubject(subject=subject, answers=answers, files=bench.model_folder)
    yield from _tokenizer_cases(model)
    yield from own_template_cases(model)


def _stand_in_cases(writer: StandInWriter) -> Iterator[ReplyCase]:
    byte_level = writer.of_kind(BYTE_LEVEL)
    for model in (byte_level, *map(writer.of_kind, OTHER_KINDS)):
        yield from _tokenizer_cases(model)
        yield from story_cases(model)
        yield from rare_text_cases(model)
        yield going_on_case(model)
    yield from hard_stop_string_cases(byte_level)
    yield from command_cases(byte_level)


def _cases_of_every_format(writer: StandInWriter) -> Iterator[ReplyCase]:
    for name, form in tool_formats().items():
        yield from format_cases(write_format(writer, name, form), form)
    yield from conversation_cases(_with_template_in_code(writer))


def _tokenizer_cases(model: TextSubject) -> Iterator[ReplyCase]:
    yield from prompt_cases(model)
    yield from text_cases(model)
    yield from stopping_cases(model)
    yield from stop_string_cases(model)


def _with_template_in_code(writer: StandInWriter) -> TextSubject:
    """mlx-lm has DeepSeek V3.2's template as code. Other engines get one that takes any message."""
    return writer.with_template(
        "DeepSeek V3.2's template",
        template="{{ messages | tojson }}",
        markers=("<think>", "</think>"),
        settings={"chat_template_type": "deepseek_v32"},
    )
