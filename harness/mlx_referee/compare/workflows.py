"""`referee compare-workflows`: the workflows that compare each pull request."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_referee.compare.acceptance import LABEL
from mlx_referee.compare.environments import ENGINES
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import CHANGED, MAX_NAMED_MODELS, MINIATURE_PREFIX
from mlx_referee.isolation.git import Repository
from mlx_referee.publish import workflows
from mlx_referee.publish.installation import install_workflows
from mlx_referee.publish.referee_copy import COPY
from mlx_referee.storage.templates import render

_FILES = ("compare.yml", "compare-label.yml", "compare-comment.yml")
_TIMED_WORK = ("scenarios", "rate", "max-first-token", "max-between-tokens")
_PLAIN = r"[\w./~][\w./@+ -]{0,299}"
"""GitHub would run a ${{ }} in a value, whatever its quotes."""


def write_workflows(
    folder: Path,
    models: Sequence[str],
    inputs: Mapping[str, str],
    *,
    runner: str,
    actions: str | None,
    skips_docs: bool,
) -> list[str]:
    """Write them into the repository that holds `folder`, and say what was done.

    `inputs` go to the compare action.
    """
    repository = Repository.holding(folder)
    if repository is None:
        raise UsageError(f"{folder}: is not in a git repository. Name your engine's clone.")
    job_models = _job_models(models, inputs["engine"])
    all_inputs = {"repo": repository.prefix.rstrip("/"), **inputs}
    given_inputs = {key: value for key, value in all_inputs.items() if value}
    for value in given_inputs.values():
        _check_plain(value, may_have_spaces=True)
    timed_work = {key: given_inputs.pop(key) for key in _TIMED_WORK if key in given_inputs}
    if timed_work and job_models == [CHANGED]:
        raise UsageError("--scenario: miniatures are not timed. Name a --model to time.")
    if timed_work and "no-timing" in given_inputs:
        raise UsageError("--scenario and --no-timing cannot be used together. Give only one.")

    source = actions or workflows.installed_from()
    values = {
        "jobs": [_matrix_fields(model, timed_work) for model in job_models],
        "timed_work": list(timed_work),
        "label": LABEL,
        "skips_docs": skips_docs,
        "inputs": {key: json.dumps(value) for key, value in given_inputs.items()},
        "max_kl": json.dumps(inputs["max-kl"]) if inputs.get("max-kl") else "",
        "runner": workflows.runs_on(runner, "--runner"),
        "action": workflows.uses(source or f"./{COPY}").format,
        "has_copy": source is None,
    }
    files = {}
    for name in _FILES:
        files[f".github/workflows/{name}"] = render(f"compare/{name}", {}, **values).encode()
    for name in files:
        path = repository.root / name
        if path.exists() and b"referee compare" not in path.read_bytes():
            raise UsageError(f"{path}: is another workflow of that name. Rename it first.")
    return install_workflows(repository.root, files, source)


def _job_models(models: Sequence[str], engine: str) -> list[str]:
    """Return each job's model. A shipped engine always has the miniatures of what has changed."""
    named = [model for model in dict.fromkeys(models) if model != CHANGED]
    if len(named) > MAX_NAMED_MODELS:
        raise UsageError(f"--model: one comparison takes at most {MAX_NAMED_MODELS}.")
    for model in named:  # the action splits its models at spaces
        _check_plain(model.removeprefix(MINIATURE_PREFIX), may_have_spaces=False)
    if engine in ENGINES:
        return [CHANGED, *named]
    if not named or CHANGED in models or any(model.startswith(MINIATURE_PREFIX) for model in named):
        raise UsageError(
            f"--engine {engine}: has no miniatures. Name real models, and only those, with --model."
        )
    return named


def _matrix_fields(model: str, timed_work: Mapping[str, str]) -> str:
    """A scenario that is named would be timed even on a miniature, whose speed means nothing."""
    if model == CHANGED:
        timed_work = dict.fromkeys(timed_work, "")
    fields = {"model": model, **timed_work}
    return ", ".join(f"{key}: {json.dumps(value)}" for key, value in fields.items())


def _check_plain(value: str, *, may_have_spaces: bool) -> None:
    if not re.fullmatch(_PLAIN, value, re.ASCII) or (" " in value and not may_have_spaces):
        raise UsageError(f"{value!a}: a workflow takes only letters, digits and . / @ + - _")
