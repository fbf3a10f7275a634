"""Says where a row is, in words of the referee's own, since a headline is not quoted. Pure."""

import re

from mlx_referee.compare.workloads import DEEP
from mlx_referee.formats.comparison import OVERALL, Comparison, Result
from mlx_referee.formats.scenarios import KINDS

_OUR_SCENARIOS = re.compile("|".join([*KINDS, DEEP, "prompt-[0-9]{1,6}"]))


def row_place(row: Result, comparison: Comparison) -> str:
    """Return words such as "in batch", or "overall with model 2"."""
    if row.scenario == OVERALL:
        place = OVERALL
    elif _OUR_SCENARIOS.fullmatch(row.scenario):
        place = f"in {row.scenario}"
    else:
        place = "in a scenario"
    return place + with_model(row.model, comparison)


def with_model(model: str, comparison: Comparison) -> str:
    """One of several models is known by the number in its heading. A lone one needs no words."""
    return f" with {model_label(model, comparison).lower()}" if len(comparison.models) > 1 else ""


def model_label(model: str, comparison: Comparison) -> str:
    names = [record.model for record in comparison.models]
    return f"Model {names.index(model) + 1}" if len(names) > 1 else "Model"
