"""Draws the requests of a comparison's sessions from the texts."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from threading import Lock
from typing import Self

from mlx_referee.compare.load.schedules import draw_arrivals
from mlx_referee.compare.workloads import ScenarioWork
from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.corpus import Corpus
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.scenarios.prompts import Drawer, TokenizedCorpus, tokenize_corpora
from mlx_referee.measure.scenarios.turns import Prompt, Turn
from mlx_referee.sampling import NOISE_OFFSETS

_GPU_OPENING_TOKENS = 16
_CPU_OPENING_TOKENS = 2
"""An opening's replies are cut to the least that meets all that is prepared only once."""
_TOKENS_FOR_MARKS = 4096
_OPENING_GAP_SECONDS = 0.001


class RequestDrawer:
    """Each conversation gets a mark as its second token, so that no cache can hold its start."""

    def __init__(self, corpus: TokenizedCorpus, on_gpu: bool) -> None:
        self._corpus = corpus
        self._drawer = Drawer(corpus)
        self._drawing = Lock()  # both sides' first looks draw at once
        self._marks = cycle(set(corpus.text.read(0, _TOKENS_FOR_MARKS)))
        self._opening_tokens = _GPU_OPENING_TOKENS if on_gpu else _CPU_OPENING_TOKENS

    @classmethod
    def of(cls, bench: Bench, texts: Corpus) -> Self:
        return cls(tokenize_corpora(bench, texts)[0], bench.on_gpu)

    def session(
        self, workloads: Sequence[ScenarioWork], goes: Mapping[str, int]
    ) -> SessionPlan[Turn]:
        """Under load, a go is one request.

        The schedules come first, so that each is begun by one side and in the next session by the
        other. They are alike but for the rate, so one opening serves them all.
        """
        loads = [each for each in workloads if each.rate]
        others = [each for each in workloads if not each.rate]
        schedules = [self.schedule(each, goes[each.name]) for each in loads]
        drawn = [self.go(each) for each in others for _ in range(goes[each.name])]
        random.shuffle(drawn)  # or one scenario would always pay for what the opening left cold
        return SessionPlan(
            opening=[turn for each in (*others, *loads[:1]) for turn in self.opening(each)],
            tasks=[*schedules, *(turn for turns in drawn for turn in turns)],
            noise_seed=new_noise_seed(),
        )

    def go(self, workload: ScenarioWork) -> list[Turn]:
        return [
            Turn(
                scenario=workload.name,
                prompts=[self._prompt(workload, lengths, number == 0) for lengths in turn],
                number=number,
                is_continued=number + 1 < len(workload.turns),
            )
            for number, turn in enumerate(workload.turns)
        ]

    def schedule(self, workload: ScenarioWork, requests: int) -> Turn:
        assert workload.rate is not None
        lengths = workload.turns[0][0]
        return Turn(
            scenario=workload.name,
            prompts=[self._prompt(workload, lengths, is_first=True) for _ in range(requests)],
            due_seconds=draw_arrivals(workload.rate, requests, random.Random()),
        )

    def opening(self, workload: ScenarioWork) -> list[Turn]:
        """Draw a go with the same prompts' lengths, whose last replies are short, and uneven."""
        *earlier, last = self.go(workload)
        prompts = [
            replace(prompt, offsets=prompt.offsets[: self._opening_tokens + stream])
            for stream, prompt in enumerate(last.prompts)
        ]
        if workload.rate:
            due = [_OPENING_GAP_SECONDS * stream for stream in range(len(prompts))]
            last = replace(last, due_seconds=due)
        return [*earlier, replace(last, prompts=prompts)]

    def passage(self, length: int) -> Sequence[int]:
        with self._drawing:
            return self._drawer.prompt_of_length("long", length, first=True)

    def unrelated_tokens(self, count: int) -> list[int]:
        """Return tokens of the texts, in an order that no text has."""
        with self._drawing:
            return random.sample(list(islice(self._marks, count)), count)

    def _prompt(self, workload: ScenarioWork, lengths: Lengths, is_first: bool) -> Prompt:
        with self._drawing:
            tokens = list(self._drawer.prompt_of_length(workload.kind, lengths.prompt, is_first))
            if is_first:
                tokens[min(1, len(tokens) - 1)] = next(self._marks)
        return Prompt(
            tokens=tokens,
            temperature=workload.temperature,
            offsets=random.sample(range(NOISE_OFFSETS), lengths.reply),
            stop_tokens=self._corpus.stop_tokens,
        )
