"""Says what stopped a comparison, and whose fault it was."""

import re
from collections.abc import Sequence

from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.comparison import MAX_DETAIL, Stage, Trouble
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import Side
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine
from mlx_referee.models.own_code import refuse_own_code
from mlx_referee.services.packages import is_damaged
from mlx_referee.storage.files import tells_of_a_full_disk


def trouble_of(error: RunError | OSError, stage: Stage) -> Trouble:
    if isinstance(error, OSError):
        error = RunError(Code.ENVIRONMENT_BROKEN, str(error))
    elif tells_of_a_full_disk(error.detail):  # its writer may have made room again as it ended
        error = RunError(Code.ENVIRONMENT_BROKEN, f"The disk was full.\n{error.detail}")
    side: Side | None = None
    if error.code is Code.BASELINE_FAILED:
        side = "baseline"
        detail = error.detail
    elif error.exit is Exit.FAILED:
        side = "candidate"
        detail = f"{error.code}: {error.detail}"
    else:
        detail = f"{error.code.meaning} {error.detail}\n{error.code.remedy}"
    detail = with_engine_paths(detail.removeprefix("crashed: "))
    return Trouble(side=side, stage=stage, detail=neutralise(detail, MAX_DETAIL))


def with_engine_paths(detail: str) -> str:
    """Call a side's code engine/ in a traceback, since a comparison has no submission."""
    return re.sub(r"\b(baseline|submission)/", "engine/", detail)


def refuse_untrusted_code(detail: str) -> None:
    """Ask for --trust-remote-code, if this error shows that the model needs its own code."""
    refuse_own_code(detail, is_contest=False)


def find_damage(bench: Bench, engines: Sequence[Engine]) -> Trouble | None:
    """Look for files that were lost or spoilt under the workers, which is neither side's fault."""
    packages = [folder for engine in engines for folder in engine.packages]
    needed = [*packages, *(engine.code for engine in engines), *bench.model_mounts]
    if all(path.exists() for path in needed) and not any(map(is_damaged, packages)):
        return None
    detail = (
        "The model or the cache was removed or damaged during the comparison. Run it again, and"
        " what the cache lacks is made anew."
    )
    return Trouble(side=None, stage="run", detail=detail)
