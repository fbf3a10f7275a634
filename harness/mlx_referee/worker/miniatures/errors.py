"""Says why a miniature cannot be made, and what to do about it."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

REMEDY = "Give `mini:` a folder that holds a config.json of this architecture."


class MiniatureError(Exception):
    """A miniature cannot be made. The message has the cause and the remedy."""

    def __init__(self, model_type: str, cause: str, remedy: str = REMEDY) -> None:
        super().__init__(f"Cannot make a miniature of {model_type}: {cause}. {remedy}")


def unknown_type(model_type: str, library: str, known: Sequence[str]) -> MiniatureError:
    cause = f"this {library} has no such model type"
    near = difflib.get_close_matches(model_type, known, n=4)
    if near:
        cause += f" (the nearest are {', '.join(near)})"
    remedy = "Name a type that it has, or give `mini:` a folder that holds a config.json."
    return MiniatureError(model_type, cause, remedy)


@contextmanager
def explained(model_type: str, step: str) -> Iterator[None]:
    """Turn whatever a library raises during this step into a MiniatureError, even an exit."""
    try:
        yield
    except MiniatureError:
        raise
    except SystemExit as error:
        remedy = "Install the package that this architecture imports."
        raise MiniatureError(model_type, f"{step} tried to exit the process", remedy) from error
    except Exception as error:
        detail = " ".join(str(error).split())[:400].rstrip(".")
        cause = f"{step} raised {type(error).__name__}: {detail}"
        raise MiniatureError(model_type, cause) from error
