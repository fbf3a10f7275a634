"""Has the reference read timed text, to see that it is as likely as the model's own.

The text is held against rivals: the same model at other temperatures, and with some tokens drawn at
random. Text that is truly the model's is N times likelier under a given rival at most once in N.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_referee.measure.driver import new_noise_seed
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.scenarios.turns import Completion

FALSE_ALARMS = 1e-5
"""The chance, at most, that one test refuses text that was sampled exactly."""
_FACTORS = (1.5, 3.0, 0.6, 0.15)
"""The rivals' temperatures, over the one that was asked for. None is near enough for rounding."""
_NEARLY_GREEDY = 0.3
"""Greedy text is read as if it had this temperature, since rounding may break a tie either way."""
_RANDOM_SHARE = 0.05
_RIVALS = (
    "a higher temperature",
    "a far higher temperature",
    "a lower temperature",
    "always taking the best token",
    "some tokens drawn at random",
)
_ROW: Any = list[float]


@dataclass(frozen=True)
class TextReading:
    tokens: int
    evidence: NDArray[np.float64]
    """For each rival, the logarithm of how many times likelier it makes the text."""

    @classmethod
    def of(cls, logprobs: NDArray[np.float64], vocabulary: int, *, greedy: bool) -> "TextReading":
        """`logprobs` has a row for each token, and a column for each of `temperatures_for`."""
        own = logprobs[:, :1]
        at_random = np.logaddexp(
            own + math.log1p(-_RANDOM_SHARE), math.log(_RANDOM_SHARE / vocabulary)
        )
        evidence = (np.hstack([logprobs[:, 1:], at_random]) - own).sum(axis=0)
        if greedy:  # it is meant to be colder
            evidence[: len(_FACTORS)] *= np.array(_FACTORS) > 1
        return cls(len(logprobs), evidence)

    @classmethod
    def together(cls, readings: Sequence["TextReading"]) -> "TextReading":
        evidence = np.sum([each.evidence for each in readings], axis=0)
        return cls(sum(each.tokens for each in readings), evidence)

    @property
    def fault(self) -> str:
        """Say what explains the text far better than the model does, if anything."""
        best = int(self.evidence.argmax())
        if self.evidence[best] < math.log(len(_RIVALS) / FALSE_ALARMS):
            return ""
        digits = min(self.evidence[best] / math.log(10), 999)
        return (
            f"Its {self.tokens:,} tokens are not what the model writes at the temperature that was"
            f" asked for. They are at least 10^{digits:.0f} times likelier with {_RIVALS[best]}."
        )


def temperatures_for(temperature: float) -> list[float]:
    own = temperature or _NEARLY_GREEDY
    return [own, *(own * factor for factor in _FACTORS)]


class TextReader:
    """It reads a conversation's turns quickest in their order."""

    def __init__(self, reference: LoadedRuntime, vocabulary: int) -> None:
        self._reference = reference
        self._vocabulary = vocabulary
        reference.ask("noise", type(None), seed=new_noise_seed(), vocabulary=vocabulary)

    def read(self, completion: Completion) -> TextReading:
        reference = self._reference
        temperature = completion.prompt.temperature
        reference.clock.restart()
        with reference.clock.on_clock() as deadline:
            reference.worker.send(
                "likelihoods",
                deadline,
                prompt=[*completion.history, *completion.prompt.tokens],
                written=list(completion.ids),
                temperatures=temperatures_for(temperature),
            )
            rows = [reference.worker.receive(_ROW, deadline) for _ in completion.ids]
        return TextReading.of(np.array(rows), self._vocabulary, greedy=temperature == 0)
