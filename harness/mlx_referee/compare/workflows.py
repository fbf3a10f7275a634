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
    repository = Repository.holding(folder)
    if repository is None:
        raise UsageError(f"{folder}: is not in a git repository. Name your engine's clone.")
    distinct_models = list(dict.fromkeys(models))
    if len(distinct_models) > MAX_MODELS:
        raise UsageError(f"--model: one comparison takes at most {MAX_MODELS}.")
    all_inputs = {"repo": repository.prefix.rstrip("/"), **inputs}
    given_inputs = {key: value for key, value in all_inputs.items() if value}
    for model in distinct_models:
        _check_plain(model, may_have_spaces=False)  # the action splits its models at spaces
    for value in given_inputs.values():
        _check_plain(value, may_have_spaces=True)

    source = actions or workflows.installed_from()
    values = {
        "models": [json.dumps(model) for model in distinct_models],
        "inputs": {key: json.dumps(value) for key, value in given_inputs.items()},
        "runner": workflows.runs_on(runner, "--runner"),
        "action": workflows.uses(source or f"./{workflows.COPY}").format,
    }
    files = {}
    for name in ("compare.yml", "compare-comment.yml"):
        files[f".github/workflows/{name}"] = render(f"compare/{name}", {}, **values).encode()
    written = [repository.root / name for name in files]
    for path in written:
        if path.exists() and b"referee compare" not in path.read_bytes():
            raise UsageError(f"{path}: is another workflow of that name. Rename it first.")
    if source is None:
        files |= workflows.copy_of_the_referee(bundled.PROMPTS)
        written.append(repository.root / workflows.COPY)
    for name, content in files.items():
        write_atomically(repository.root / name, content)
    return written


def _check_plain(value: str, *, may_have_spaces: bool) -> None:
    if not re.fullmatch(_PLAIN, value, re.ASCII) or (" " in value and not may_have_spaces):
        raise UsageError(f"{value!a}: a workflow takes only letters, digits and . / @ + - _")
