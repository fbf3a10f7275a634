"""Writes schemas/ from the formats' types: `make schemas`.

The referee checks every file against those schemas, and a test fails when they fall behind.
"""

import json
import re
from typing import Any

import msgspec

from mlx_referee.formats import (
    board,
    challenge,
    comparison,
    conversations,
    corpus,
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
from mlx_referee.formats.versions import Added, changes_after, latest
from mlx_referee.storage.bundled import SCHEMAS
from mlx_referee.storage.files import write_atomically

FOREIGN = (golden.MlxfastGolden,)
DOCUMENTS: tuple[type[Document], ...] = (
    challenge.Challenge,
    submission.Submission,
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
    for inner in (document for document in DOCUMENTS if document.__name__ in definitions):
        _admit_older_versions(inner, definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop(kind.__name__),
        "$defs": definitions,
    }


def _admit_older_versions(kind: type[Document], definitions: dict[str, Any]) -> None:
    own = definitions[kind.__name__]
    own["properties"]["schema_version"] = {"enum": list(range(1, latest(kind.SCHEMA) + 1))}
    for change in changes_after(kind.SCHEMA, 1):
        *tables, key = change.key.split(".")
        rules = [own]
        for table in (table for table in tables if table != "*"):
            held = json.dumps([rule["properties"].get(table) for rule in rules])
            rules = [definitions[name] for name in re.findall(r"#/\$defs/(\w+)", held)]
        for rule in rules if isinstance(change, Added) else ():
            rule["required"] = [name for name in rule["required"] if name != key]


def _close(definition: dict[str, Any], every_key: bool) -> None:
    """Close a definition.

    No unknown keys. People may leave out defaults; what the referee writes has every key.
    """
    definition["additionalProperties"] = False
    if every_key:
        definition["required"] = list(definition["properties"])
        for rule in definition["properties"].values():
            rule.pop("default", None)
    elif "schema_version" in definition["properties"]:
        definition["required"] = ["schema_version", *definition["required"]]


if __name__ == "__main__":
    for document in DOCUMENTS:
        text = json.dumps(schema_of(document), indent=1) + "\n"
        write_atomically(SCHEMAS / f"{document.SCHEMA}.schema.json", text.encode())
