"""What the referee and a worker say to each other, in the search for a layer that differs.

A tap is a point in a plain pass, such as a layer's input or a module's output. One side records
what passes each. In a replay, a side measures its own values against those, and then goes on with
the recorded ones. So a tap's error is only what was added since the taps before it.

Boundary 0 is the first layer's input. With N layers, boundary N is the last one's output, and
N + 1 is the logits. A stage is what lies before the boundary of its number.
"""

from msgspec import Struct

RECORDING = "taps"
"""The folder in a worker's scratch that holds what it has just recorded."""


def boundary_tap(boundary: int) -> str:
    return f"boundary-{boundary}"


def input_tap(slot: int) -> str:
    return f"input-{slot}"


def output_tap(slot: int) -> str:
    return f"output-{slot}"


class TappedPass(Struct, frozen=True, kw_only=True):
    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    """Those at which the logits and the experts are compared, since they are too large to keep."""
    first: int = 0
    last: int | None = None
    """The boundaries between which it is tapped."""
    slots: dict[str, int] = {}
    """Modules of the last stage to tap, each with a number that both sides share."""


class LayerCountRequest(Struct, frozen=True, tag=True):
    """The answer is the number of layers, or 0 if none can be found."""


class OutlineRequest(Struct, frozen=True, tag=True):
    """The answer has a `CalledModule` for each call that the last stage makes."""

    tapped: TappedPass


class RecordRequest(Struct, frozen=True, tag=True):
    """The answer is the last boundary that was recorded. It stops once it has `most_bytes`."""

    tapped: TappedPass
    most_bytes: int


class ReplayRequest(Struct, frozen=True, tag=True):
    """The answer has a `TapReading` for each tap that both sides have, in their order."""

    tapped: TappedPass
    recording: str
    limits: dict[str, float] = {}
    nudge: float = 0.0
    """Each value that is fed is changed by up to this share, so that all is rounded anew."""


class WeightsRequest(Struct, frozen=True, tag=True):
    """The answer has a `TensorPrint` for each weight of a stage, or of one module in it."""

    stage: int
    module: str = ""


LayerRequest = LayerCountRequest | OutlineRequest | RecordRequest | ReplayRequest | WeightsRequest


class CalledModule(Struct, frozen=True):
    name: str
    """Its path from its layer. A second call has "#2" at its end."""
    class_name: str
    has_weights: bool


class TapReading(Struct, frozen=True, kw_only=True, array_like=True):
    """A position's error is its distance from the recording, as a share of the recording's size."""

    tap: str
    worst: float
    median: float
    positions: int
    positions_over: int
    first_over: int | None
    is_rerouted: bool = False
    """Whether most of those over the limit have other experts, or the same in other shares."""


class TensorPrint(Struct, frozen=True, kw_only=True, array_like=True):
    name: str
    shape: tuple[int, ...]
    checksum: int
    mean: float
    spread: float
