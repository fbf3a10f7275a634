"""The check `text`: the pieces of a reply, joined, are the tokenizer's own decoding of it."""

from collections.abc import Iterator
from dataclasses import replace

from mlx_referee.compare.checks.behaviour.expected import HALF_A_CHARACTER, ExpectedReply
from mlx_referee.compare.checks.behaviour.reply_case import ReplyCase, TextProbe
from mlx_referee.compare.checks.behaviour.story import STORY, story_after
from mlx_referee.compare.checks.behaviour.subjects import SENTENCE, TextSubject
from mlx_referee.completions import CompletionRequest, EngineSetup

_TEXTS = {
    "a sentence": SENTENCE,
    "a leading space": " at the mill",
    "characters split over tokens": "é 日本語 𓀀ก 🙂👩‍🔬 at",
    "spaces before punctuation": "we , a . b ! c ? d 's n't",
    "runs of spaces and newlines": "a  b   c\n\n  d\n e\t\r\n",
    "a reply that ends in a space": "we wait ",
}
_MOST_ADDED_TOKENS = 3


def text_cases(model: TextSubject) -> Iterator[ReplyCase]:
    probes = [_streamed(model, about, script) for about, script in _scripts(model)]
    yield model.case("text", probes)
    if model.is_stand_in:
        yield model.case("text", probes, setup=EngineSetup(batched=True))
    whole = [_not_streamed(probe) for probe in probes[:1] + probes[-1:]]
    yield model.case("text", whole, setup=EngineSetup(entry="whole"))


def story_cases(model: TextSubject) -> Iterator[ReplyCase]:
    """A whole batch has one sampler, and so no scripts. Its rows end out of their order."""
    probes = [
        _story(model, "a reply that ends last", prompt=STORY[:1], most=30),
        _story(model, "a reply that ends first", prompt=STORY[:-2], most=30),
        _story(model, "a reply that is cut", prompt=STORY[:3], most=6),
    ]
    for is_batched in (False, True):
        yield model.case("text", probes, setup=EngineSetup(entry="whole", batched=is_batched))


def rare_text_cases(model: TextSubject) -> Iterator[ReplyCase]:
    encode = model.answers.encode
    space = encode("a ")[-1:]
    scripts = {
        "a reply that begins with three spaces": space * 3 + encode("One"),
        "a NUL character": encode("a\0b"),
    }
    for about, script in scripts.items():
        yield model.case("text", [_streamed(model, about, script)], is_lenient=True)


def _scripts(model: TextSubject) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The first leaves half a character behind, which must not reach the next request."""
    answers = model.answers
    cut = answers.encode("we wait 𓀀")[:-1]
    if answers.decodings(cut)[0].endswith(HALF_A_CHARACTER):
        yield "a reply that ends within a character", cut
    for about, text in _TEXTS.items():
        yield about, answers.encode(text)
    added = sorted(filter(model.can_write, answers.facts.added.values()))
    chosen = dict.fromkeys(added[:_MOST_ADDED_TOKENS] + added[-_MOST_ADDED_TOKENS:])
    if chosen:
        yield "special and added tokens", (*answers.encode("One"), *chosen, *answers.encode("a b"))


def _streamed(model: TextSubject, about: str, script: tuple[int, ...]) -> TextProbe:
    expected = ExpectedReply(texts=model.answers.decodings(script), is_streamed=True)
    return model.scripted(about, script, expected)


def _not_streamed(probe: TextProbe) -> TextProbe:
    return replace(probe, expected=probe.expected and replace(probe.expected, is_streamed=False))


def _story(model: TextSubject, about: str, prompt: tuple[int, ...], most: int) -> TextProbe:
    return TextProbe(
        about=about,
        request=CompletionRequest(tokens=prompt, max_tokens=most, stops_at_end=True),
        expected=ExpectedReply(texts=model.answers.decodings(story_after(prompt[-1], most))),
    )
