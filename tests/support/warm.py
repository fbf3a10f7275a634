"""Runs the real command in a fork of a process that has already imported it.

Each run is still a process of its own. It also reuses the `findings` of earlier runs, though
`referee doctor` never does.
What the referee draws in secret is seeded by the test's name, so that no test depends on luck.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from support import findings, transformers_index

NO_COMPILER = "MLX_DISABLE_COMPILE"
_LIBRARIES = ("anthropic", "boto3", "rich.console", "rich.table", "support.clock")
_OTHER_PROGRAMS = ("mlx_referee.__main__", "mlx_referee.worker", "mlx_referee.isolation.landlock")
# No import reads these. A change to any other variable needs a new interpreter.
_READ_LATE = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    "COLUMNS",
    "MLXFAST_",
    NO_COMPILER,
    "PIP_",
    "MLX_REFEREE_",
    "PYTEST_CURRENT_TEST",
    "R2_",
)
_idle = []
_runs = Counter()


def leave_out_the_compiler():
    """Running g++ would be much of each mlx-lm worker's cost. The `compiler` fixture undoes this."""
    os.environ[NO_COMPILER] = "1"


def _read_early(env):
    return {name: value for name, value in env.items() if not name.startswith(_READ_LATE)}


@contextmanager
def serving(folder, index):
    """Within this, `run` works. The runs keep their `findings` in `folder`.

    `index` is the folder of the `transformers_index`.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-m", __name__, folder, index]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as server:
        server.env = _read_early(os.environ)
        _idle.append(server)
        try:
            yield
        finally:
            _idle.clear()
            server.kill()


def run(arguments, env, cwd, timeout, skips=False):
    """Returns None if this run needs an interpreter of its own. For `skips`, see `clock`."""
    if not _idle or _idle[0].env != _read_early(env):
        return None
    server = _idle.pop()  # an interrupted run leaves it out, since its answer is still to come
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        _runs[test := env.get("PYTEST_CURRENT_TEST", "")] += 1
        seed = f"{test} {_runs[test]}" if test.endswith("(call)") else ""
        order = [arguments, env, Path(cwd or ".").resolve(), outputs, timeout, seed, skips]
        print(json.dumps(order, default=str), file=server.stdin)
        code = int(server.stdout.readline())
        _idle.append(server)
        assert code != -signal.SIGALRM, f"{arguments} took over {timeout} s"
        return subprocess.CompletedProcess(arguments, code, *map(Path.read_text, outputs))


def _become_the_command(arguments, env, cwd, outputs, timeout, seed, skips):
    from mlx_referee.cli import main
    from support.clock import allow_skips

    if skips:
        allow_skips(setattr)
    for name, module in sys.modules.items():
        if name.startswith("mlx_referee.") and hasattr(module, "_SECRET"):
            module._SECRET = random.Random(seed)

    signal.alarm(timeout)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    code = main()  # if it raises, the interpreter ends in its usual way
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _preload():
    """Loads all that any command could. `referee doctor` thus keeps what `findings` replaces."""
    import mlx_referee
    from mlx_referee.formats import faults
    from mlx_referee.storage.bundled import harness_digest

    for name in _LIBRARIES:
        importlib.import_module(name)
    for module in pkgutil.walk_packages(mlx_referee.__path__, "mlx_referee."):
        if not module.name.startswith(_OTHER_PROGRAMS):
            importlib.import_module(module.name)
    for schema in faults.SCHEMAS.glob("*.schema.json"):
        faults._validator(schema.name.removesuffix(".schema.json"))
    harness_digest()


def serve(folder, index):
    _preload()
    findings.remember_the_machine(folder)
    findings.remember_tokens(folder)
    transformers_index.give_workers_the_index(index)
    gc.freeze()  # or each fork would copy every page that a collection touches
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            _become_the_command(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve(*map(Path, sys.argv[1:]))
