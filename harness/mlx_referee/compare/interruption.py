"""Carries what had been found up to the command, when a signal ends a comparison."""

from mlx_referee.formats.comparison import Comparison, ModelRecord
from mlx_referee.interrupts import Interrupted


class InterruptedModel(Interrupted):
    def __init__(self, cause: Interrupted, record: ModelRecord) -> None:
        super().__init__(cause.number)
        self.record = record


class InterruptedComparison(Interrupted):
    def __init__(self, cause: Interrupted, comparison: Comparison) -> None:
        super().__init__(cause.number)
        self.comparison = comparison
