"""Explains a failed check on public requests: where it was, and what each side chose there."""

from collections.abc import Sequence
from typing import NamedTuple

from mlx_referee.errors import RunError
from mlx_referee.measure.accuracy import AllReplies, RequestErrors
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.fidelity import Fault
from mlx_referee.measure.tokenizer import open_tokenizer


class _FoundReply(NamedTuple):
    request: RequestErrors
    reply: int


def diagnose(
    bench: Bench, requests: Sequence[RequestErrors], fault: Fault, more: Sequence[str] = ()
) -> RunError:
    """Show the reply at fault, or else the worst one. `more` is lines to end with."""
    if fault.reply is None:
        worst = int(AllReplies.of(requests).candidate["top"].argmax())
        lines = _describe(bench, _find(requests, worst))
        lines[0] += " (the largest error)"
    else:
        lines = _describe(bench, _find(requests, fault.reply))
    return RunError(fault.code, "\n".join([*lines, fault.reason, *more]))


def _find(requests: Sequence[RequestErrors], reply: int) -> _FoundReply:
    """Find a reply whose number counts through all the requests."""
    for request in requests:
        if reply < len(request.positions):
            return _FoundReply(request, reply)
        reply -= len(request.positions)
    raise IndexError(reply)


def _describe(bench: Bench, place: _FoundReply) -> list[str]:
    request = place.request.request
    position = int(place.request.positions[place.reply])
    error = place.request.candidate[place.reply]
    expected = int(error["expected"])
    chosen = int(error["chosen"])
    with open_tokenizer(bench) as tokenizer:

        def decode(tokens: Sequence[int]) -> str:
            return tokenizer.decode([list(tokens)])[0]

        lines = request.describe_place(position, decode)
        if chosen == expected:
            return [*lines, f"  the token is right: {decode([expected])!r} (token {expected})"]
        return [
            *lines,
            f"  expected {decode([expected])!r} (token {expected})",
            f"  actual   {decode([chosen])!r} (token {chosen})",
            f"  {request.describe_gap(error['gap'])}",
        ]
