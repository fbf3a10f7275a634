"""The history of every format and of the scoring rule. Nothing that is released here may change.

A document is read by making, to its data, each change that came after its version. It keeps the
version that it was stored with, and is written and digested with those changes undone. So its
digest is the same in every release.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

SCORING_VERSION = 3
"""The rule that scores new runs. Each track keeps every version in its `scoring`.

Version 2 measures deferred prefill from the baseline's steps and not the runtime's own. It reports
that charge and the logit error, and a fault in fidelity alone no longer fails correctness. A run
that is too noisy says by how much and whose noise it was, and another's noise costs no attempt.

Version 3 puts `between_tokens_floor` on the reader's pace, and scores a hidden run from its totals.
"""
FIRST_WITH_TOTALS = 3


@dataclass(frozen=True)
class Added:
    """A new key, and the value that it has in older files. `*` in `key` is each item of a list."""

    key: str
    before: Any = None
    track: str | None = None
    """If set, only a table with this `track` has the key."""


@dataclass(frozen=True)
class NewDefault:
    """A default that changed, and the value that it keeps in older files that leave it out."""

    key: str
    before: Any


Version = tuple[Added | NewDefault, ...]
"""How a version differs from the one before. Allowing more values needs no change to old data."""

_SCORING_VERSION_3: Version = ()
_CARD = Added("machine.card_memory_gb")


def _pace_and_gap(*tables: str) -> Version:
    keys = ("reader_pace_seconds", "longest_gap_seconds")
    return tuple(Added(f"{table}.{key}") for table in tables for key in keys)


HISTORY: dict[str, list[Version]] = {
    # Version 2 of each format comes first. A format that is not listed is at version 1.
    "benchmark": [
        (
            Added("accuracy"),
            Added("sampling"),
            Added("public_gate.lengths_checked", 0),
            Added("public_gate.lengths_skipped", 0),
        ),
        (Added("missed_floors", ()), Added("noise_source")),
    ],
    "board-run": [(Added("about", ()), Added("conditions.rules"))],
    "challenge": [
        (
            Added("fidelity.rule", "tolerance"),
            Added("fidelity.budget", 1.05),
            Added("fidelity.floor", 0.001),
            Added("fidelity.allow", ()),
            Added("review.rules", ()),
            Added("scenario", ()),
            Added("worker.cores", 0),
            Added("workload.gpu_repeats", 1),
            NewDefault("workload.stint_seconds", 0.15),
            Added("workload.settle_seconds", 60.0),
            Added("chat", {"template_options": None, "assistant_prefix": ""}),
        )
    ],
    "compare": [
        _pace_and_gap(
            "models.*.sessions.*.base.*",
            "models.*.sessions.*.head.*",
            "results.*.base",
            "results.*.head",
            "overall.*.base",
            "overall.*.head",
        )
    ],
    "golden": [(Added("sketch_seed"), Added("cases.*.steps.*.sketch", ()))],
    "merge": [(Added("shards.*.machine.card_memory_gb"),)],
    "review": [(Added("rules", ()), Added("rules_digest"))],
    "score": [
        (
            Added("noise"),
            Added("scoring_version", 1),
            _CARD,
            Added("estimates.waited_seconds", 0),
            Added("estimates.unsettled_sessions", 0),
            Added("metrics.fidelity", track="speed"),
            Added("metrics.deferred_prefill_seconds", track="speed"),
        ),
        (
            Added("estimates.decode.bootstrap.recomputed", True),
            Added("estimates.prefill.bootstrap.recomputed", True),
            *_pace_and_gap("metrics.scenarios.*.baseline", "metrics.scenarios.*.candidate"),
        ),
    ],
    "session": [
        (
            Added("baseline.scenarios", ()),
            Added("candidate.scenarios", ()),
            Added("settling"),
            _CARD,
        ),
        _pace_and_gap("baseline.scenarios.*", "candidate.scenarios.*"),
    ],
    "setup": [(Added("scoring_version", 1), Added("rounds", 1), _CARD), _SCORING_VERSION_3],
}

_EMBEDDED = {
    "board-run": {"score": "score"},
    "bundle": {"golden": "golden", "questions": "questions"},
    "corpus-bundle": {"corpus": "corpus", "questions": "questions"},
    "draft-bundle": {"golden": "draft-golden"},
    "setup": {"challenge": "challenge"},
}
"""The keys that hold another whole document, which has a version of its own."""


class VersionError(ValueError):
    """The data does not belong to the version that it names."""


def latest(name: str) -> int:
    return 1 + len(HISTORY.get(name, ()))


def changes_after(name: str, version: int) -> list[Added | NewDefault]:
    return [change for step in HISTORY.get(name, [])[version - 1 :] for change in step]


def is_newer(name: str, data: Any) -> bool:
    """Say whether unchecked data, or a document in it, is from a later release."""
    version = data.get("schema_version") if isinstance(data, dict) else None
    return type(version) is int and (
        version > latest(name)
        or any(is_newer(inner, data.get(key)) for key, inner in _EMBEDDED.get(name, {}).items())
    )


def migrate(name: str, data: dict[str, Any], typed: bool) -> None:
    """Bring data that fits its schema up to date, in place. A `typed` file may omit defaults."""
    version = data["schema_version"] = int(data["schema_version"])
    for number, step in enumerate(HISTORY.get(name, ()), start=2):
        for change in step:
            for table, key in _places(data, change, create=typed):
                if number <= version:
                    if key not in table and not typed:
                        raise VersionError(f"{change.key}: is missing. Add it.")
                elif key in table and isinstance(change, Added):
                    raise VersionError(f"{change.key}: needs schema_version = {number}.")
                else:
                    table.setdefault(key, change.before)
    for key, inner in _EMBEDDED.get(name, {}).items():
        if data[key] is not None:
            migrate(inner, data[key], typed)


def restore(name: str, data: dict[str, Any]) -> None:
    """Undo `migrate`, in place. Raises VersionError if that would lose a value."""
    for change in reversed(changes_after(name, data["schema_version"])):
        for table, key in _places(data, change) if isinstance(change, Added) else ():
            if table.pop(key) != change.before:
                raise VersionError(f"{change.key}: does not fit this version of {name}.")
    for key, inner in _EMBEDDED.get(name, {}).items():
        if data[key] is not None:
            restore(inner, data[key])


def _places(data: Any, change: Added | NewDefault, create: bool = False) -> list[tuple[Any, str]]:
    track = getattr(change, "track", None)
    found = _tables(data, change.key, create)
    return [(table, key) for table, key in found if track in (None, table.get("track"))]


def _tables(data: Any, key: str, create: bool) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each table that a dotted key leads to, with the key's last part."""
    head, _, rest = key.partition(".")
    if data is None:
        return
    if not rest:
        yield data, head
    elif head == "*":
        for item in data:
            yield from _tables(item, rest, create)
    else:
        yield from _tables(data.setdefault(head, {}) if create else data.get(head), rest, create)
