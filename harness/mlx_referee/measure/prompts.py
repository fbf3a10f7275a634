"""Draws the requests of each scenario from a corpus, afresh for each session."""

import random
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Any

from mlx_referee.errors import UsageError
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.scenarios import Kind, Scenario, Shape
from mlx_referee.measure.engine import Bench
from mlx_referee.measure.tokenized import TokenizedConversations, TokenizedText
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.sampling import NOISE_OFFSETS

Tokens = Sequence[int]
_SECRET = random.SystemRandom()
_INSTRUCTIONS: dict[Kind, str] = {
    "chat": "Discuss this:",
    "edit": "Copy this out, and mend any spelling mistakes:",
    "long": "Summarise this:",
    "batch": "Explain this:",
    "turns": "Comment on this:",
}
_COPY_START = 8
"""An edit's reply is begun with this much of its text, so that a small model copies it too."""


@dataclass(frozen=True)
class Prompt:
    """What a request adds to its stream, and the noise of each token that is to follow."""

    tokens: Tokens
    temperature: float
    offsets: Tokens
    stop_tokens: Tokens = ()

    def order(self, history: Tokens) -> dict[str, Any]:
        """Return the request as a worker gets it, after the earlier turns in `history`."""
        return {
            "tokens": [*history, *self.tokens],
            "temperature": self.temperature,
            "offsets": list(self.offsets),
            "stop_tokens": self.stop_tokens,
        }


@dataclass(frozen=True)
class Exchange:
    """One go at a scenario. Each turn has a prompt for each stream, and they are asked at once."""

    scenario: str
    turns: Sequence[Sequence[Prompt]]

    def shortened(self, most: int) -> "Exchange":
        turns = [[replace(p, offsets=p.offsets[:most]) for p in turn] for turn in self.turns]
        return Exchange(self.scenario, turns)


@dataclass(frozen=True)
class Programme:
    """What both sides do in one session. `seed` makes its table of noise."""

    seed: str
    warm_up: Sequence[Exchange]
    timed: Sequence[Exchange]
    rehearsal: Sequence[Exchange] = ()
    """Each scenario on public text, for a GPU's first worker. It compiles what a warm-up misses."""


@dataclass(frozen=True)
class Frame:
    """The tokens that a chat template puts before and after a user's text."""

    head: Tokens
    tail: Tokens


class Material:
    """A corpus in one model's tokens. Drawing from a large one may start the bench's tokenizer."""

    def __init__(self, corpus: Corpus, bench: Bench, tokenizer: Tokenizer) -> None:
        self.text = TokenizedText(corpus.prose, bench, tokenizer)
        self.conversations = TokenizedConversations(corpus.conversations, bench, tokenizer)
        self.stop_tokens = tuple(tokenizer.stop_tokens())
        self.frames = {kind: _first_frame(tokenizer, text) for kind, text in _INSTRUCTIONS.items()}
        self.later_frame = _later_frame(tokenizer)


def read_material(bench: Bench, *corpora: Corpus) -> list[Material]:
    bench.progress.stage("Tokenizing the texts")
    with open_tokenizer(bench) as tokenizer:
        return [Material(corpus, bench, tokenizer) for corpus in corpora]


def vocabulary_of(bench: Bench) -> int:
    if (size := bench.model_setting("vocab_size")) is None:
        raise UsageError(
            "The model's config.json has no vocab_size, which the noise needs. Add it."
        )
    return size


def _around(tokenizer: Tokenizer, messages: Sequence[tuple[str, str]]) -> Frame:
    """Find the tokens before and after the `{}` in these messages, by filling it in two ways."""
    talks = [
        [{"role": role, "content": text.format(word)} for role, text in messages]
        for word in ("one", "Two")
    ]
    one, other = tokenizer.converse(talks)
    return Frame(_shared_start(one, other), _shared_start(one[::-1], other[::-1])[::-1])


def _shared_start(one: Tokens, other: Tokens) -> Tokens:
    return [a for a, _ in takewhile(lambda pair: eq(*pair), zip(one, other, strict=False))]


def _first_frame(tokenizer: Tokenizer, instruction: str) -> Frame:
    return _around(tokenizer, [("user", instruction + "\n\n{}")])


def _later_frame(tokenizer: Tokenizer) -> Frame:
    """Find what stands between a reply and the user's next text, and what follows that text."""
    after_reply = _around(tokenizer, [("user", "Hello"), ("assistant", "{}"), ("user", "one")]).tail
    text = _around(tokenizer, [("user", "Hello"), ("assistant", "one"), ("user", "{}")])
    other = _around(tokenizer, [("user", "Hello"), ("assistant", "{}"), ("user", "Two")]).tail
    return Frame(_shared_start(after_reply, other), text.tail)


class Drawer:
    """Draws requests for one worker. It uses no text twice, for as long as the corpus lasts."""

    def __init__(self, material: Material) -> None:
        self._material = material
        self._place = material.text.choose_start(_SECRET)
        count = len(material.conversations)
        self._unseen = _SECRET.sample(range(count), count)

    def exchange(self, scenario: Scenario) -> Exchange:
        shape = scenario.shape
        streams, turns = _SECRET.randint(*shape.concurrency), _SECRET.randint(*shape.turns)
        return Exchange(
            scenario.name,
            [
                [self._prompt(scenario.work, shape, first=turn == 0) for _ in range(streams)]
                for turn in range(turns)
            ],
        )

    def _prompt(self, kind: Kind, shape: Shape, first: bool) -> Prompt:
        length = _SECRET.randint(*shape.prompt_tokens)
        if not first:
            tokens = self._passage(self._material.later_frame, length, echo=0)
        elif kind not in ("edit", "long") and (talk := self._conversation(shape)):
            tokens = talk
        else:
            echo = _COPY_START if kind == "edit" else 0
            tokens = self._passage(self._material.frames[kind], length, echo)
        # Distinct offsets: two positions with the same noise would tend to the same token.
        offsets = _SECRET.sample(range(NOISE_OFFSETS), _SECRET.randint(*shape.output_tokens))
        temperature = round(_SECRET.uniform(*shape.temperature), 3)
        return Prompt(tokens, temperature, array("i", offsets), self._material.stop_tokens)

    def _conversation(self, shape: Shape) -> Tokens | None:
        return self._material.conversations.take(self._unseen, *shape.prompt_tokens)

    def _next_text(self, count: int) -> Tokens:
        tokens = self._material.text.read(self._place, count)
        self._place += count
        return tokens

    def _passage(self, frame: Frame, length: int, echo: int) -> Tokens:
        """Return exactly `length` tokens. A prompt too short for the template is bare text."""
        room = length - len(frame.head) - len(frame.tail) - echo
        if room < max(echo, 1):
            return self._next_text(length)
        text = self._next_text(room)
        return array("i", [*frame.head, *text, *frame.tail, *text[:echo]])


WARM_UP_TOKENS = 6


def draw_programme(
    scenarios: Sequence[Scenario], public: Material, hidden: Material | None = None
) -> Programme:
    """Draw a session. It warms up on public text: on one stream, and on a batch if it has any."""
    known = Drawer(public)
    single = [scenario for scenario in scenarios if scenario.shape.concurrency[1] == 1]
    several = [scenario for scenario in scenarios if scenario not in single]
    warm_up = [
        known.exchange(min(group, key=lambda scenario: scenario.shape.max_tokens))
        for group in (single, several)
        if group
    ]
    drawer = Drawer(hidden) if hidden else known
    timed = [drawer.exchange(scenario) for scenario in scenarios for _ in range(scenario.repeats)]
    _SECRET.shuffle(timed)  # or one scenario would always pay for what the warm-up left cold
    warm_up = [exchange.shortened(WARM_UP_TOKENS) for exchange in warm_up]
    rehearsal = list(map(Drawer(public).exchange, scenarios))
    return Programme(secrets.token_hex(16), warm_up, timed, rehearsal)
