"""The check `prompt`: the tokens that the model is given for a text, and for messages."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from mlx_referee.compare.checks.behaviour.answers import OwnAnswers
from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.subjects import TextSubject
from mlx_referee.compare.checks.behaviour.tools import QUESTION, WEATHER_CALL, WEATHER_TOOL, calling
from mlx_referee.completions import CompletionRequest

SYSTEM = {"role": "system", "content": "Be brief."}
_ANSWER = {"role": "assistant", "content": "It is."}
_FOREIGN = {"role": "user", "content": " Ça va?\n\n日本語 🙂 \\n "}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": "21"}

PROMPT_TEXTS = {
    "a text": "Is it hot?",
    "a text with non-ASCII and outer spaces": " Ça va?\n日本語 🙂 \n",
}
CONVERSATIONS: dict[str, dict[str, Any]] = {
    "a user's message": {"messages": (QUESTION,)},
    "a system turn": {"messages": (SYSTEM, QUESTION)},
    "several turns, with non-ASCII": {"messages": (QUESTION, _ANSWER, _FOREIGN)},
    "tools": {"messages": (QUESTION,), "tools": (WEATHER_TOOL,)},
    "a tool's result": {
        "messages": (QUESTION, calling([WEATHER_CALL]), _RESULT),
        "tools": (WEATHER_TOOL,),
    },
    "thinking on": {"messages": (QUESTION,), "thinking": True},
    "thinking off": {"messages": (QUESTION,), "thinking": False},
}


def prompt_cases(model: TextSubject) -> Iterator[ReplyCase]:
    answers = model.answers
    texts = [
        _probe(model, about, (answers.encode(text, as_prompt=True),), text=text)
        for about, text in PROMPT_TEXTS.items()
    ]
    yield model.case("prompt", texts)
    if bos := answers.facts.bos:
        text = bos + PROMPT_TEXTS["a text"]
        probe = _probe(model, "a text that begins with BOS", (answers.encode(text),), text=text)
        # transformers leaves it to its caller not to add a second BOS.
        yield model.case("prompt", [probe], is_lenient=True)
    yield from conversation_cases(model)


def conversation_cases(model: TextSubject) -> Iterator[ReplyCase]:
    is_code = model.answers.facts.renders_in_code
    probes = []
    for about, settings in CONVERSATIONS.items():
        if is_code and _RESULT in settings["messages"]:
            continue  # such code may take a call's arguments only as a string of JSON
        prompts = right_prompts(model.answers, CompletionRequest(max_tokens=1, **settings))
        if prompts:
            probes.append(_probe(model, about, () if is_code else prompts, **settings))
    if probes:
        yield model.case("prompt", probes)


def right_prompts(answers: OwnAnswers, request: CompletionRequest) -> tuple[tuple[int, ...], ...]:
    """If thinking is not set, the engine may choose. If the template refuses, there are none."""
    choices = (None, True, False) if request.thinking is None else (request.thinking,)
    texts = [answers.render(structs.replace(request, thinking=choice)) for choice in choices]
    if not texts[0]:
        return ()
    return tuple(answers.encode(text) for text in dict.fromkeys(texts) if text)


def _probe(
    model: TextSubject, about: str, prompts: tuple[tuple[int, ...], ...], **settings: Any
) -> TextProbe:
    """The reply is scripted, so that rounding in the model cannot make the sides differ."""
    request = CompletionRequest(max_tokens=1, script=model.answers.encode("a")[-1:], **settings)
    expected = ExpectedReply(prompts=prompts) if prompts else None
    return TextProbe(about=about, request=request, expected=expected)
