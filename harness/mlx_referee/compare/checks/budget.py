"""Chooses which cases also run on the user's own model, by what they would cost. Pure."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.model_cases import AnyCase
from mlx_referee.models.sizes import ModelSize

SECONDS_BESIDE_A_MINIATURE = 30
SECONDS_ALONE = 150
_WITHOUT_BLAS = 20
"""How much slower a CPU's prefill is in 16 bits, or with quantised weights."""
_CPU_ATTENTION_SECONDS = 5e-9
"""For one head and one pair of tokens."""


@dataclass(frozen=True, kw_only=True)
class CaseCosts:
    size: ModelSize
    heads: int
    """In all the layers together."""
    on_cpu: bool

    def seconds(self, case: AnyCase) -> float:
        prefill, decode = case.tokens()
        pace = self.size.token_seconds(self.on_cpu)
        if not self.on_cpu:
            return prefill * pace.prefill + decode * pace.decode
        has_blas = case.subject.float32 and self.size.bits >= 16
        attention = prefill**2 * self.heads * _CPU_ATTENTION_SECONDS
        products = prefill * pace.prefill * (1 if has_blas else _WITHOUT_BLAS)
        return products + attention + decode * pace.decode

    def prefilled_in(self, seconds: float) -> int:
        """Estimate how many tokens that is, in float32."""
        lacks_blas = self.on_cpu and self.size.bits < 16
        pace = self.size.token_seconds(self.on_cpu).prefill * (_WITHOUT_BLAS if lacks_blas else 1)
        return int(seconds / pace)


def within(seconds: float, cases: Sequence[AnyCase], costs: CaseCosts) -> list[AnyCase]:
    """Take each check's first case, then each one's second, and so on, while they fit."""
    ranks = {}
    seen = Counter[str]()
    for case in cases:
        ranks[case] = seen[case.check]
        seen[case.check] += 1
    chosen = set()
    for case in sorted(cases, key=lambda each: (ranks[each], each.check not in names.ESSENTIAL)):
        cost = costs.seconds(case)
        if cost <= seconds or (ranks[case] == 0 and case.check in names.ESSENTIAL):
            chosen.add(case)
            seconds -= cost
    return [case for case in cases if case in chosen]


def first_of_each(checks: Collection[str], cases: Sequence[AnyCase]) -> list[AnyCase]:
    firsts: dict[str, AnyCase] = {}
    for case in cases:
        firsts.setdefault(case.check, case)
    return [case for check, case in firsts.items() if check in checks]
