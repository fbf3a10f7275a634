"""The check `tool-calls`: calls parse to what was written, and reasoning is parted from the answer.

A reply's script is what the model's own template writes for an assistant who makes those calls.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.subjects import TextSubject
from mlx_referee.compare.checks.behaviour.tool_formats import ToolFormat
from mlx_referee.compare.checks.behaviour.tools import (
    CALL_SAMPLES,
    QUESTION,
    VARIANT_CALL,
    WEATHER_CALL,
    CallSample,
    tool_for,
    written_reply,
)
from mlx_referee.completions import CompletionRequest

_CHECK = "tool-calls"
_CUT_CALL = "a call that the limit cuts"
_OPEN_IN_ALL = "an indented string"
"""Few formats say whether the spaces around a value belong to it."""
_ONE_CALL = CallSample((WEATHER_CALL,))
_FOR_OWN_TEMPLATE = [about for about in CALL_SAMPLES if about != "no arguments"]
"""A call with no arguments crashes some parsers."""
_THOUGHT = "One small step"
_ANSWER = "we walk down"
_USUAL_THINKING = ("<think>", "</think>")


def format_cases(model: TextSubject, form: ToolFormat) -> Iterator[ReplyCase]:
    probes = [*_call_probes(model, CALL_SAMPLES), *_variant_probes(model, form)]
    lenient = (*form.lenient, _OPEN_IN_ALL)
    unsure = (*lenient, *form.omitted)
    yield model.case(_CHECK, [probe for probe in probes if probe.about not in unsure])
    for probe in probes:
        if probe.about in lenient:
            yield model.case(_CHECK, [probe], is_lenient=True)
    call = _script(model, _ONE_CALL)
    if _CUT_CALL not in form.omitted:
        cut = call[: len(call) * 2 // 3]
        yield model.case(_CHECK, [_parsed(model, _CUT_CALL, cut, None, _ONE_CALL)])
    if form.thinking:
        opening, closing = form.thinking
        script = model.answers.encode(opening + _THOUGHT + closing) + call
        expected = ExpectedReply(reasoning=_THOUGHT, calls=_ONE_CALL.calls, texts=("",))
        probe = _parsed(model, "reasoning and a call", script, expected, _ONE_CALL)
        yield model.case(_CHECK, [probe])
        yield from _reasoning_cases(model, opening, closing)


def own_template_cases(model: TextSubject) -> Iterator[ReplyCase]:
    """A template may write a call otherwise than its model does, so our answers are not sure."""
    if model.answers.facts.renders_in_code:
        return
    for probe in _call_probes(model, _FOR_OWN_TEMPLATE):
        calls_only = probe.expected and ExpectedReply(calls=probe.expected.calls)
        yield model.case(_CHECK, [replace(probe, expected=calls_only)], is_lenient=True)
    if all(marker in model.answers.facts.added for marker in _USUAL_THINKING):
        yield from _reasoning_cases(model, *_USUAL_THINKING)


def _call_probes(model: TextSubject, abouts: Iterable[str]) -> Iterator[TextProbe]:
    for about in abouts:
        sample = CALL_SAMPLES[about]
        if script := _script(model, sample):
            expected = ExpectedReply(calls=sample.calls, texts=(sample.text_before,), reasoning="")
            yield _parsed(model, about, script, expected, sample)


def _variant_probes(model: TextSubject, form: ToolFormat) -> Iterator[TextProbe]:
    sample = CallSample((VARIANT_CALL,))
    for about, reply in form.variants.items():
        script = model.answers.encode(reply)
        yield _parsed(model, about, script, ExpectedReply(calls=sample.calls), sample)


def _script(model: TextSubject, sample: CallSample) -> tuple[int, ...]:
    """Return the reply up to its end token, or nothing if the template does not write the calls."""
    script = model.answers.encode(written_reply(model.answers, sample))
    ends = model.end_tokens()
    length = next((place + 1 for place, token in enumerate(script) if token in ends), len(script))
    return script[:length]


def _parsed(
    model: TextSubject,
    about: str,
    script: tuple[int, ...],
    expected: ExpectedReply | None,
    sample: CallSample,
) -> TextProbe:
    return model.scripted(
        about,
        script,
        expected,
        messages=(QUESTION,),
        tools=tuple(map(tool_for, sample.calls)),
        thinking=False,
        parses=True,
        stops_at_end=True,
    )


def _reasoning_cases(model: TextSubject, opening: str, closing: str) -> Iterator[ReplyCase]:
    """The template may open the reasoning itself, and an earlier turn may have had some."""
    earlier = {"role": "assistant", "content": opening + _THOUGHT + closing + _ANSWER}
    requests: dict[str, dict[str, Any]] = {
        "reasoning, with thinking on": {"messages": (QUESTION,), "thinking": True},
        "reasoning in a second turn": {
            "messages": (QUESTION, earlier, QUESTION),
            "thinking": False,
        },
    }
    expected = ExpectedReply(reasoning=_THOUGHT, texts=(_ANSWER,), calls=())
    probes = []
    for about, settings in requests.items():
        prompt = model.answers.render(CompletionRequest(max_tokens=1, **settings))
        if not prompt:
            continue
        is_open = prompt.rfind(opening) > prompt.rfind(closing)
        reply = ("" if is_open else opening) + _THOUGHT + closing + _ANSWER
        script = model.answers.encode(reply)
        probes.append(model.scripted(about, script, expected, parses=True, **settings))
    if probes:
        yield model.case(_CHECK, probes)
