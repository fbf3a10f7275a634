"""Finds the bundled files: in the checkout for an editable install, else in the wheel."""

from functools import cache
from pathlib import Path

from mlx_referee.storage.trees import digest_of, tree_digest

PACKAGE = Path(__file__).resolve().parent.parent
ROOT = PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parent.parent
SCHEMAS = ROOT / "schemas"
ACTIONS = ROOT / "actions"
LICENSE = ROOT / "LICENSE"
VARIANTS = ROOT / "fixtures" / "variants"
EXAMPLES = ROOT / "fixtures" / "examples"
PROMPTS = [EXAMPLES / "generate/public" / name for name in ("texts", "conversations.jsonl")]
"""What `referee compare` cuts its prompts from."""
GRADED_TEXTS = [EXAMPLES / name / "public/texts" for name in ("generate", "moe")]
"""The eight texts on which it grades a difference."""


@cache
def harness_digest() -> str:
    """Identify the referee's code and schemas, however it was installed."""
    python_files = [path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")]
    code = [name for name in python_files if not name.startswith("_bundled/")]
    schemas = [path.name for path in SCHEMAS.glob("*.json")]
    return digest_of([tree_digest(PACKAGE, code), tree_digest(SCHEMAS, schemas)])
