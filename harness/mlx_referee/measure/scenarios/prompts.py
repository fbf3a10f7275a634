"""Draws the requests of each scenario from a corpus, afresh for each session."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.scenarios import Bounds, Scenario, ScenarioKind, Shape
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.scenarios.tokenized import TokenizedConversations, TokenizedText
from mlx_referee.measure.scenarios.turns import Prompt, Turn
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer
from mlx_referee.sampling import NOISE_OFFSETS

WARM_UP_TOKENS = 6
_SECRET = random.SystemRandom()
_INSTRUCTIONS: dict[ScenarioKind, str] = {
    "chat": "Discuss this:",
    "edit": "Copy this out, and mend any spelling mistakes:",
    "long": "Summarise this:",
    "batch": "Explain this:",
    "turns": "Comment on this:",
}
_MOST_CUT = 4
"""A conversation may be this many times as long as a prompt that is cut from it."""
_COPY_START = 8
"""An edit's reply is begun with this much of its text, so that a small model copies it too."""


@dataclass(frozen=True)
class Frame:
    """The tokens that a chat template puts before and after a user's text."""

    head: Sequence[int]
    tail: Sequence[int]


class TokenizedCorpus:
    """A corpus in one model's tokens. Drawing from a large one may start the bench's tokenizer."""

    def __init__(self, corpus: Corpus, bench: Bench, tokenizer: Tokenizer) -> None:
        self.text = TokenizedText(corpus.prose, bench, tokenizer)
        self.conversations = TokenizedConversations(corpus.conversations, bench, tokenizer)
        self.stop_tokens = tuple(tokenizer.stop_tokens())
        self.frames = {kind: _first_frame(tokenizer, text) for kind, text in _INSTRUCTIONS.items()}
        self.later_frame = _later_frame(tokenizer)


def tokenize_corpora(bench: Bench, *corpora: Corpus) -> list[TokenizedCorpus]:
    bench.progress.stage("Tokenizing the texts")
    with open_tokenizer(bench) as tokenizer:
        return [TokenizedCorpus(corpus, bench, tokenizer) for corpus in corpora]


def _around(tokenizer: Tokenizer, messages: Sequence[tuple[str, str]]) -> Frame:
    """Find the tokens before and after the `{}` in these messages, by filling it in two ways."""
    talks = [
        [{"role": role, "content": text.format(word)} for role, text in messages]
        for word in ("one", "Two")
    ]
    one, other = tokenizer.converse(talks)
    reversed_tail = _shared_start(one[::-1], other[::-1])
    return Frame(head=_shared_start(one, other), tail=reversed_tail[::-1])


def _shared_start(one: Sequence[int], other: Sequence[int]) -> Sequence[int]:
    shared = []
    for token, other_token in zip(one, other, strict=False):
        if token != other_token:
            break
        shared.append(token)
    return shared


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

    def __init__(self, corpus: TokenizedCorpus) -> None:
        self._corpus = corpus
        self._place = corpus.text.choose_start(_SECRET)
        count = len(corpus.conversations)
        self._unseen = _SECRET.sample(range(count), count)

    def draw(self, scenario: Scenario) -> list[Turn]:
        """Draw one go at a scenario."""
        shape = scenario.shape
        streams = _SECRET.randint(*shape.concurrency)
        turns = []
        for number in range(_SECRET.randint(*shape.turns)):
            prompts = [self._prompt(scenario.work, shape, number == 0) for _ in range(streams)]
            turns.append(Turn(scenario.name, prompts, number))
        return turns

    def draw_each(self, scenarios: Sequence[Scenario]) -> list[Turn]:
        return [turn for scenario in scenarios for turn in self.draw(scenario)]

    def prompt_of_length(self, kind: ScenarioKind, length: int, first: bool) -> Sequence[int]:
        """Return exactly `length` tokens. A longer conversation loses its start."""
        if not first:
            return self._passage(self._corpus.later_frame, length, echo=0)
        tokens = self._opening(kind, Bounds(length, _MOST_CUT * length), length)
        return [tokens[0], *tokens[len(tokens) - length + 1 :]]

    def _prompt(self, kind: ScenarioKind, shape: Shape, first: bool) -> Prompt:
        length = _SECRET.randint(*shape.prompt_tokens)
        if first:
            tokens = self._opening(kind, shape.prompt_tokens, length)
        else:
            tokens = self._passage(self._corpus.later_frame, length, echo=0)
        # Distinct offsets: two positions with the same noise would tend to the same token.
        offsets = _SECRET.sample(range(NOISE_OFFSETS), _SECRET.randint(*shape.output_tokens))
        return Prompt(
            tokens=tokens,
            temperature=round(_SECRET.uniform(*shape.temperature), 3),
            offsets=array("i", offsets),
            stop_tokens=self._corpus.stop_tokens,
        )

    def _opening(self, kind: ScenarioKind, suiting: Bounds[int], length: int) -> Sequence[int]:
        """Take one of the corpus's conversations if it suits, and else a passage of its text."""
        if kind not in ("edit", "long"):
            conversation = self._corpus.conversations.take(self._unseen, *suiting)
            if conversation:
                return conversation
        echo = _COPY_START if kind == "edit" else 0
        return self._passage(self._corpus.frames[kind], length, echo)

    def _next_text(self, count: int) -> Sequence[int]:
        tokens = self._corpus.text.read(self._place, count)
        self._place += count
        return tokens

    def _passage(self, frame: Frame, length: int, echo: int) -> Sequence[int]:
        """Return exactly `length` tokens. A prompt too short for the template is bare text."""
        room = length - len(frame.head) - len(frame.tail) - echo
        if room < max(echo, 1):
            return self._next_text(length)
        text = self._next_text(room)
        return array("i", [*frame.head, *text, *frame.tail, *text[:echo]])


def draw_session(
    scenarios: Sequence[Scenario], public: TokenizedCorpus, hidden: TokenizedCorpus | None = None
) -> SessionPlan[Turn]:
    """Draw a session. It warms up on public text: on one stream, and on a batch if it has any."""
    public_drawer = Drawer(public)
    single = [scenario for scenario in scenarios if scenario.shape.concurrency.most == 1]
    batched = [scenario for scenario in scenarios if scenario not in single]
    shortest = [
        min(group, key=lambda scenario: scenario.shape.max_tokens)
        for group in (single, batched)
        if group
    ]
    warm_up = public_drawer.draw_each(shortest)
    drawer = Drawer(hidden) if hidden else public_drawer
    goes = [drawer.draw(scenario) for scenario in scenarios for _ in range(scenario.repeats)]
    _SECRET.shuffle(goes)  # or one scenario would always pay for what the warm-up left cold
    return SessionPlan(
        tasks=[turn for turns in goes for turn in turns],
        warm_up=[turn.shortened(WARM_UP_TOKENS) for turn in warm_up],
        rehearsal=Drawer(public).draw_each(scenarios),
        noise_seed=new_noise_seed(),
    )
