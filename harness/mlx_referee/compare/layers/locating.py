"""The search itself: every layer, then the modules of the first that differs, then weights."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from msgspec import structs

from mlx_referee.compare.layers.blame import ModuleBlame, StageReadings
from mlx_referee.compare.layers.matching import ModulePair, match_modules
from mlx_referee.compare.layers.slight import those_that_matter
from mlx_referee.compare.layers.tapped_sides import MeasuredTap, TappedSides
from mlx_referee.compare.layers.tensors import tensor_differences
from mlx_referee.compare.layers.tolerance import HIGHEST_LIMIT, Tolerance
from mlx_referee.completions import DeclinedError
from mlx_referee.errors import RunError
from mlx_referee.formats.divergence import (
    MAX_LAYERS,
    MAX_TENSORS,
    AddedError,
    Divergence,
    LayerSearch,
    TensorDifference,
)
from mlx_referee.formats.types import as_label
from mlx_referee.layer_taps import (
    CalledModule,
    LayerCountRequest,
    OutlineRequest,
    TappedPass,
    TensorPrint,
    WeightsRequest,
    boundary_tap,
)

_SAMPLED_POSITIONS = 64
_OUTLINE_TOKENS = 7


class _CannotCompareError(Exception):
    """Why the layers cannot be compared."""


def locate(
    sides: TappedSides,
    tokens: Sequence[int],
    *,
    against: Literal["BASE", "the reference"],
    has_ties: bool,
    has_all_logits: bool = True,
) -> LayerSearch:
    """Whatever goes wrong in a worker, return what was found until then, with a note."""
    ran_on = as_label(f"{sides.subject.title} in {sides.float_type}")
    count = len(tokens)
    search = LayerSearch(ran_on=ran_on, against=against, tokens=count)
    positions = _spread_over(count) if has_all_logits else (count - 1,)
    locator = _Locator(
        sides,
        TappedPass(tokens=tuple(tokens), positions=positions),
        Tolerance(float_type=sides.float_type, tokens=count, has_ties=has_ties),
    )
    try:
        for further in locator.advance(search):
            search = further
    except _CannotCompareError as error:
        return structs.replace(search, note=as_label(str(error)))
    except (RunError, DeclinedError, OSError) as error:
        detail = error.detail if isinstance(error, RunError) else str(error)
        last_line = detail.strip().rpartition("\n")[2] or type(error).__name__
        return structs.replace(search, note=as_label(f"The search stopped: {last_line}"))
    return search


def _spread_over(count: int) -> tuple[int, ...]:
    steps = _SAMPLED_POSITIONS - 1
    return tuple(sorted({step * (count - 1) // steps for step in range(steps + 1)}))


class _Locator:
    def __init__(self, sides: TappedSides, tapped: TappedPass, tolerance: Tolerance) -> None:
        self._sides = sides
        self._tapped = tapped
        self._tolerance = tolerance

    def advance(self, search: LayerSearch) -> Iterator[LayerSearch]:
        """Yield the search each time that it knows more."""
        stages = self._stages(self._layer_count())
        search = structs.replace(search, layers=tuple(stages))
        differing = those_that_matter(stages)
        if not differing:
            yield search
            return
        stage = stages.index(differing[0])
        layer = stages[stage].layer
        place = Divergence(layer=layer, module=None if stage else "embedding")
        search = structs.replace(search, divergence=place)
        yield search
        pair = None
        if stage:
            blame = self._blame(stage, layer)
            pair = blame.pair
            place = Divergence(layer=layer, module=blame.module)
            note = as_label(blame.note)
            search = structs.replace(search, divergence=place, modules=blame.rows, note=note)
            yield search
        tensors = islice(self._tensors(stage, layer, pair), MAX_TENSORS)
        yield structs.replace(search, tensors=tuple(tensors))

    def _layer_count(self) -> int:
        sides = self._sides
        of_head: int = sides.ask(sides.head, LayerCountRequest(), int)
        of_yardstick: int = sides.ask(sides.yardstick, LayerCountRequest(), int)
        if not (0 < of_head <= MAX_LAYERS and 0 < of_yardstick <= MAX_LAYERS):
            raise _CannotCompareError("A side holds no MLX or PyTorch model with a list of layers.")
        if of_head != of_yardstick:
            raise _CannotCompareError(f"HEAD has {of_head} layers, and not {of_yardstick}.")
        return of_head

    def _stages(self, layers: int) -> list[AddedError]:
        """Each recording begins at the boundary at which the one before it ended."""
        taps: dict[str, MeasuredTap] = {}
        first = 0
        while first <= layers:
            tapped = structs.replace(self._tapped, first=first)
            replayed = self._sides.replay(tapped, self._tolerance.nudge, self._tolerance.limit_for)
            taps = replayed.taps | taps  # where it began, HEAD's error was an inherited one
            first = max(replayed.last_boundary, first + 1)
        stages = []
        for stage in range(layers + 2):
            tap = taps.get(boundary_tap(stage))
            if tap is None:
                place = f"layer {stage}" if stage < layers else "the head"
                raise _CannotCompareError(f"The sides do not hand {place} arrays of one shape.")
            if tap.rounding > HIGHEST_LIMIT:
                raise _CannotCompareError(
                    "The other side does not repeat itself. It may run a layer more than once."
                )
            if stage in (0, layers + 1):
                module: Literal["head", "embedding"] = "head" if stage else "embedding"
                stages.append(self._tolerance.added_error(tap, None, module))
            else:
                stages.append(self._tolerance.added_error(tap, stage - 1, None))
        return stages

    def _blame(self, stage: int, layer: int | None) -> ModuleBlame:
        sides = self._sides
        tapped = structs.replace(self._tapped, first=stage - 1, last=stage)
        tokens = tapped.tokens[:_OUTLINE_TOKENS]
        short = structs.replace(tapped, tokens=tokens, positions=(len(tokens) - 1,))
        of_head = sides.ask(sides.head, OutlineRequest(short), list[CalledModule])
        of_yardstick = sides.ask(sides.yardstick, OutlineRequest(short), list[CalledModule])
        match = match_modules(of_yardstick, of_head)
        replayed = sides.replay(
            structs.replace(
                tapped, slots={pair.yardstick: slot for slot, pair in enumerate(match.pairs)}
            ),
            self._tolerance.nudge,
            self._tolerance.limit_for,
            head_slots={pair.head: slot for slot, pair in enumerate(match.pairs)},
        )
        readings = StageReadings(
            layer=layer,
            match=match,
            taps=replayed.taps,
            closing_tap=boundary_tap(stage),
            tolerance=self._tolerance,
        )
        return readings.blame()

    def _tensors(
        self, stage: int, layer: int | None, pair: ModulePair | None
    ) -> Iterator[TensorDifference]:
        sides = self._sides
        head_module = pair.head.partition("#")[0] if pair else ""
        their_module = pair.yardstick.partition("#")[0] if pair else ""
        kind = list[TensorPrint]
        of_head = sides.ask(sides.head, WeightsRequest(stage, head_module), kind)
        of_yardstick = sides.ask(sides.yardstick, WeightsRequest(stage, their_module), kind)
        prefix = "" if layer is None else f"layers.{layer}."
        prefix += f"{head_module}." if pair else ""
        return tensor_differences(of_yardstick, of_head, prefix)
