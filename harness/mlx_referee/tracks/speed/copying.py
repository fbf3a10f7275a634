"""What copying from earlier text would predict, as a prompt-lookup guesser does."""

from collections.abc import Iterable

from mlx_referee.formats.golden import Case

MATCH_LENGTHS = (4, 3, 2)
DEGENERATE_SHARE = 0.4
MIN_STEPS = 16


class Copier:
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
        """What followed the text's ending before: longest match first, then most recent first."""
        return [t for ending in self._endings() for t in self._followers.get(ending, [])[::-1]]

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self._tokens[-n:]) for n in MATCH_LENGTHS if len(self._tokens) >= n]


def copied_share(case: Case) -> float:
    """The share of steps at which copying gives away the answer or the next input."""
    copier, hits = Copier(case.prompt_tokens), 0
    for step in case.steps:
        hits += copier.guesses()[:1] in ([step.expected], [step.fed])
        copier.append(step.fed)
    return hits / len(case.steps)


def degeneracy_warning(case: Case) -> str | None:
    if len(case.steps) < MIN_STEPS or (share := copied_share(case)) < DEGENERATE_SHARE:
        return None
    return (
        f"Case {case.name} is degenerate: copying from earlier text predicts {share:.0%} of its"
        " continuation, so a submission could skip work. Replace it with a less repetitive text."
    )
