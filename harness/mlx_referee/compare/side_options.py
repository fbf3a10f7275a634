"""Reads --option, --base-option and --head-option, and knows what each option may change. Pure."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import msgspec

from mlx_referee.completions import ADAPTER, DRAFT_MODEL
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import MAX_TEXT
from mlx_referee.formats.grades import MAX_OPTIONS

OptionValues = Mapping[str, Any]

_MOST_TOKENS = 1 << 24
_LATEST_ONSET = 8192
_USUAL_KV_START = 5000
"""Unless it is told otherwise, mlx-lm quantises a cache from this token on."""
_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_ALIASES = {"adapter": ADAPTER, "assistant_model": DRAFT_MODEL}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_ONSETS = ("max_kv_size", "quantized_kv_start")


@dataclass(frozen=True, kw_only=True)
class KnownOption:
    is_exact: bool = True
    """Whether the engine promises the same logits with it."""
    counts: Sequence[int] = ()
    """The whole numbers that it may be, if it is one."""


def _count(least: int, most: int = _MOST_TOKENS, *, is_exact: bool = True) -> KnownOption:
    return KnownOption(is_exact=is_exact, counts=range(least, most + 1))


_OF_BOTH = {DRAFT_MODEL: KnownOption(), ADAPTER: KnownOption(is_exact=False)}
KNOWN_OPTIONS = {
    "mlx-lm": {
        **_OF_BOTH,
        "num_draft_tokens": _count(1, 256),
        "prefill_step_size": _count(1),
        "kv_bits": KnownOption(is_exact=False, counts=(2, 3, 4, 5, 6, 8)),
        "kv_group_size": KnownOption(is_exact=False, counts=(32, 64, 128)),
        "quantized_kv_start": _count(0, is_exact=False),
        "max_kv_size": _count(5, is_exact=False),  # it keeps the first four tokens
    },
    "transformers": {
        **_OF_BOTH,
        "num_assistant_tokens": _count(1, 256),
        "num_assistant_tokens_schedule": KnownOption(),
        "assistant_confidence_threshold": KnownOption(),
        "prompt_lookup_num_tokens": _count(1, 256),
        "max_matching_ngram_size": _count(1, 256),
        "prefill_chunk_size": _count(1),
        "use_cache": KnownOption(),
        "cache_implementation": KnownOption(),
        "cache_config": KnownOption(is_exact=False),
        "attn_implementation": KnownOption(),
        "experts_implementation": KnownOption(),
    },
}
_ANY_ENGINE = KNOWN_OPTIONS["mlx-lm"] | KNOWN_OPTIONS["transformers"]


def read_options(shared: Sequence[str], own: Sequence[str], own_flag: str) -> dict[str, Any]:
    """Return one side's options. Its own overrule the shared ones, and `none` takes one away."""
    values = dict(_read(word, "--option") for word in shared)
    values |= dict(_read(word, own_flag) for word in own)
    if len(values) > MAX_OPTIONS:
        raise UsageError(f"{own_flag}: a side takes at most {MAX_OPTIONS} options. Give fewer.")
    return {name: value for name, value in values.items() if value is not None}


def _read(word: str, flag: str) -> tuple[str, Any]:
    if len(word) > MAX_TEXT:
        raise UsageError(f"{flag}: an option may have {MAX_TEXT} characters. Shorten it.")
    given_name, _, text = (part.strip() for part in word.partition("="))
    name = given_name.lstrip("-").lower().replace("-", "_")
    if not (text and _NAME.fullmatch(name)):
        raise UsageError(
            f"{flag} {word!r}: write NAME=VALUE with no spaces around the =, such as kv_bits=8."
            " BASE and HEAD go before it."
        )
    name = _ALIASES.get(name, name)
    value = _value(text)
    if name in _OF_BOTH and value is not None:  # a folder's name may look like a number
        value = text
    counts = _ANY_ENGINE.get(name, KnownOption()).counts
    if counts and value is not None and (type(value) is not int or value not in counts):
        raise UsageError(f"{flag} {word!r}: {name} must be {_described(counts)}.")
    return name, value


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return msgspec.json.decode(text)
    except (msgspec.MsgspecError, UnicodeError):
        return text.encode(errors="replace").decode()


def _described(counts: Sequence[int]) -> str:
    if isinstance(counts, range):
        return f"a whole number from {counts[0]} to {counts[-1]}, in plain digits"
    return f"one of {', '.join(map(str, counts))}"


def as_words(options: OptionValues) -> list[str]:
    """Write options as they could be typed."""
    return [
        f"{name}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in options.items()
    ]


def refuse_unknown(options: OptionValues, offered: Collection[str], whose: str) -> None:
    """`whose` names the side and its engine."""
    for name in options:
        if name not in offered:
            guess = "".join(
                f" Did you mean {each}?" for each in get_close_matches(name, offered, 1)
            )
            raise UsageError(
                f"{whose} has no option {name}.{guess} It has {', '.join(sorted(offered))}."
            )


def lossy_options(options: OptionValues) -> dict[str, Any]:
    """Keep those that may change the logits. One that we do not know is among them."""
    return {name: value for name, value in options.items() if _is_lossy(name, value)}


def exact_options(options: OptionValues) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not _is_lossy(name, value)}


def _is_lossy(name: str, value: Any) -> bool:
    if name == "cache_implementation":
        return "quant" in str(value)
    return name not in _ANY_ENGINE or not _ANY_ENGINE[name].is_exact


def lossy_onset(options: OptionValues) -> int:
    """Return the position from which a cache forgets or rounds, if a grade can reach it."""
    if "kv_bits" in options:
        options = {"quantized_kv_start": _USUAL_KV_START, **options}
    onsets = [int(options[name]) for name in _ONSETS if name in options]
    return max((onset for onset in onsets if onset <= _LATEST_ONSET), default=0)


def telling_length(options: OptionValues) -> int:
    """Return the length that a prompt must be over, for all of these options to come into play."""
    steps = [options.get(name, 0) for name in ("prefill_step_size", "prefill_chunk_size")]
    return max(lossy_onset(options), *(min(step, _LATEST_ONSET) for step in steps))
