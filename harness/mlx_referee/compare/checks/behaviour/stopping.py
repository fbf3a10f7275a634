"""The check `stopping`, for end tokens and the length limit. Stop strings have their own file."""

from collections.abc import Iterator, Sequence
from typing import Any

from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.subjects import SENTENCE, TextSubject
from mlx_referee.completions import EngineSetup

_MOST_END_TOKENS = 8


def stopping_cases(model: TextSubject) -> Iterator[ReplyCase]:
    words = model.answers.encode(SENTENCE)
    ends = model.end_tokens()[:_MOST_END_TOKENS]
    probes = [_limited(model, words, most) for most in (5, 1, 2)]
    for place, end in enumerate(ends):
        probes.append(_ended(model, f"the end token {end}", words[: place + 2], end))
    if ends:
        probes += [
            _ended(model, "an end token at once", (), ends[0]),
            _ended(model, "an end token at the limit", words[:3], ends[0], max_tokens=4),
            _ended(model, "an end token after a space", model.answers.encode("we wait "), ends[0]),
            _limited(model, (*words[:3], ends[0]), 3),
        ]
    yield from alone_and_batched(model, probes)

    extra = words[3]
    before = tuple(token for token in words[:3] if token != extra)
    probes = [_ended(model, "an extra end token", before, extra, extra_end_tokens=(extra,))]
    for end in ends[:1]:
        about = "an end token, beside an extra one"
        probes.append(_ended(model, about, before[:1], end, extra_end_tokens=(extra,)))
    yield from alone_and_batched(model, probes)

    for end in model.named_ends("config.json")[:_MOST_END_TOKENS]:
        if end not in model.end_tokens():
            about = f"the end token {end}, which only config.json names"
            yield model.case("stopping", [_ended(model, about, words[:2], end)], is_lenient=True)


def going_on_case(model: TextSubject) -> ReplyCase:
    """For a stand-in, of which we know that no other token is meant to end a reply."""
    ends = (*model.end_tokens(), *model.named_ends("config.json"))
    others = [token for token in model.answers.facts.added.values() if token not in ends]
    expected = ExpectedReply(tokens=tuple(others), reason="length")
    about = "special tokens that are not end tokens"
    return model.case("stopping", [model.scripted(about, others, expected, stops_at_end=True)])


def alone_and_batched(
    model: TextSubject, probes: Sequence[TextProbe], is_lenient: bool = False
) -> Iterator[ReplyCase]:
    yield model.case("stopping", probes, is_lenient=is_lenient)
    if model.is_stand_in:
        setup = EngineSetup(batched=True)
        yield model.case("stopping", probes, setup=setup, is_lenient=is_lenient)


def _limited(model: TextSubject, script: tuple[int, ...], most: int) -> TextProbe:
    expected = ExpectedReply(
        tokens=script[:most],
        texts=model.answers.decodings(script[:most]),
        reason="length",
        prompt_count=len(model.short_prompt()),
        output_counts=(most,),
    )
    about = f"a length limit of {most}"
    return model.scripted(about, script[: most + 2], expected, max_tokens=most, stops_at_end=True)


def _ended(
    model: TextSubject, about: str, before: tuple[int, ...], end: int, **settings: Any
) -> TextProbe:
    """An engine may count the end token or not."""
    expected = ExpectedReply(
        tokens=(*before, end),
        texts=model.answers.decodings(before),
        reason="stop",
        prompt_count=len(model.short_prompt()),
        output_counts=(len(before) + 1, len(before)),
    )
    script = (*before, end, *model.answers.encode("we wait"))
    return model.scripted(about, script, expected, stops_at_end=True, **settings)
