"""From the readings within one layer to the module that is to blame. Pure."""

from dataclasses import dataclass, replace

from mlx_referee.compare.layers.matching import ModuleMatch, ModulePair
from mlx_referee.compare.layers.slight import those_that_matter
from mlx_referee.compare.layers.tapped_sides import MeasuredTap
from mlx_referee.compare.layers.tolerance import Tolerance
from mlx_referee.formats.divergence import AddedError, ModuleKind
from mlx_referee.layer_taps import input_tap, output_tap

UNMATCHED = "The sides' modules could not be matched there, so this gives the layer alone."


@dataclass(frozen=True, kw_only=True)
class ModuleBlame:
    rows: tuple[AddedError, ...] = ()
    module: ModuleKind | None = None
    pair: ModulePair | None = None
    """Set if the module is one that both sides call."""
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class StageReadings:
    """One stage, with its modules tapped. `layer` is None for the one after the last layer."""

    layer: int | None
    match: ModuleMatch
    taps: dict[str, MeasuredTap]
    closing_tap: str
    tolerance: Tolerance

    def blame(self) -> ModuleBlame:
        """The first tap that differs is to blame, though later ones may add errors of their own."""
        steps: list[ModuleBlame] = []
        for slot, pair in enumerate(self.match.pairs):
            steps.append(self._between(input_tap(slot), slot, f"before {pair.head}"))
            steps.append(self._within(slot, pair))
        ending = "lm_head" if self.layer is None else "after its modules"
        steps.append(self._between(self.closing_tap, len(self.match.pairs), ending))
        rows = tuple(row for step in steps for row in step.rows)
        differing = those_that_matter(rows)
        for step in steps:
            if any(row in differing for row in step.rows):
                return replace(step, rows=rows)
        return ModuleBlame(rows=rows, note="No one module differs by more than its own rounding.")

    def _within(self, slot: int, pair: ModulePair) -> ModuleBlame:
        tap = self.taps.get(output_tap(slot))
        if tap is None:
            return ModuleBlame()
        kind = "router" if tap.reading.is_rerouted and pair.kind == "mlp" else pair.kind
        row = self.tolerance.added_error(tap, self.layer, kind, pair.head)
        note = "" if kind else f"The module is {pair.head}, which is of no kind that is known."
        return ModuleBlame(rows=(row,), module=kind, pair=pair, note=note)

    def _between(self, tap_name: str, slot: int, title: str) -> ModuleBlame:
        """Read the code that leads up to a slot. It gets a row only if it differs."""
        tap = self.taps.get(tap_name)
        if tap is None:
            return ModuleBlame()
        kind, note = self._what_lies_before(slot)
        row = self.tolerance.added_error(tap, self.layer, kind, title)
        return ModuleBlame(rows=(row,) if row.differs else (), module=kind, note=note)

    def _what_lies_before(self, slot: int) -> tuple[ModuleKind | None, str]:
        lone = [each for each in self.match.lone if each.before == slot]
        is_unread = slot > 0 and output_tap(slot - 1) not in self.taps
        if is_unread or len(lone) > 1 or not (self.match.pairs or lone):
            return None, UNMATCHED
        if lone:
            return lone[0].kind, f"Only one side calls {lone[0].name}."
        return "head" if self.layer is None else "residual", ""
