"""The check `command`: the engine's command line, on a stand-in whose greedy text is known."""

from collections.abc import Iterator
from typing import Any

from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.prompts import SYSTEM, right_prompts
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.story import RUNNER_UP, STORY, story_after
from mlx_referee.compare.checks.behaviour.subjects import TextSubject
from mlx_referee.compare.checks.behaviour.tools import QUESTION
from mlx_referee.completions import CompletionRequest, EngineSetup, SamplerSettings

_TEXT = "The tea"
_COMMAND = EngineSetup(entry="command")
_PROMPTS: dict[str, dict[str, Any]] = {
    "a text, until its end token": {"text": _TEXT, "max_tokens": 30},
    "a message": {"messages": (QUESTION,)},
    "a system prompt": {"messages": (SYSTEM, QUESTION)},
    "thinking off": {"messages": (QUESTION,), "thinking": False},
    "a reply that is begun": {"messages": (QUESTION, {"role": "assistant", "content": _TEXT})},
}
_NARROW_SAMPLERS = {
    "top-k": SamplerSettings(temperature=1.0, top_k=1),
    "top-p": SamplerSettings(temperature=1.0, top_p=0.01),
    "min-p": SamplerSettings(temperature=1.0, min_p=0.9),
}
"""Each leaves only the likeliest token, which would otherwise be drawn 1 time in 70."""
_XTC: dict[str, Any] = {"temperature": 1.0, "xtc_probability": 1.0, "xtc_threshold": 0.004}
_RUNNER_UP_SAMPLERS = {
    "XTC": SamplerSettings(top_k=1, **_XTC),
    "XTC after min-p that keeps two": SamplerSettings(min_p=0.9, min_tokens_to_keep=2, **_XTC),
}
_SETUPS = {
    "a quantised cache": EngineSetup(
        entry="command", kv_bits=8, kv_group_size=32, quantized_kv_start=0
    ),
    "a small cache and prefill step": EngineSetup(entry="command", max_kv_size=8, prefill_step=2),
    "a draft model": EngineSetup(entry="command", draft_tokens=2),
}


def command_cases(model: TextSubject) -> Iterator[ReplyCase]:
    """Each is a case of its own, since a release may lack any flag."""
    probes = [_greedy(model, about, **settings) for about, settings in _PROMPTS.items()]
    probes.append(_greedy(model, "an extra end token", text=_TEXT, extra_end_tokens=(STORY[4],)))
    for about, sampling in _NARROW_SAMPLERS.items():
        probes.append(_greedy(model, about, text=_TEXT, sampling=sampling))
    for about, sampling in _RUNNER_UP_SAMPLERS.items():
        request = CompletionRequest(text=_TEXT, max_tokens=5, sampling=sampling, stops_at_end=True)
        expected = ExpectedReply(texts=model.answers.decodings([RUNNER_UP] * 5))
        probes.append(TextProbe(about=about, request=request, expected=expected))
    for probe in probes:
        yield model.case("command", [probe], setup=_COMMAND)
    for about, setup in _SETUPS.items():
        yield model.case("command", [_greedy(model, about, text=_TEXT, max_tokens=8)], setup=setup)


def _greedy(model: TextSubject, about: str, max_tokens: int = 5, **settings: Any) -> TextProbe:
    answers = model.answers
    request = CompletionRequest(max_tokens=max_tokens, stops_at_end=True, **settings)
    if request.messages:
        prompts = right_prompts(answers, request)
    else:
        prompts = (answers.encode(request.text, as_prompt=True),)
    texts: list[str] = []
    for prompt in prompts:
        reply = story_after(prompt[-1], max_tokens)
        for end in request.extra_end_tokens:
            reply = reply[: reply.index(end)]
        texts += answers.decodings(reply)
    expected = ExpectedReply(prompts=prompts, texts=tuple(texts))
    return TextProbe(about=about, request=request, expected=expected)
