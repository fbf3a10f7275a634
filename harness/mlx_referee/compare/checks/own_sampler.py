"""Holds the `sample` of a user's runtime.py to the chances that it is given."""

from collections.abc import Mapping

import numpy as np

from mlx_referee.compare.checks import draws
from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.sampler_definitions import Scores, softmax
from mlx_referee.completions import DeclinedError

CALLS = 200
DRAWS = 200
"""At each temperature, the sampler is called so many times, for so many tokens."""
_TEMPERATURES = (0.0, 0.8, 1.4)
_LOGITS = np.arange(5, 5 + 7 * 16, 7) % 16 / 5

Counts = Mapping[float, list[int]]


class OwnSamplerCase(CheckCase[Counts]):
    def describe(self) -> str:
        return f"sample(), with the logits {_LOGITS.tolist()} and the temperatures {_TEMPERATURES}"

    def observe(self, side: CheckedSide) -> Counts:
        if "sample" in side.ask(self.subject, "lacks", list[str]):
            raise DeclinedError("it has no sample()")
        return {temperature: self._draw(side, temperature) for temperature in _TEMPERATURES}

    def read(self, seen: Counts, base: Counts | None, head: Counts | None) -> SideReading:
        for temperature, counts in seen.items():
            if fault := draws.counts_fault(counts, _chances(temperature)):
                return SideReading(right=False, account=f"{fault}, at temperature {temperature:g}")
        return SideReading(right=True, account="draws each token as often as is right")

    def difference(self, base: Counts, head: Counts) -> str:
        return max(draws.counts_difference(base[each], head[each]) for each in _TEMPERATURES)

    def _draw(self, side: CheckedSide, temperature: float) -> list[int]:
        """The last count is of tokens that do not exist."""
        logprobs = np.log(softmax(_LOGITS)).tolist()
        arguments = {"logprobs": logprobs, "temperature": temperature, "calls": CALLS}
        drawn = side.ask(self.subject, "sample", dict[int, int], count=DRAWS, **arguments)
        counts = [drawn.get(token, 0) for token in range(len(_LOGITS))]
        return [*counts, max(CALLS * DRAWS - sum(counts), 0)]


def _chances(temperature: float) -> Scores:
    greedy = np.eye(len(_LOGITS))[_LOGITS.argmax()]
    return np.append(softmax(_LOGITS / temperature) if temperature else greedy, 0)
