"""The tools that requests offer, and the calls that replies make of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import structs

from mlx_referee.compare.checks.behaviour.answers import OwnAnswers
from mlx_referee.completions import CompletionRequest

QUESTION = {"role": "user", "content": "Is it hot?"}
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): ["integer", "null"],
}


def _call(name: str, **arguments: Any) -> dict[str, Any]:
    return {"name": name, "arguments": arguments}


WEATHER_CALL = _call("weather", city="Oslo")
VARIANT_CALL = _call("post", code="120", ids=[7])
"""What each variant in tool_formats.toml writes."""


class CallSample(NamedTuple):
    calls: tuple[dict[str, Any], ...]
    text_before: str = ""


CALL_SAMPLES = {
    "text and a call": CallSample((WEATHER_CALL,), text_before="One moment."),
    "two calls": CallSample((WEATHER_CALL, _call("set_alarm", hour=7))),
    "numbers and booleans": CallSample((_call("tune", n=-3, gain=0.5, on=True, mute=False),)),
    "lists and objects": CallSample((_call("plan", ids=[1, "a"], at={"xy": {"ok": True}}),)),
    "a string of digits": CallSample((_call("post", code="120"),)),
    "an indented string": CallSample((_call("write", code="  x = 1\n\n", note=" "),)),
    "newlines and non-ASCII": CallSample((_call("say", text='é, "語":\n  a<b 🙂', to="Al"),)),
    "brackets in a string": CallSample((_call("run", code="f(x={a:[1]})]", n=2),)),
    "a hyphen in a name, and null": CallSample((_call("get-time", zone=None),)),
    "no arguments": CallSample((_call("ping"),)),
}


def tool_for(call: dict[str, Any]) -> dict[str, Any]:
    """Describe the tool that takes this call's arguments."""
    properties = {
        name: {"type": _JSON_TYPES[type(value)], "description": name}
        for name, value in call["arguments"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": call["name"], "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER_TOOL = tool_for(WEATHER_CALL)


def calling(calls: Sequence[dict[str, Any]], text: str = "") -> dict[str, Any]:
    """Make the assistant's message. Some templates insist on ids of nine letters and digits."""
    tool_calls = [
        {"id": f"call{number:05}", "type": "function", "function": call}
        for number, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls}


def written_reply(answers: OwnAnswers, sample: CallSample) -> str:
    """Return what the template writes for an assistant who makes the calls, if it writes them."""
    tools = tuple(map(tool_for, sample.calls))
    asking = CompletionRequest(messages=(QUESTION,), tools=tools, thinking=False, max_tokens=1)
    answered = (QUESTION, calling(sample.calls, sample.text_before))
    prompt = answers.render(asking)
    whole = answers.render(structs.replace(asking, messages=answered), opens_a_reply=False)
    if not (prompt and whole and whole.startswith(prompt)):
        return ""
    reply = whole.removeprefix(prompt)
    return reply if all(call["name"] in reply for call in sample.calls) else ""
