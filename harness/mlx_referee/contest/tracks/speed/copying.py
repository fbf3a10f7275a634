"""Finds what copying from earlier text predicts, since a submission could skip that work."""

from collections.abc import Iterable

from mlx_referee.formats.golden import Case

MATCH_LENGTHS = (4, 3, 2)
DEGENERATE_SHARE = 0.4
MIN_STEPS = 16


class Copier:
    """Guesses a text's next token from the places where its last few tokens came before."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._followers: dict[tuple[int, ...], list[int]] = {}
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        for ending in self._endings():
            self._followers.setdefault(ending, []).append(token)
        self._tokens.append(token)

    def guesses(self) -> list[int]:
        """List what followed the text's ending before, by longest match and then by recency."""
        guesses: list[int] = []
        for ending in self._endings():
            guesses.extend(reversed(self._followers.get(ending, [])))
        return guesses

    def _endings(self) -> list[tuple[int, ...]]:
        lengths = [length for length in MATCH_LENGTHS if length <= len(self._tokens)]
        return [tuple(self._tokens[-length:]) for length in lengths]


def copied_share(case: Case) -> float:
    """Return the share of steps at which copying gives away the answer or the next input."""
    copier = Copier(case.prompt_tokens)
    hits = 0
    for step in case.steps:
        guesses = copier.guesses()
        if guesses and guesses[0] in (step.expected, step.fed):
            hits += 1
        copier.append(step.fed)
    return hits / len(case.steps)


def degeneracy_warning(case: Case) -> str | None:
    if len(case.steps) < MIN_STEPS:
        return None
    share = copied_share(case)
    if share < DEGENERATE_SHARE:
        return None
    return (
        f"Case {case.name} is degenerate: copying from earlier text predicts {share:.0%} of its"
        " continuation, so a submission could skip work. Replace it with a less repetitive text."
    )
