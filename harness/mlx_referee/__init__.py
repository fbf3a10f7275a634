"""A referee for LLM-inference speed challenges on MLX.

Exports load on first use, so the command starts quickly and a worker never loads the referee.
"""

__version__ = "0.2.0"
__all__ = [
    "Context",
    "Request",
    "Runtime",
    "Token",
    "ratio_estimate",
    "session_estimate",
    "verify",
    "weighted_score",
]
_MODULES = {
    "Context": "worker.interface",
    "Runtime": "worker.interface",
    "Request": "sampling",
    "Token": "sampling",
    "verify": "sampling",
}

TYPE_CHECKING = False  # importing `typing` would cost as much as the rest of `referee --help`
if TYPE_CHECKING:
    from mlx_referee.sampling import Request, Token, verify
    from mlx_referee.stats import ratio_estimate, session_estimate, weighted_score
    from mlx_referee.worker.interface import Context, Runtime


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module = _MODULES.get(name, "stats")
    return getattr(import_module(f"{__name__}.{module}"), name)
