"""The check `options`: with its exact options, a side must still agree with its plain pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.agreement import EXACT
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckedSide
from mlx_referee.compare.checks.exchanges import Ask, Exchange
from mlx_referee.compare.checks.model_cases import CAPS, AnyCase
from mlx_referee.compare.checks.model_shape import ModelShape
from mlx_referee.compare.checks.paths import (
    CheckedReplies,
    ExchangeCase,
    PathCase,
    length_fault,
    run_and_check,
)
from mlx_referee.compare.checks.precision import ROOM, median_error
from mlx_referee.compare.side_options import exact_options
from mlx_referee.completions import EngineSetup


def option_cases(shape: ModelShape, prompt_length: int, seed: int) -> Iterator[AnyCase]:
    """A prompt of `prompt_length` tokens brings every option into play."""

    def exchange(*asks: Ask) -> Exchange:
        return Exchange(rounds=(asks,), setup=EngineSetup(), vocabulary=shape.vocabulary, seed=seed)

    for ask in (Ask("A", 7, 24), Ask("A", prompt_length, 12)):
        yield ExactOptionsCase(
            check=names.OPTIONS,
            subject=THE_MODEL,
            exchange=exchange(ask),
            has_ties=shape.has_experts,
        )
    if shape.has_16_bits:
        yield RoundedOptionsCase(
            check=names.OPTIONS,
            subject=THE_MODEL.in_its_own_type(),
            exchange=exchange(Ask("A", 30, 64)),
            has_ties=True,
        )


def _with_exact_options(exchange: Exchange, side: CheckedSide) -> Exchange:
    setup = structs.replace(exchange.setup, options=exact_options(side.options))
    return replace(exchange, setup=setup)


class ExactOptionsCase(PathCase):
    def describe(self) -> str:
        return f"With each side's exact options\n{super().describe()}"

    def observe(self, side: CheckedSide) -> CheckedReplies:
        return run_and_check(_with_exact_options(self.exchange, side), side, self)


@dataclass(frozen=True)
class RoundedWithOptions:
    """Errors from the side's plain pass in float32, at the median token."""

    fault: str
    error: float
    error_without: float


class RoundedOptionsCase(ExchangeCase[RoundedWithOptions]):
    """In 16 bits the text may part at a tie. The yardstick is the side's rounding without them."""

    CAN_BE_ACCEPTED = False

    def describe(self) -> str:
        return f"With each side's exact options, and without\n{super().describe()}"

    def observe(self, side: CheckedSide) -> RoundedWithOptions:
        without = run_and_check(self.exchange, side, self)
        with_them = without
        if exact_options(side.options):
            with_them = run_and_check(_with_exact_options(self.exchange, side), side, self)
        fault = length_fault(with_them.replies)
        return RoundedWithOptions(fault, median_error(with_them), median_error(without))

    def read(
        self,
        seen: RoundedWithOptions,
        base: RoundedWithOptions | None,
        head: RoundedWithOptions | None,
    ) -> SideReading:
        if seen.fault:
            return SideReading(right=False, account=seen.fault)
        limit = max(ROOM * min(seen.error_without, CAPS[None]), seen.error_without, EXACT)
        account = (
            f"is {seen.error:.2g} from its plain pass in float32 at the median token, and"
            f" {seen.error_without:.2g} without them"
        )
        return SideReading(seen.error <= limit, account, error=seen.error, limit=limit)

    def difference(self, base: RoundedWithOptions, head: RoundedWithOptions) -> str:
        return "HEAD's error is larger." if head.error > ROOM * base.error else ""

    def smaller(self) -> Iterator["RoundedOptionsCase"]:
        """The median of fewer tokens would say little."""
        return iter(())

    def tokens(self) -> tuple[int, int]:
        prefill, decode = super().tokens()
        return 2 * prefill, 2 * decode
