"""The flags that `referee compare` and `referee compare-workflows` share."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from mlx_referee.flags import flag, one_of, percent_from_zero

DEFAULT_ENGINE = "mlx-lm"
DEFAULT_MAX_SLOWDOWN = 0.01
DEFAULT_PRECISION = 0.01
DEFAULT_MINUTES = 5
_MOST_MINUTES = 1440
_MOST_NATS = 1_000_000

_ScenarioName = Literal["chat", "edit", "long", "batch", "turns", "deep"]


def _scenario_name(text: str) -> str:
    return one_of(get_args(_ScenarioName), text.lower())


def _minutes(text: str) -> float:
    is_a_number = re.fullmatch(r"\d*[.,]?\d+", text.strip(), re.ASCII)
    minutes = float(text.replace(",", ".")) if is_a_number else 0
    if not 0 < minutes <= _MOST_MINUTES:
        raise ValueError(f"must be minutes, such as 5 or 0.5, and at most {_MOST_MINUTES:,}")
    return minutes


def _nats(text: str) -> float:
    is_a_number = re.fullmatch(r"\d*[.,]?\d+(e-?\d{1,2})?", text.strip(), re.ASCII | re.IGNORECASE)
    nats = float(text.replace(",", ".")) if is_a_number else 0
    if not 0 < nats <= _MOST_NATS:
        raise ValueError(f"must be nats, such as 0.05, above 0 and at most {_MOST_NATS:,}")
    return nats


def _model_name(text: str) -> str:
    """Take `changed` and `mini:` in any letter case."""
    return re.sub(r"(?i)^(changed$|mini:)", lambda word: word[0].lower(), text)


ModelsFlag = Annotated[
    list[str],
    flag(
        "ID_OR_FOLDER",
        "owner/name[@revision] on Hugging Face, a folder, mini:TYPE_OR_MODEL, or changed",
        name="--model",
        parse=_model_name,
    ),
]
EngineFlag = Annotated[
    str, flag("NAME_OR_FOLDER", "mlx-lm, transformers, or a folder with a runtime.py")
]
ScenariosFlag = Annotated[
    Sequence[_ScenarioName],
    flag("NAME", "what to time, if not all but edit", name="--scenario", parse=_scenario_name),
]
PrecisionFlag = Annotated[
    float | None,
    flag(
        "PERCENT",
        f"stop once the overall speedup is known this well (default: {100 * DEFAULT_PRECISION:g})",
        parse=percent_from_zero,
    ),
]
TimeFlag = Annotated[
    float | None,
    flag(
        "MINUTES",
        f"or after this long for each model, checks included (default: {DEFAULT_MINUTES})",
        name="--time",
        parse=_minutes,
    ),
]
MaxSlowdownFlag = Annotated[
    float,
    flag(
        "PERCENT",
        "fail if HEAD is proven to take longer by more than this",
        parse=percent_from_zero,
    ),
]
MaxKlFlag = Annotated[
    float | None,
    flag("NATS", "pass a graded difference whose KL divergence is under this", parse=_nats),
]
