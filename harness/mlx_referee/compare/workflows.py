"""`referee compare-workflows`: the two workflows that compare each pull request."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import MAX_MODELS
from mlx_referee.isolation.git import Repository
from mlx_referee.publish import workflows
from mlx_referee.storage import bundled
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import render

_PLAIN = r"[\w./~][\w./@+ -]{0,299}"
"""GitHub would run a ${{ }} in a value, whatever its quotes."""


def write_workflows(
    folder: Path, models: Sequence[str], inputs: Mapping[str, str], runner: str, actions: str | None
) -> list[Path]:
    """Write them into the repository that holds `folder`. `inputs` go to the compare action."""
    if (repository := Repository.holding(folder)) is None:
        raise UsageError(f"{folder}: is not in a git repository. Name your engine's clone.")
    if len(models := list(dict.fromkeys(models))) > MAX_MODELS:
        raise UsageError(f"--model: one comparison takes at most {MAX_MODELS}.")
    inputs = {"repo": repository.prefix.rstrip("/"), **inputs}
    for value in (*models, *filter(None, inputs.values())):
        if not re.fullmatch(_PLAIN, value, re.ASCII) or (value in models and " " in value):
            raise UsageError(f"{value!a}: a workflow takes only letters, digits and . / @ + - _")
    source = actions or workflows.installed_from()
    values = {
        "models": [json.dumps(model) for model in models],
        "inputs": {key: json.dumps(value) for key, value in inputs.items() if value},
        "runner": workflows.runs_on(runner, "--runner"),
        "action": workflows.uses(source or f"./{workflows.COPY}").format,
    }
    files = {
        f".github/workflows/{name}.yml": render(f"compare/{name}.yml", {}, **values).encode()
        for name in ("compare", "compare-comment")
    }
    paths = [repository.root / name for name in files]
    for path in paths:
        if path.exists() and b"referee compare" not in path.read_bytes():
            raise UsageError(f"{path}: is another workflow of that name. Rename it first.")
    if source is None:
        files |= workflows.copy_of_the_referee(bundled.PROMPTS)
    for name, content in files.items():
        write_atomically(repository.root / name, content)
    return paths + ([] if source else [repository.root / workflows.COPY])
