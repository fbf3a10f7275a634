"""The flags that `referee compare` and `referee compare-workflows` share."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from mlx_referee.errors import UsageError
from mlx_referee.flags import flag, one_of, percent_from_zero

DEFAULT_ENGINE = "mlx-lm"
DEFAULT_MAX_SLOWDOWN = 0.01
DEFAULT_PRECISION = 0.01
DEFAULT_MINUTES = 5
_MOST_MINUTES = 1440
_MOST_NATS = 1_000_000
_LEAST_RATE = 0.05
_MOST_RATE = 1000
_LEAST_MILLISECONDS = 0.001
_MOST_MILLISECONDS = 3_600_000

_ScenarioName = Literal["chat", "edit", "long", "batch", "turns", "deep", "load"]


def _scenario_name(text: str) -> str:
    return one_of(get_args(_ScenarioName), text.lower())


def _decimal(text: str) -> float:
    """Return 0 for what is no plain number."""
    is_a_number = re.fullmatch(r"\d*[.,]?\d+", text.strip(), re.ASCII)
    return float(text.replace(",", ".")) if is_a_number else 0


def _ungrouped_decimal(text: str) -> float:
    """Return 0 also for such as 2,000, which could be two or two thousand."""
    return 0 if re.fullmatch(r"[1-9]\d*,\d{3}", text.strip()) else _decimal(text)


def _rate(text: str) -> float:
    rate = _ungrouped_decimal(text)
    if not _LEAST_RATE <= rate <= _MOST_RATE:
        raise ValueError(f"must be requests a second, from {_LEAST_RATE} to {_MOST_RATE}")
    return float(f"{rate:g}")  # as its scenario's name has it


def _seconds_of_milliseconds(text: str) -> float:
    milliseconds = _ungrouped_decimal(text.strip().removesuffix("ms"))
    if not _LEAST_MILLISECONDS <= milliseconds <= _MOST_MILLISECONDS:
        raise ValueError(
            f"must be milliseconds, such as 2000, from {_LEAST_MILLISECONDS} to"
            f" {_MOST_MILLISECONDS}"
        )
    return milliseconds / 1000


def _minutes(text: str) -> float:
    minutes = _decimal(text)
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


def check_load_flags(
    scenarios: Sequence[str],
    rates: Sequence[float],
    first_token: float | None,
    between_tokens: float | None,
) -> None:
    from mlx_referee.formats.load import LOAD, MAX_RATES

    if LOAD not in scenarios and (rates or first_token or between_tokens):
        raise UsageError(
            "--rate, --max-first-token and --max-between-tokens are for a load. Add --scenario"
            " load."
        )
    if len(set(rates)) > MAX_RATES:
        raise UsageError(f"--rate takes up to {MAX_RATES} rates.")


ModelsFlag = Annotated[
    list[str],
    flag(
        "ID_OR_FOLDER",
        "owner/name[@revision] on Hugging Face, a folder, a GGUF, mini:TYPE_OR_MODEL, or changed",
        name="--model",
        parse=_model_name,
    ),
]
EngineFlag = Annotated[
    str,
    flag(
        "NAME_OR_FOLDER",
        "mlx-lm, transformers, llama-server, mlx-lm-server, ollama, openai, or your own",
    ),
]
ScenariosFlag = Annotated[
    Sequence[_ScenarioName],
    flag(
        "NAME",
        "what to time, if not all but edit and load",
        name="--scenario",
        parse=_scenario_name,
    ),
]
RatesFlag = Annotated[
    Sequence[float],
    flag(
        "PER_SECOND",
        "requests under load; several give a curve (default: half of what BASE sustains)",
        name="--rate",
        parse=_rate,
    ),
]
MaxFirstTokenFlag = Annotated[
    float | None, flag("MS", "a request's limit under load", parse=_seconds_of_milliseconds)
]
MaxBetweenTokensFlag = Annotated[
    float | None, flag("MS", "a request's limit under load", parse=_seconds_of_milliseconds)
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
