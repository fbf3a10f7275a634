"""Writes schemas/ from the formats' types: `make schemas`.

The referee checks every file against those schemas, and a test fails when they fall behind.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from mlx_referee.formats import (
    board,
    challenge,
    comparison,
    conversations,
    corpus,
    engine_file,
    golden,
    private,
    public,
    questions,
    records,
    review,
    score,
    submission,
    totals,
)
from mlx_referee.formats.types import Document
from mlx_referee.formats.versions import Added, KeyTable, Removed, Renamed, changes_after, latest
from mlx_referee.storage.bundled import SCHEMAS
from mlx_referee.storage.files import write_atomically

FOREIGN = (golden.MlxfastGolden,)
DOCUMENTS: tuple[type[Document], ...] = (
    challenge.Challenge,
    submission.Submission,
    engine_file.EngineFile,
    *FOREIGN,
    golden.Golden,
    questions.QuestionList,
    questions.QuestionSet,
    private.Sources,
    private.Bundle,
    private.Answers,
    public.Manifest,
    *records.JOB_RECORDS.values(),
    records.SessionRecord,
    totals.Totals,
    records.MergeRecord,
    score.Score,
    conversations.DraftGolden,
    private.DraftBundle,
    corpus.Corpus,
    private.CorpusBundle,
    *review.DOCUMENTS,
    *board.DOCUMENTS,
    comparison.Comparison,
)


def schema_of(kind: type[Document]) -> dict[str, Any]:
    """Return a closed schema that every version of the format fits."""
    definitions = msgspec.json.schema(kind)["$defs"]
    for definition in definitions.values():
        if definition.get("type") == "object" and kind not in FOREIGN:
            _close(definition, every_key=not kind.TYPED)
    for document in DOCUMENTS:
        if document.__name__ in definitions:
            _admit_older_versions(document, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop(kind.__name__),
        "$defs": definitions,
    }


def _admit_older_versions(kind: type[Document], definitions: KeyTable) -> None:
    """Allow the keys of every version. `migrate` then holds a file to those of its own."""
    own = definitions[kind.__name__]
    own["properties"]["schema_version"] = {"enum": list(range(1, latest(kind.SCHEMA) + 1))}
    # Latest first, so that an old name is back in the schema before an earlier change uses it.
    for change in reversed(changes_after(kind.SCHEMA, 1)):
        if isinstance(change, Added | Removed):
            for table in _tables_at(own, change.key.split(".")[:-1], definitions):
                _make_optional(table, change.name)
        elif isinstance(change, Renamed):
            for table in _tables_at(own, change.route.shared, definitions):
                _admit_old_name(table, change, definitions)


def _admit_old_name(shared_table: KeyTable, change: Renamed, definitions: KeyTable) -> None:
    route = change.route
    [old_table] = _tables_at(shared_table, route.old[:-1], definitions)
    [new_table] = _tables_at(shared_table, route.new[:-1], definitions)
    rule = new_table["properties"][route.new[-1]]
    if old_table["properties"].setdefault(change.name, rule) != rule:
        raise ValueError(f"{change.key} was renamed, so no other key may have that name.")
    # An older file lacks the new key, and each table that is there only for keys that are new.
    for depth in reversed(range(len(route.new))):
        [table] = _tables_at(shared_table, route.new[:depth], definitions)
        _make_optional(table, route.new[depth])
        if table["required"]:
            break


def _tables_at(start: KeyTable, path: Sequence[str], definitions: KeyTable) -> list[KeyTable]:
    """Return the definition of each table that a path may lead to."""
    tables = [start]
    for name in path:
        if name != "*":
            rules = json.dumps([table["properties"].get(name) for table in tables])
            tables = [definitions[found] for found in re.findall(r"#/\$defs/(\w+)", rules)]
    return tables


def _make_optional(table: KeyTable, key: str) -> None:
    table["required"] = [name for name in table["required"] if name != key]


def _close(definition: dict[str, Any], *, every_key: bool) -> None:
    """Forbid unknown keys. People may leave out defaults; what the referee writes has every key."""
    definition["additionalProperties"] = False
    if every_key:
        definition["required"] = list(definition["properties"])
        for rule in definition["properties"].values():
            rule.pop("default", None)
    elif "schema_version" in definition["properties"]:
        definition["required"] = ["schema_version", *definition["required"]]


def write_schemas() -> None:
    for document in DOCUMENTS:
        text = json.dumps(schema_of(document), indent=1) + "\n"
        write_atomically(SCHEMAS / f"{document.SCHEMA}.schema.json", text.encode())


if __name__ == "__main__":
    write_schemas()
