"""Edits a workflow that is already there, line by line, so that its owner's changes stay."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml  # type: ignore[import-untyped]

from mlx_referee.errors import UsageError
from mlx_referee.publish.referee_copy import COPY
from mlx_referee.storage import bundled

UNPACK_STEP = f"- uses: ./{COPY} # zizmor: ignore[self-repository]"


def with_unpack_steps(text: str, path: Path) -> str:
    """Have each job unpack the copy before it uses one of its actions."""
    lines = text.splitlines(keepends=True)
    marks = {
        step.start_mark.line: step.start_mark.column
        for steps in _lists_of_steps(text, path)
        for step in _steps_that_need_unpacking(steps)
    }
    for number in sorted(marks, reverse=True):
        line = lines[number]
        item = re.fullmatch(r"(?P<indent> *)- +", line[: marks[number]])
        if item is None:
            raise UsageError(
                f"{path}:{number + 1}: add the step `uses: ./{COPY}` before this one, and run the"
                " command again."
            )
        ending = "\r\n" if line.endswith("\r\n") else "\n"
        lines.insert(number, f"{item['indent']}{UNPACK_STEP}{ending}")
    return "".join(lines)


def pointed_at(text: str, uses: str) -> str:
    """Point the copy's actions, and older pins of the same repository, at `uses`."""
    names = "|".join(_action_names())
    place = re.escape(uses.partition("/actions/{}")[0])
    old_uses = (
        rf"(?<=uses: )(?:\./{re.escape(COPY)}|{place})/actions/(?P<name>{names})"
        r"(?:@[0-9a-f]{40})?(?: # zizmor: ignore\[self-repository\])?(?=\s|$)"
    )
    text = re.sub(old_uses, lambda found: uses.format(found["name"]), text)
    return re.sub(rf"(?m)^ *{re.escape(UNPACK_STEP)}\r?\n", "", text)


def _action_names() -> list[str]:
    return [path.parent.name for path in bundled.ACTIONS.glob("*/action.yml")]


def _lists_of_steps(text: str, path: Path) -> Iterator[list[yaml.Node]]:
    """Yield the steps of each job, or those of a composite action."""
    try:
        document = _fields(yaml.compose(text, yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path}: uses {COPY}, but is not valid YAML. Mend it first.") from None
    for owner in (*_fields(document.get("jobs")).values(), document.get("runs")):
        steps = _fields(owner).get("steps")
        if isinstance(steps, yaml.SequenceNode):
            yield steps.value


def _steps_that_need_unpacking(steps: list[yaml.Node]) -> Iterator[yaml.Node]:
    actions_of_the_copy = {f"./{COPY}/actions/{name}" for name in _action_names()}
    is_unpacked = False
    for step in steps:
        node = _fields(step).get("uses")
        uses = node.value.rstrip("/") if isinstance(node, yaml.ScalarNode) else ""
        if uses.startswith("actions/checkout@"):  # which cleans the workspace
            is_unpacked = False
        elif uses == f"./{COPY}":
            is_unpacked = True
        elif uses in actions_of_the_copy and not is_unpacked:
            is_unpacked = True
            yield step


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {str(key.value): value for key, value in node.value}
