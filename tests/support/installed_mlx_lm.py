"""The installed mlx-lm: copies of it to plant faults in, and its completer in this process."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from mlx_referee.worker.interface import Context

MLX_LM = Path(find_spec("mlx_lm").origin).parent


def copy_mlx_lm(side, additions=()):
    """Return the folder `side`. Each addition is a file of mlx_lm/, and code for its end."""
    shutil.copytree(MLX_LM, side / "mlx_lm", ignore=shutil.ignore_patterns("__pycache__"))
    for file, code in additions:
        with (side / "mlx_lm" / file).open("a") as source:
            source.write(f"\n{code}\n")
    return side


def replace_once(file, old, new):
    source = file.read_text()
    assert source.count(old) == 1, old
    file.write_text(source.replace(old, new))


def completer_of(model, scratch, widens_weights=True, **options):
    """It computes in float32."""
    from mlx_referee.worker.engines.mlx_lm_completions.completer import MlxLmCompleter

    context = Context(1 << 32, 1024, 256, scratch, float32=True, widens_weights=widens_weights)
    return MlxLmCompleter(model, context, options)
