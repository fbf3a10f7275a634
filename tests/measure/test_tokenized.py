"""How much of a large input is tokenized, and that nothing is lost by the saving."""

import random
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.contest.tracks.speed import prompts as golden_prompts
from mlx_referee.formats.corpus import Corpus, Message
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.measure.excerpts import excerpt
from mlx_referee.measure.scenarios import prompts, tokenized
from mlx_referee.measure.scenarios.prompts import Drawer, TokenizedCorpus
from mlx_referee.measure.tokenizer import Tokenizer
from mlx_referee.progress import Progress
from mlx_referee.worker.tokenizer import TokenizerHost

SMALL = 20_000
"""Stands for the sizes up to which a text is tokenized whole, so that the tests are quick."""


class CountingWorker(TokenizerHost):
    """The tokenizer's own worker, in this process. It counts the characters that it encodes."""

    characters = 0

    def call(self, op, kind, seconds, **arguments):
        return getattr(self, op)(**arguments)

    def encode(self, texts):
        self.characters += sum(map(len, texts))
        return super().encode(texts)


@pytest.fixture
def worker(tiny_model, monkeypatch):
    worker = CountingWorker()
    worker.load(str(tiny_model))
    monkeypatch.setattr(tokenized, "open_tokenizer", lambda bench: nullcontext(Tokenizer(worker)))
    monkeypatch.setattr(tokenized, "BATCH_CHARACTERS", SMALL)
    monkeypatch.setattr(tokenized, "EXCERPT_CHARACTERS", 1000)
    monkeypatch.setattr(golden_prompts, "SMALL_CHARACTERS", SMALL)
    for module in (tokenized, prompts):
        monkeypatch.setattr(module, "_SECRET", random.Random(0))
    return worker


def numbered(count, separator=" ", first=0):
    """A text in which every word says where it is."""
    return separator.join(f"w{number:06}" for number in range(first, first + count))


def places(worker, sequences):
    texts = worker.decode([list(tokens) for tokens in sequences])
    return [int(number) for text in texts for number in re.findall(r"w(\d{6})", text)]


def material_of(worker, texts=("Some text.",), talks=()):
    conversations = tuple((Message(role="user", content=talk),) for talk in talks)
    corpus = Corpus(texts=tuple(texts), conversations=conversations)
    return TokenizedCorpus(corpus, SimpleNamespace(max_tokens=1000), Tokenizer(worker))


def drawn(material, count, kind="long", length=500):
    """Return one worker's prompts."""
    drawer = Drawer(material)
    scenario = Scenario(name=kind, prompt_tokens=length)
    return [drawer.draw(scenario)[0].prompts[0].tokens for _ in range(count)]


def cut(worker, texts, wanted):
    return golden_prompts.cut_prompts(Tokenizer(worker), texts, 101, wanted, Progress())


LARGE = {
    "lines": lambda: [numbered(100_000, " \n")],
    "one line": lambda: [numbered(100_000)],
    "no spaces": lambda: [numbered(100_000, "")],
    "many texts": lambda: [numbered(100, first=first) for first in range(0, 100_000, 100)],
}


@given(st.text("ab \n", max_size=400), st.integers(1, 150))
def test_neighbouring_excerpts_lose_and_repeat_nothing(text, length):
    assert "".join(excerpt(text, start, length) for start in range(0, len(text), length)) == text


@pytest.mark.parametrize("form", LARGE)
def test_requests_come_from_all_over_a_large_text_of_which_little_is_tokenized(worker, form):
    material = material_of(worker, LARGE[form]())
    sessions = [drawn(material, 4) for _ in range(8)]
    found = places(worker, [prompt for session in sessions for prompt in session])
    assert worker.characters < 2.2 * SMALL
    assert len(set(found)) == len(found)
    assert {place // 25_000 for place in found} == {0, 1, 2, 3}


def test_a_worker_sees_no_text_twice_until_all_of_it_has_run_out(worker):
    text = numbered(10_000)
    whole = len(worker.encode([text])[0])
    material = material_of(worker, [text])
    drawn(material, 5)  # an earlier session
    found = places(worker, drawn(material, 1, length=whole))
    assert len(set(found)) == len(found) > 9950
    assert len(drawn(material, 1, length=2 * whole)[0]) == 2 * whole


def test_a_small_corpus_is_read_whole_and_in_order(worker):
    texts = [numbered(1000), numbered(1000, first=1000)]
    first, second = worker.encode([f"{text}\n\n" for text in texts])
    tokens = material_of(worker, texts).text.read(0, len(first) + len(second) + 3)
    assert list(tokens) == first + second + first[:3]


def test_few_of_many_conversations_are_tokenized_and_no_session_repeats_anothers(worker):
    talks = [numbered(5 if n % 4 else 200, first=200 * n) for n in range(4000)]
    material = material_of(worker, talks=[numbered(100_000), *talks])
    sessions = [drawn(material, 10, "chat", (20, 90)) for _ in range(8)]
    found = places(worker, [prompt for session in sessions for prompt in session])
    assert len(set(found)) == len(found) == 5 * 10 * 8
    assert worker.characters < 3 * SMALL


def test_the_only_conversation_that_fits_is_found_among_many(worker):
    talks = [numbered(60, first=100 * n) for n in range(200)]
    material = material_of(worker, talks=[*talks, numbered(2, first=999_990)])
    for _ in range(2):
        assert places(worker, drawn(material, 2, "chat", (10, 80))) == [999_990, 999_991]


@pytest.mark.parametrize("separator", [" ", ""])
def test_a_huge_question_or_conversation_is_read_only_until_it_is_too_long(worker, separator):
    tokenizer = Tokenizer(worker)
    huge = numbered(100_000, separator)
    assert len(tokenizer.chat([huge], most=100)[0]) > 100
    assert len(tokenizer.converse([[{"role": "user", "content": huge}]], most=100)[0]) > 100
    assert worker.characters < 3000


def test_a_prompt_that_fits_is_whole_even_if_its_tokens_are_long(worker):
    worker.tokenizer.add_tokens(["-" * 50])
    question = "-" * 5000
    (whole,) = Tokenizer(worker).chat([question])
    assert Tokenizer(worker).chat([question], most=len(whole)) == [whole]
    assert len(Tokenizer(worker).chat([question], most=len(whole) - 1)[0]) == len(whole)


@pytest.mark.parametrize("form", ["lines", "one line", "no spaces"])
def test_a_goldens_prompts_come_from_all_over_a_large_text_of_which_little_is_read(worker, form):
    made = cut(worker, {"book": LARGE[form]()[0]}, wanted=16)
    found = places(worker, made.values())
    assert [len(prompt) for prompt in made.values()] == [101] * 16
    assert worker.characters < 16 * 1100
    assert len(set(found)) == len(found)
    assert {place // 12_500 for place in found} == set(range(8))


def test_of_many_texts_only_those_that_give_a_prompt_are_tokenized(worker):
    texts = {f"text{n}": text for n, text in enumerate(LARGE["many texts"]())}
    assert list(cut(worker, texts, wanted=16)) == list(texts)[:16]
    assert worker.characters < 16 * 1100


def test_small_texts_give_every_stretch_from_each_in_turn_and_from_the_middle_first(worker):
    texts = {"a": numbered(50), "b": numbered(50, first=50)}
    tokens = dict(zip(texts, worker.encode(list(texts.values())), strict=True))
    assert {len(each) // 100 for each in tokens.values()} == {3}
    expected = [
        (0, *tokens[name][start : start + 100]) for start in (100, 0, 200) for name in texts
    ]
    assert list(cut(worker, texts, wanted=1).values()) == expected


def test_a_large_text_is_found_too_short_only_if_all_of_it_is(worker):
    text = numbered(5000)
    held = len(worker.encode([text])[0]) // 100
    assert len(cut(worker, {"book": text}, wanted=held)) == held
    assert len(cut(worker, {"book": text}, wanted=held + 1)) == held


def test_a_text_whose_excerpts_are_too_short_is_read_whole(worker):
    worker.tokenizer.add_tokens(["-" * 400])
    text = "".join(f"{number}{'-' * 400}" for number in range(1000, 1200))
    assert len(cut(worker, {"table": text}, wanted=4)) == 4
