"""The scenario `load`, through the whole command."""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.comparing import compare, write_engine, write_library

MLX_LM = Path(find_spec("mlx_lm").origin).parent
TELLS_OF_EACH_STINT = """
import sys
from mlx_referee.cli import main
from mlx_referee.measure.drivers.completions.driver import RunningRequests as Running

def run(self, stint, sound=Running.run):
    work = sound(self, stint)
    if self._turn.scenario == "load-20" and self._turn.due_seconds[0]:
        print(f"stint {self._runtime.engine.side} {self.busy} {self._turn.due_seconds}", flush=True)
    return work

Running.run = run
sys.exit(main())
"""
# It drops the sampler of a batch, and only the load has one here.
STALLS_AND_IS_GREEDY_UNDER_LOAD = """
def _insert(self, *rest, _sound=BatchGenerator.insert, **more):
    if not self._uid_count:
        time.sleep(0.6)
    return _sound(self, *rest, **more)

def _init(self, *rest, _sound=BatchGenerator.__init__, sampler=None, **more):
    _sound(self, *rest, **more)

_insert.__wrapped__ = BatchGenerator.insert
_init.__wrapped__ = BatchGenerator.__init__
BatchGenerator.insert = _insert
BatchGenerator.__init__ = _init
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    for side in ("base", "head"):
        shutil.copytree(MLX_LM, folder / side / "mlx_lm")
    with (folder / "head/mlx_lm/generate.py").open("a") as source:
        source.write(STALLS_AND_IS_GREEDY_UNDER_LOAD)
    flags = ("--model", "mini:llama", "--scenario", "load", "--rate", 20, "--check", "decode")
    command = [sys.executable, "-c", TELLS_OF_EACH_STINT]
    return compare(
        "./base", "./head", *flags, out=folder / "out", expect=1, cwd=folder, command=command
    )


@pytest.mark.slow
@pytest.mark.xdist_group("load")
def test_one_schedule_runs_whole_on_each_side_in_alternating_order(planted):
    sides, still_busy, schedules = zip(
        *re.findall(r"stint (\w+) (\w+) (.*)", planted.stdout), strict=True
    )
    assert sides == ("baseline", "candidate", "candidate", "baseline")
    assert set(still_busy) == {"False"}
    assert schedules[0] == schedules[1] != schedules[2] == schedules[3]


@pytest.mark.slow
@pytest.mark.xdist_group("load")
def test_text_that_is_wrong_only_under_load_fails(planted):
    assert (planted.verdicts["decode"], planted.checks["load-20"]) == ("passed", "failed")
    assert "likelier with always taking the best token" in planted.stdout


@pytest.mark.slow
@pytest.mark.xdist_group("load")
def test_a_stall_counts_for_the_requests_that_fall_due_in_it(planted):
    """All are due within 0.4 s of the first, and HEAD takes none of them for 0.6 s."""
    for session in planted.report["models"][0]["sessions"]:
        assert min(session["loads"][0]["candidate"]["first_token_seconds"]) >= 0.2


def test_an_engine_that_takes_no_request_while_others_run_has_no_load(tmp_path, tiny_model):
    sides = [write_library(tmp_path / side) for side in ("base", "head")]
    flags = ("--engine", write_engine(tmp_path / "engine"), "--model", tiny_model)
    flags += ("--scenario", "load", "--check", "sampler")
    result = compare(*sides, *flags, out=tmp_path / "out", expect=3)
    assert "BASE and HEAD cannot take requests while others run" in result.stdout
