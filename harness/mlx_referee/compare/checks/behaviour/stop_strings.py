"""The check `stopping`, for stop strings. A reply ends where the first of them begins."""

from collections.abc import Iterator
from typing import NamedTuple

from mlx_referee.compare.checks.behaviour.expected import ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.stopping import alone_and_batched
from mlx_referee.compare.checks.behaviour.subjects import TextSubject


class StopSample(NamedTuple):
    about: str
    stops: tuple[str, ...]
    parts: tuple[str, ...]
    """Each is encoded by itself, so a stop string that is a part has the tokens it has alone."""
    has_end_token: bool = False


_USUAL = ("#Q7:",)
_SAMPLES = (
    StopSample("a stop string of one word", ("END",), ("we wait", "END", "here")),
    StopSample("a stop string of several tokens", _USUAL, ("One small step", "#Q7:", "here")),
    StopSample("a stop string at once", _USUAL, ("#Q7:", "here")),
    StopSample("the second of two stop strings", ("END", "#Q7:"), ("we", "#Q7:", "a", "END")),
    StopSample("a stop string that ends another", ("Z#Q7", "#Q7"), ("we", "#Q7", "here")),
    StopSample("a non-ASCII stop string", ("🙂é",), ("we", "🙂é", "here")),
    StopSample("a match that fails", _USUAL, ("we", "#Q8", "a", "#Q7:", "here")),
    StopSample("a match that the limit cuts", _USUAL, ("we wait", "#Q")),
    StopSample("a stop string at the limit", _USUAL, ("we wait", "#Q7:")),
    StopSample("an end token before any stop string", _USUAL, ("we wait",), has_end_token=True),
)
_HARD_SAMPLES = (
    StopSample("a stop string after its own beginning", ("aab",), ("we x", "a", "aab", "here")),
    StopSample("a stop string within a longer one", ("abcd", "bc"), ("we x", "a", "bc", "e f")),
    StopSample("a stop string within a token", ("mal",), ("One small step",)),
    StopSample("a match that an end token cuts", _USUAL, ("we", "#Q"), has_end_token=True),
)


def stop_string_cases(model: TextSubject) -> Iterator[ReplyCase]:
    """Those that share a stop string go together, since some batches have one rule for all."""
    samples = [sample for sample in _SAMPLES if _can_write(model, sample)]
    alike = [_probe(model, sample) for sample in samples if sample.stops == _USUAL]
    mixed = [_probe(model, sample) for sample in samples if sample.stops != _USUAL]
    if model.is_stand_in:
        yield from alone_and_batched(model, alike)
    if mixed:
        yield from alone_and_batched(model, mixed)


def hard_stop_string_cases(model: TextSubject) -> Iterator[ReplyCase]:
    """An engine that matches tokens, or drops what it has held back, gets these wrong."""
    for sample in _HARD_SAMPLES:
        yield from alone_and_batched(model, [_probe(model, sample)], is_lenient=True)


def _can_write(model: TextSubject, sample: StopSample) -> bool:
    """A tokenizer may lack a character, or change its case."""
    answers = model.answers
    if sample.has_end_token and not model.end_tokens():
        return False
    return all(stop in answers.decodings(answers.encode(stop))[0] for stop in sample.stops)


def _probe(model: TextSubject, sample: StopSample) -> TextProbe:
    script = [token for part in sample.parts for token in model.answers.encode(part)]
    texts = model.answers.decodings(script)
    text = texts[0]
    places = [text.index(stop) for stop in sample.stops if stop in text]
    if places:
        before = text[: min(places)]
        texts = (before, before.removesuffix(" "))  # the space may be in the stop string's token
    if sample.has_end_token:
        script.append(model.end_tokens()[0])
    is_stopped = bool(places) or sample.has_end_token
    expected = ExpectedReply(texts=texts, reason="stop" if is_stopped else "length")
    return model.scripted(
        sample.about, script, expected, stop_strings=sample.stops, stops_at_end=True
    )
