"""The runtime. To enter, subclass `Stock` here and override what you can do faster."""

from pathlib import Path

from stock import Stock, load_weights

from mlx_referee import Context


def load(weights: Path, context: Context) -> Stock:
    return Stock(load_weights(weights, context), context)
