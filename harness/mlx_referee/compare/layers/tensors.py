"""Names the weights that two sides hold differently. Pure."""

import math
from collections.abc import Iterator, Sequence

from mlx_referee.formats.divergence import TensorDifference
from mlx_referee.formats.types import as_label
from mlx_referee.layer_taps import TensorPrint

_SAME = 1e-6
_SAME_BUT_FOR_ROUNDING = 1e-2


def tensor_differences(
    of_yardstick: Sequence[TensorPrint], of_head: Sequence[TensorPrint], prefix: str
) -> Iterator[TensorDifference]:
    """Libraries fuse, split and rename weights. So of those that a side lacks, only a bias counts.

    `prefix` goes before each name.
    """
    theirs = {each.name: each for each in of_yardstick}
    heads = {each.name: each for each in of_head}
    for name in theirs | heads:
        shown = as_label(f"{prefix}{name}")
        sibling = f"{name.removesuffix('bias')}weight"
        if name in theirs and name in heads:
            yield from _difference(shown, theirs[name], heads[name])
        elif name.endswith("bias") and sibling in theirs and sibling in heads:
            yield TensorDifference(name=shown, how="missing" if name in theirs else "extra")


def _difference(name: str, theirs: TensorPrint, head: TensorPrint) -> Iterator[TensorDifference]:
    if theirs.checksum == head.checksum or _is_a_norm_with_one_added(theirs, head):
        return
    has_same_values = math.isclose(theirs.spread, head.spread, rel_tol=_SAME) and math.isclose(
        theirs.mean, head.mean, rel_tol=_SAME, abs_tol=_SAME * abs(theirs.spread)
    )
    if math.prod(theirs.shape) != math.prod(head.shape):
        yield TensorDifference(name=name, how="shape")
    elif not has_same_values:
        yield TensorDifference(name=name, how="values")
    elif theirs.shape == head.shape:  # in another shape, it is a library's own layout
        yield TensorDifference(name=name, how="order")


def _is_a_norm_with_one_added(theirs: TensorPrint, head: TensorPrint) -> bool:
    """One library adds it when it loads, and the other in each pass.

    A norm that is itself to blame has the bare name `weight`, and is not excused.
    """
    return (
        "norm" in theirs.name
        and math.isclose(abs(theirs.mean - head.mean), 1, rel_tol=_SAME_BUT_FOR_ROUNDING)
        and math.isclose(theirs.spread, head.spread, rel_tol=_SAME_BUT_FOR_ROUNDING)
    )
