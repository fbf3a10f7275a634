"""What a chart can show. Each series holds data, and turns it into marks on a pair of axes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from mlx_referee.publish.charts.axes import Axis

_BAR_WIDTH = 0.7
_LABEL_CHARACTERS = 16
_LABEL_HEIGHT_PERCENT = 10
_NUMBER_WIDTH_PERCENT = 10


class Point(NamedTuple):
    x: float
    y: float
    text: str = ""
    """The tooltip of a dot or a bar, or the words of a label."""
    link: str = ""
    """Where a dot leads."""


class Extent(NamedTuple):
    """From one y to another, at one x."""

    x: float
    low: float
    high: float


class Position(NamedTuple):
    """In percent of the plot, from its left and from its top, so that a chart fits any width."""

    left: float
    top: float


class Mark(NamedTuple):
    """One SVG element. A `rect` has its top left corner, and then its bottom right one."""

    element: Literal["circle", "polyline", "rect", "text"]
    positions: Sequence[Position]
    text: str = ""
    link: str = ""


@dataclass(frozen=True)
class Axes:
    x: Axis
    y: Axis

    def position(self, x: float, y: float) -> Position:
        return Position(left=self.x.percent(x), top=round(100 - self.y.percent(y), 2))


@dataclass(frozen=True)
class Series(ABC):
    css_class: ClassVar[str]

    name: str = field(default="", kw_only=True)
    """Its entry in the legend. A series with no name has none."""
    muted: bool = field(default=False, kw_only=True)
    """Whether it is what others are compared with. That is grey, and hollow or dashed."""

    @abstractmethod
    def y_values(self) -> list[float]: ...

    @abstractmethod
    def marks(self, axes: Axes) -> Iterator[Mark]: ...


def y_values(all_series: Iterable[Series]) -> list[float]:
    """List what a y axis has to span, to show these series whole."""
    return [value for series in all_series for value in series.y_values()]


@dataclass(frozen=True)
class _PointSeries(Series):
    points: Sequence[Point]

    def y_values(self) -> list[float]:
        return [point.y for point in self.points]


@dataclass(frozen=True)
class _ExtentSeries(Series):
    extents: Sequence[Extent]

    def y_values(self) -> list[float]:
        return [end for extent in self.extents for end in (extent.low, extent.high)]


class Dots(_PointSeries):
    css_class = "dots"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        for point in self.points:
            yield Mark("circle", [axes.position(point.x, point.y)], point.text, point.link)


class Line(_PointSeries):
    css_class = "line"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        yield Mark("polyline", [axes.position(point.x, point.y) for point in self.points])


class StepLine(_PointSeries):
    """Each point's y holds until the next point, and the last one's to the end of the axis."""

    css_class = "line"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        positions = []
        for point, end in zip(self.points, _step_ends(self.points, axes), strict=True):
            positions.append(axes.position(point.x, point.y))
            positions.append(axes.position(end, point.y))
        yield Mark("polyline", positions)


@dataclass(frozen=True)
class Level(Series):
    """A horizontal line across the whole chart."""

    css_class = "line"

    y: float

    def y_values(self) -> list[float]:
        return [self.y]

    def marks(self, axes: Axes) -> Iterator[Mark]:
        return StepLine([Point(axes.x.low, self.y)]).marks(axes)


class Bars(_PointSeries):
    """Bars that rise from zero, for an x axis that counts and a y axis that starts at zero."""

    css_class = "bars"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        for point in self.points:
            top_left = axes.position(point.x - _BAR_WIDTH / 2, point.y)
            bottom_right = axes.position(point.x + _BAR_WIDTH / 2, 0)
            yield Mark("rect", [top_left, bottom_right], point.text)


class Labels(_PointSeries):
    """Each point's text, just above it. One that would overlap an earlier one is left out."""

    css_class = "labels"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        taken: list[Position] = []
        for point in self.points:
            position = axes.position(point.x, point.y)
            if any(self._overlap(position, other) for other in taken):
                continue
            taken.append(position)
            yield Mark("text", [position], _shortened(point.text))

    def _overlap(self, one: Position, other: Position) -> bool:
        return abs(one.top - other.top) < _LABEL_HEIGHT_PERCENT


class StepNumbers(Labels):
    """Numbers above and to the left of a rising line's corners, where no width puts the line."""

    css_class = "labels numbers"

    def _overlap(self, one: Position, other: Position) -> bool:
        return super()._overlap(one, other) and abs(one.left - other.left) < _NUMBER_WIDTH_PERCENT


class Intervals(_ExtentSeries):
    """A vertical line over each extent."""

    css_class = "intervals"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        for extent in self.extents:
            ends = [axes.position(extent.x, extent.low), axes.position(extent.x, extent.high)]
            yield Mark("polyline", ends)


class Band(_ExtentSeries):
    """Each extent is shaded until the next one, and the last to the end of the axis."""

    css_class = "band"

    def marks(self, axes: Axes) -> Iterator[Mark]:
        for extent, end in zip(self.extents, _step_ends(self.extents, axes), strict=True):
            top_left = axes.position(extent.x, extent.high)
            bottom_right = axes.position(end, extent.low)
            yield Mark("rect", [top_left, bottom_right])


def _step_ends(steps: Sequence[Point | Extent], axes: Axes) -> list[float]:
    return [*(step.x for step in steps[1:]), axes.x.high]


def _shortened(label: str) -> str:
    if len(label) <= _LABEL_CHARACTERS:
        return label
    return f"{label[: _LABEL_CHARACTERS - 1]}…"
