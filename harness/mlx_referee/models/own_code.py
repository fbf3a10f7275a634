"""What to tell someone whose model will not load without running Python files of its own."""

import re

from mlx_referee.errors import UsageError

_REFUSAL = re.compile(
    r"contains custom code which must be executed"  # transformers
    r"|requires importing and running a custom module"  # mlx-lm, of a config's model_file
)
_NEED = "The model has Python code of its own, and cannot be loaded without running it."


def refuse_own_code(detail: str, *, is_contest: bool) -> None:
    """Raise if this error is a library's refusal to run a model's code."""
    if _REFUSAL.search(detail):
        raise own_code_error(is_contest=is_contest)


def own_code_error(*, is_contest: bool) -> UsageError:
    if is_contest:
        return UsageError(
            f"{_NEED} In a contest, a checkpoint's own code never runs. Choose a model whose"
            " architecture and tokenizer mlx-lm and transformers have."
        )
    return UsageError(
        f"{_NEED} If you trust it, add --trust-remote-code. It then runs only in the sandbox."
    )
