"""The history of every format and of the scoring rule. Nothing that is released here may change.

A document is read by making, to its data, each change that came after its version. It keeps the
version that it was stored with, and is written and digested with those changes undone. So its
digest is the same in every release.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

SCORING_VERSION = 3
"""The rule that scores new runs. Each track keeps every version in its `scoring`.

Version 2 measures deferred prefill from the baseline's steps and not the runtime's own. It reports
that charge and the logit error, and a fault in fidelity alone no longer fails correctness. A run
that is too noisy says by how much and whose noise it was, and another's noise costs no attempt.

Version 3 puts `between_tokens_floor` on the reader's pace, and scores a hidden run from its totals.
"""
FIRST_WITH_TOTALS = 3

TOO_NEW = "schema_version: is newer than this referee. Upgrade it."

KeyTable = dict[str, Any]


class VersionError(ValueError):
    """The data does not belong to the version that it names."""


@dataclass(frozen=True)
class Migration:
    """One change to a format. `key` is dotted, and `*` in it is each item of a list.

    A file from before the change is read with `apply`, and written with `undo`. A file from after
    it is read with `admit`, and written with `omit`. `number` is the version that made the change,
    and a `typed` file may leave out its defaults.
    """

    key: str

    def apply(self, data: KeyTable, *, number: int, typed: bool) -> None:
        """Make the change to older data."""

    def undo(self, data: KeyTable) -> None:
        """Take back what `apply` did."""

    def admit(self, data: KeyTable, *, number: int, typed: bool) -> None:
        """Check data that should already have the change, and give it what its class needs."""

    def omit(self, data: KeyTable) -> None:
        """Take back what `admit` gave."""

    def following(self, renamed: "Renamed") -> Self:
        """Return this change in the names that hold after a later one."""
        return replace(self, key=renamed.follow(self.key))

    @property
    def name(self) -> str:
        """The key's name within its table."""
        return self.key.rpartition(".")[2]

    def tables(self, data: KeyTable, *, create: bool = False) -> list[KeyTable]:
        """Return each table that the key belongs in."""
        return list(_tables_at(data, self.key.split(".")[:-1], create=create))


@dataclass(frozen=True)
class Added(Migration):
    """A new key, and the value that it has in older files."""

    before: Any = None
    track: str | None = None
    """If set, only a table with this `track` has the key."""

    def apply(self, data: KeyTable, *, number: int, typed: bool) -> None:
        for table in self.tables(data, create=typed):
            if self.name in table:
                raise VersionError(f"{self.key}: needs schema_version = {number}.")
            table[self.name] = deepcopy(self.before)  # a later change may edit it

    def undo(self, data: KeyTable) -> None:
        _drop(self, data, expected=self.before)

    def admit(self, data: KeyTable, *, number: int, typed: bool) -> None:
        if not typed:
            _require(self, data)

    def tables(self, data: KeyTable, *, create: bool = False) -> list[KeyTable]:
        tables = super().tables(data, create=create)
        return [table for table in tables if self.track in (None, table.get("track"))]


@dataclass(frozen=True)
class NewDefault(Migration):
    """A default that changed, and the value that it keeps in older files that leave it out."""

    before: Any

    def apply(self, data: KeyTable, *, number: int, typed: bool) -> None:
        if typed:
            for table in self.tables(data, create=True):
                table.setdefault(self.name, deepcopy(self.before))


@dataclass(frozen=True)
class Removed(Migration):
    """A key that newer files may not have, and the value that it then takes.

    The field stays in its class, with `after` for its default, to hold what older files stored.
    """

    after: Any = None

    def apply(self, data: KeyTable, *, number: int, typed: bool) -> None:
        if not typed:
            _require(self, data)

    def admit(self, data: KeyTable, *, number: int, typed: bool) -> None:
        for table in self.tables(data, create=typed):
            if self.name in table:
                raise VersionError(
                    f"{self.key}: is gone from schema_version = {number} on. Remove it."
                )
            table[self.name] = deepcopy(self.after)

    def omit(self, data: KeyTable) -> None:
        _drop(self, data, expected=self.after)


@dataclass(frozen=True)
class Renamed(Migration):
    """A key that is now called `to`. Its old name is never used again.

    It may move to another table, but not into or out of a list or a table that can be null. The
    move makes a table that is new, so list it before the keys that are `Added` to that table.
    """

    to: str

    def apply(self, data: KeyTable, *, number: int, typed: bool) -> None:
        route = self.route
        for table in _tables_at(data, route.shared):
            if _holds(table, route.new):
                raise VersionError(f"{self.to}: needs schema_version = {number}.")
            if _holds(table, route.old):
                _move(table, source=route.old, target=route.new)
            elif not typed:
                raise VersionError(f"{self.key}: is missing. Add it.")

    def undo(self, data: KeyTable) -> None:
        route = self.route
        for table in _tables_at(data, route.shared):
            if _holds(table, route.new):
                _move(table, source=route.new, target=route.old)
                _drop_empty_tables(table, route.new[:-1])

    def admit(self, data: KeyTable, *, number: int, typed: bool) -> None:
        route = self.route
        for table in _tables_at(data, route.shared):
            if _holds(table, route.old):
                raise VersionError(
                    f"{self.key}: is {self.to} from schema_version = {number} on. Rename it."
                )
            if not typed and not _holds(table, route.new):
                raise VersionError(f"{self.to}: is missing. Add it.")

    def following(self, renamed: "Renamed") -> Self:
        return replace(self, key=renamed.follow(self.key), to=renamed.follow(self.to))

    def follow(self, key: str) -> str:
        """Return what a key is called afterwards. A key within the renamed one moves with it."""
        if key == self.key or key.startswith(f"{self.key}."):
            return self.to + key.removeprefix(self.key)
        return key

    @property
    def route(self) -> "Route":
        old = self.key.split(".")
        new = self.to.split(".")
        shared = []
        while len(old) > 1 and len(new) > 1 and old[0] == new[0]:
            shared.append(old.pop(0))
            new.pop(0)
        return Route(shared=shared, old=old, new=new)


@dataclass(frozen=True)
class Route:
    """The path to the innermost table that holds both names of a key, and from there to each."""

    shared: list[str]
    old: list[str]
    new: list[str]


Version = tuple[Migration, ...]
"""How a version differs from the one before. Allowing more values needs no change to old data."""

_SCORING_VERSION_3: Version = ()
_CARD = Added("machine.card_memory_gb")


def _pace_and_gap(*tables: str) -> Version:
    keys = ("reader_pace_seconds", "longest_gap_seconds")
    return tuple(Added(f"{table}.{key}") for table in tables for key in keys)


def _runs_become_a_worker_run(old: str, side: str) -> Version:
    """A comparison's session had only each side's scenarios. It is now the record of a contest."""
    session = "models.*.sessions.*"
    counters = ("bytes_read", "read_seconds", "cache_hits", "cache_misses", "cache_evictions")
    return (
        Renamed(f"{session}.{old}", f"{session}.{side}.scenarios"),
        Added(f"{session}.{side}.load_seconds"),
        Added(f"{session}.{side}.warm_up_seconds"),
        Added(f"{session}.{side}.peak_ram_gb", 0),
        Added(f"{session}.{side}.out_of_turn_seconds", 0),
        Added(f"{session}.{side}.disk_bytes_read"),
        Added(f"{session}.{side}.counters", {f"expert_{name}": None for name in counters}),
        Added(f"{session}.{side}.requests", ()),
    )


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
        ),
        (Added("worker.toolchains", ()),),
    ],
    "compare": [
        _pace_and_gap(
            "models.*.sessions.*.base.*",
            "models.*.sessions.*.head.*",
            "results.*.base",
            "results.*.head",
            "overall.*.base",
            "overall.*.head",
        ),
        (
            *_runs_become_a_worker_run("base", "baseline"),
            *_runs_become_a_worker_run("head", "candidate"),
            Added("models.*.sessions.*.settling"),
            Added("rule_version", 1),
            Added("command", ""),
            Added("accept_change", False),
            Added("self_check", False),
            Added("models.*.findings", ()),
            Added("models.*.timed", True),
            Added("models.*.scenarios.*.named", False),
            Added("models.*.scenarios.*.turns", ()),
            Added("models.*.sessions.*.first_requests"),
            Added("models.*.stopped_by"),
            Added("models.*.seconds"),
            Added("models.*.seconds_before_timing"),
            Added("costs", ()),
            Added("timed_seconds"),
            Added("precision"),
            Added("time_limit_seconds"),
            Added("seconds"),
            Added("interrupted", False),
            Added("quality", ()),
            Added("max_kl"),
            Added("limits_speed", True),
            Added("base.options", ()),
            Added("head.options", ()),
            Added("models.*.base_model"),
            Added("models.*.base_revision"),
            Added("models.*.graded", False),
            Added("models.*.grade"),
            Added("models.*.option_uses", ()),
            Added("models.*.drafts", ()),
            Added("divergence"),
            Added("models.*.layer_search"),
            Added("models.*.checked_by", "logits"),
            Added("loads", ()),
            Added("sustained", ()),
            Added("models.*.load"),
            Added("models.*.sessions.*.loads", ()),
        ),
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
            Added("toolchains", ()),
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
    "setup": [
        (Added("scoring_version", 1), Added("rounds", 1), _CARD),
        (*_SCORING_VERSION_3, Added("toolchains", ())),
    ],
}

_EMBEDDED = {
    "board-run": {"score": "score"},
    "bundle": {"golden": "golden", "questions": "questions"},
    "corpus-bundle": {"corpus": "corpus", "questions": "questions"},
    "draft-bundle": {"golden": "draft-golden"},
    "setup": {"challenge": "challenge"},
}
"""The keys that hold another whole document, which has a version of its own."""


def latest(name: str) -> int:
    return 1 + len(HISTORY.get(name, ()))


@dataclass(frozen=True)
class _Numbered:
    """A change, with the number of the version that made it."""

    number: int
    change: Migration


def _history(name: str) -> Iterator[_Numbered]:
    for number, changes in enumerate(HISTORY.get(name, ()), start=2):
        for change in changes:
            yield _Numbered(number, change)


def _history_after(name: str, version: int) -> list[_Numbered]:
    return [entry for entry in _history(name) if entry.number > version]


def _history_up_to(name: str, version: int) -> list[_Numbered]:
    """List the changes that a version already has, with their keys as that version names them."""
    entries: list[_Numbered] = []
    for entry in _history(name):
        if entry.number > version:
            break
        if isinstance(entry.change, Renamed):
            entries = [
                _Numbered(earlier.number, earlier.change.following(entry.change))
                for earlier in entries
            ]
        entries.append(entry)
    return entries


def changes_after(name: str, version: int) -> list[Migration]:
    return [entry.change for entry in _history_after(name, version)]


def defaults_in(name: str, version: int) -> dict[str, Any]:
    """Return, by today's dotted key, each default that the history gives to files of a version."""
    defaults: dict[str, Any] = {}
    for entry in _history(name):
        change = entry.change
        if isinstance(change, Renamed):
            defaults = {change.follow(key): value for key, value in defaults.items()}
        elif isinstance(change, Added | NewDefault) and entry.number > version:
            defaults.setdefault(change.key, change.before)
        elif isinstance(change, Removed) and entry.number <= version:
            defaults[change.key] = change.after
    return defaults


def is_newer(name: str, data: Any) -> bool:
    """Say whether unchecked data, or a document in it, is from a later release."""
    if not isinstance(data, dict) or type(data.get("schema_version")) is not int:
        return False
    if data["schema_version"] > latest(name):
        return True
    embedded = _EMBEDDED.get(name, {})
    return any(is_newer(inner, data.get(key)) for key, inner in embedded.items())


def migrate(name: str, data: KeyTable, *, typed: bool) -> None:
    """Bring data that fits its schema up to date, in place. A `typed` file may omit defaults."""
    version = int(data["schema_version"])
    data["schema_version"] = version
    # Latest first, so that a key that was added and then removed is not found to be missing.
    for entry in sorted(_history_up_to(name, version), key=lambda entry: -entry.number):
        entry.change.admit(data, number=entry.number, typed=typed)
    for entry in _history_after(name, version):
        entry.change.apply(data, number=entry.number, typed=typed)
    for key, inner in _EMBEDDED.get(name, {}).items():
        if data[key] is not None:
            migrate(inner, data[key], typed=typed)


def restore(name: str, version: int, data: KeyTable) -> None:
    """Undo `migrate`, in place. Raises VersionError if that would lose a value."""
    for key, inner in _EMBEDDED.get(name, {}).items():
        if data[key] is not None:
            restore(inner, data[key]["schema_version"], data[key])
    for entry in reversed(_history_after(name, version)):
        entry.change.undo(data)
    for entry in _history_up_to(name, version):
        entry.change.omit(data)


def restore_for_digest(name: str, version: int, data: KeyTable) -> None:
    """Undo `migrate` on a typed file, but keep each later key that is not at its old value.

    A season's rules are digested as version 1, whatever keys they set.
    """
    for change in reversed(changes_after(name, version)):
        if not isinstance(change, Added):
            change.undo(data)
            continue
        for table in change.tables(data):
            if table.get(change.name) == change.before:
                table.pop(change.name, None)
    for entry in _history_up_to(name, version):
        entry.change.omit(data)


def _tables_at(data: Any, path: Sequence[str], *, create: bool = False) -> Iterator[KeyTable]:
    """Yield each table that a path leads to. `create` makes missing tables, but never a list."""
    if data is None:
        return
    if not path:
        yield data
    elif path[0] == "*":
        for item in data:
            yield from _tables_at(item, path[1:], create=create)
    else:
        if create and "*" not in path:
            data.setdefault(path[0], {})
        yield from _tables_at(data.get(path[0]), path[1:], create=create)


def _require(change: Migration, data: KeyTable) -> None:
    if any(change.name not in table for table in change.tables(data)):
        raise VersionError(f"{change.key}: is missing. Add it.")


def _drop(change: Migration, data: KeyTable, *, expected: Any) -> None:
    for table in change.tables(data):
        if table.pop(change.name, expected) != expected:
            raise VersionError(f"{change.key}: does not fit this version of the format.")


def _holds(table: KeyTable, path: Sequence[str]) -> bool:
    return any(path[-1] in inner for inner in _tables_at(table, path[:-1]))


def _move(table: KeyTable, *, source: Sequence[str], target: Sequence[str]) -> None:
    [source_table] = _tables_at(table, source[:-1])
    [target_table] = _tables_at(table, target[:-1], create=True)
    target_table[target[-1]] = source_table.pop(source[-1])


def _drop_empty_tables(table: KeyTable, path: Sequence[str]) -> None:
    if path:
        _drop_empty_tables(table[path[0]], path[1:])
        if not table[path[0]]:
            del table[path[0]]
