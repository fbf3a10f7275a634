"""The part of compare.json that says at which layer, and in which module, two sides part."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.types import Amount, Count, Label, Part

MAX_LAYERS = 256
MAX_MODULES = 64
MAX_TENSORS = 8

ModuleKind = Literal["embedding", "norm", "attention", "mixer", "mlp", "router", "residual", "head"]
"""A `mixer` is a recurrence or a convolution. `residual` is a layer's code between its modules."""


class Divergence(Part, frozen=True, kw_only=True):
    """A place in a model.

    `layer` counts from 0, and is null for the embedding, the last norm and the head. `module` is
    null if the sides' modules could not be matched.
    """

    layer: Count | None
    module: ModuleKind | None


class AddedError(Part, frozen=True, kw_only=True):
    """How far HEAD is off after one layer or module, given the same input as the other side.

    The figures are shares of the output's size. `error` is that of the worst position, and
    `rounding` is the median of what the other side's own rounding does.
    """

    layer: Count | None
    module: ModuleKind | None
    name: Label = ""
    """The module's name in the code."""
    error: Amount
    rounding: Amount
    limit: Amount
    differs: bool
    """Whether more positions are over the limit than ties between experts would explain."""
    positions: Count
    """How many were compared."""
    positions_over: Count
    first_position: Count | None
    """The first that is over the limit, from 0."""


class TensorDifference(Part, frozen=True, kw_only=True):
    """A weight that the sides hold differently once they have loaded the model."""

    name: Label
    how: Literal["values", "order", "shape", "missing", "extra"]
    """It is `missing` from HEAD, or `extra` in it."""


class LayerSearch(Part, frozen=True, kw_only=True):
    """The search for the place where HEAD's plain pass goes another way. It decides nothing."""

    ran_on: Label
    against: Literal["BASE", "the reference"]
    tokens: Count
    divergence: Divergence | None = None
    layers: Annotated[tuple[AddedError, ...], Meta(max_length=MAX_LAYERS + 2)] = ()
    """The embedding, each layer, and the head with the last norm."""
    modules: Annotated[tuple[AddedError, ...], Meta(max_length=MAX_MODULES)] = ()
    """The parts of the first of `layers` that differs."""
    tensors: Annotated[tuple[TensorDifference, ...], Meta(max_length=MAX_TENSORS)] = ()
    """Those of the module that was found, or else of its layer."""
    note: Label = ""
    """What kept the search from saying more."""
