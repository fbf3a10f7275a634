"""The search for a layer, in words and table cells. Pure.

Only facts and a row's first cell hold text that a stranger may have chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mlx_referee.compare.finding_wording import TitledText
from mlx_referee.compare.layers.chart import layer_chart
from mlx_referee.compare.layers.slight import those_that_matter
from mlx_referee.formats.comparison import Comparison
from mlx_referee.formats.divergence import AddedError, Divergence, LayerSearch, ModuleKind
from mlx_referee.publish.charts.drawing import Chart

_MODULES: dict[ModuleKind, str] = {
    "embedding": "the embedding",
    "norm": "a norm",
    "attention": "the attention",
    "mixer": "the recurrent or convolutional mixer",
    "mlp": "the MLP",
    "router": "the router",
    "residual": "the code between its modules",
    "head": "the head",
}
_TENSORS = {
    "values": "has other values",
    "order": "has its values in another order",
    "shape": "has another shape",
    "missing": "is missing from HEAD",
    "extra": "is only in HEAD",
}


class LayerRow(NamedTuple):
    place: str
    error: str
    rounding: str
    differs: str


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    heading: ClassVar[str] = "Where they differ"
    columns: ClassVar[tuple[str, ...]] = ("Place", "Error added", "Rounding", "Differs")
    legend: ClassVar[str] = (
        "Each place gets the same input on both sides, so it inherits no error. Figures are shares"
        " of its output's size. Layers and positions count from 0."
    )

    summary: str
    facts: list[TitledText]
    rows: list[LayerRow]
    chart: Chart | None


def divergence_remarks(comparison: Comparison) -> list[str]:
    """Return what belongs in the headline."""
    if comparison.divergence is None:
        return []
    return [f"The first difference is {_place(comparison.divergence)}."]


def layer_report(search: LayerSearch | None) -> LayerReport | None:
    if search is None:
        return None
    facts = [TitledText("Ran on", f"{search.ran_on}, over {search.tokens:,} tokens")]
    facts += [TitledText("Weight", f"{each.name} {_TENSORS[each.how]}") for each in search.tensors]
    if search.note:
        facts.append(TitledText("Note", search.note))
    summary = _summary(search)
    return LayerReport(
        summary=summary,
        facts=facts,
        rows=_rows(search),
        chart=layer_chart(search.layers, summary) if search.layers else None,
    )


def _place(divergence: Divergence) -> str:
    if divergence.layer is None:
        if divergence.module in ("embedding", "head"):
            return f"in {_MODULES[divergence.module]}"
        return "in the last norm" if divergence.module == "norm" else "after the last layer"
    if divergence.module is None:
        return f"in layer {divergence.layer}"
    return f"in layer {divergence.layer}, in {_MODULES[divergence.module]}"


def _summary(search: LayerSearch) -> str:
    if not search.layers:
        return f"HEAD's layers could not be compared with those of {search.against}."
    if search.divergence is None:
        return f"No layer of HEAD differs from that of {search.against} by more than rounding."
    sentences = [f"HEAD first differs from {search.against} {_place(search.divergence)}."]
    differing = those_that_matter(search.layers)
    first = next(iter(those_that_matter(search.modules) or differing), None)
    if first and first.first_position is not None:
        sentences.append(
            f"It begins at position {first.first_position:,}, and shows at"
            f" {first.positions_over:,} of the {first.positions:,} that were compared."
        )
    if len(differing) > 1:
        largest = max(differing, key=lambda each: each.error)
        sentences.append(f"Of {len(differing)} places that differ, {_title(largest)} adds most.")
    return " ".join(sentences)


def _rows(search: LayerSearch) -> list[LayerRow]:
    """Open up the first place that differs, and fold the layers before it and after it."""
    rows = []
    folded: list[AddedError] = []
    differing = those_that_matter(search.layers)
    first = next(iter(differing), None)
    for each in search.layers:
        if each.layer is not None and each is not first:
            folded.append(each)
            continue
        if folded:
            rows.append(_folded_row(folded, differing))
            folded = []
        rows.append(_row(_title(each), each, differing))
        if each is first:
            modules = those_that_matter(search.modules)
            rows += [_row(_module_title(each, part), part, modules) for part in search.modules]
    return rows


def _title(added: AddedError) -> str:
    if added.layer is not None:
        return f"layer {added.layer}"
    return "the embedding" if added.module == "embedding" else "the output"


def _module_title(whole: AddedError, module: AddedError) -> str:
    kind = f" ({module.module})" if module.module not in (None, module.name, "residual") else ""
    return f"{_title(whole)}: {module.name}{kind}"


def _row(place: str, added: AddedError, differing: Sequence[AddedError]) -> LayerRow:
    differs = "slightly" if added.differs else "no"
    if added in differing:
        differs = f"YES, from position {added.first_position or 0:,}"
    return LayerRow(place, _share(added.error), _share(added.rounding), differs)


def _folded_row(layers: Sequence[AddedError], differing: Sequence[AddedError]) -> LayerRow:
    worst = max(layers, key=lambda each: (each.differs, each.error))
    if len(layers) == 1:
        return _row(_title(worst), worst, differing)
    row = _row(f"layers {layers[0].layer} to {layers[-1].layer}, at most", worst, differing)
    count = sum(each in differing for each in layers)
    return row._replace(differs=f"YES, {count} of them") if count else row


def _share(value: float) -> str:
    return f"{value:.2g}"
