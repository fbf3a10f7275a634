"""The referee is killed, or its disk fills, in each job."""

import os
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest

from support import transformers_index
from support.challenges import ROOT, alive, need, referee, wait_for

STAGES = {
    "setup": "Testing the sandbox",
    "transform": "Transforming the weights for the candidate",
    "benchmark": "Timing 2 paired sessions",
    "answers": "Spelling out",
    "judge": "Asking claude",
}
# The command, but in the given stage it stands still as soon as it waits for a worker or the judge.
HELD = """
import asyncio, sys, time
from mlx_referee.cli import main, terminal
from mlx_referee.isolation.tree import ProcessTree

def hold(*_, **__):
    print("Held", file=sys.stderr, flush=True)
    time.sleep(900)

def stage(self, title, *rest, wanted=sys.argv.pop(1), honest=terminal.Terminal.stage, **options):
    honest(self, title, *rest, **options)
    if wanted in title:
        read = ProcessTree.read
        ProcessTree.read = lambda *given: hold(read(*given))
        asyncio.wait = hold

terminal.Terminal.stage = stage
main()
"""


def test_after_a_kill_in_any_job_nothing_survives_and_the_next_run_succeeds(
    official, cache, claude
):
    arguments = ["run", official.path, "--private", official.store]
    for job, stage in STAGES.items():
        command = [sys.executable, "-c", HELD, stage, *arguments]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env={**os.environ, **claude.env}
        ) as run:
            try:
                assert "Held\n" in run.stderr, job
                workers = psutil.Process(run.pid).children(recursive=True)
                assert workers or job == "judge"
            finally:
                run.kill()
        wait_for(lambda workers=workers: not alive(workers))
        assert any((cache / "temporary").iterdir())
        referee("validate", official.path / "results", expect=0)
    assert official.run("--private", official.store, quick=False, expect=0, env=claude.env).score[
        "passed"
    ]
    assert list((cache / "temporary").iterdir()) == []


@pytest.mark.parametrize("own_folder", [False, True])
def test_after_a_kill_a_command_of_any_kind_removes_the_bundle(
    official, cache, tmp_path, own_folder
):
    out = shutil.copytree(ROOT / "tests/formats/samples/1/quick", tmp_path / "out")
    job = ["setup", "--work", tmp_path / "work"] if own_folder else ["run"]
    flags = [official.path, "--private", official.store, "--out", out]
    command = [sys.executable, "-c", HELD, STAGES["setup"], *job, *flags]

    def copies():
        return set(tmp_path.rglob(official.bundle.name)) - {official.bundle}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        try:
            assert "Held\n" in run.stderr
            workers = psutil.Process(run.pid).children(recursive=True)
            referee("validate", out, expect=0)
            assert copies()  # a run that is alive keeps its own
        finally:
            run.kill()
    wait_for(lambda: not alive(workers))
    assert copies()
    assert "incomplete (unfinished)" in referee("validate", out, expect=0).stdout
    assert not copies()


def test_a_folder_that_a_user_made_in_a_killed_runs_place_is_kept(cache, tmp_path):
    (private := tmp_path / "work/private").mkdir(parents=True)
    killed = f"""
        import os, pathlib
        from mlx_referee.storage.cache import removed_if_killed
        with removed_if_killed(pathlib.Path({str(private)!r})):
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(killed)]).returncode == -9
    shutil.rmtree(private.parent)
    private.mkdir(parents=True)
    referee("clean", expect=0)
    assert (private.exists(), list((cache / "temporary").iterdir())) == (True, [])


def test_a_full_disk_in_any_job_is_incomplete_and_the_next_run_succeeds(
    challenge, cache, tmp_path, once
):
    """The disk is a small memory file system, which only this test's processes see."""
    if not psutil.LINUX:
        pytest.skip("it needs a mount namespace")
    cache.mkdir()
    index = once("transformers-index", transformers_index.write_index)
    script = f"""
        import os, psutil
        from contextlib import ExitStack, suppress
        from pathlib import Path
        from support import warm
        from support.challenges import REFEREE, referee

        (stack := ExitStack()).enter_context(warm.serving({str(tmp_path)!r}, {str(index)!r}))
        server = psutil.Process().children()
        disk, jobs = Path({str(cache)!r}), {list(STAGES)}
        flags = [{str(challenge.path)!r}, "--quick", "--work", disk / "work"]
        for number, job in enumerate(jobs):
            for earlier in jobs[:number]:
                referee(earlier, *flags, expect=0)
            with suppress(OSError):
                (disk / "filler").write_bytes(bytes(40 << 20))
            result = referee(job, *flags, expect=3, command=REFEREE)
            assert "environment_broken" in result.text and "Traceback" not in result.text, result.text
            assert not (disk / "work/private").exists(), result.text
            assert psutil.Process().children(recursive=True) == server
            os.remove(disk / "filler")
        referee("run", flags[0], "--quick", expect=0)
        assert not list((disk / "temporary").iterdir())
        stack.close()
    """
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(32 << 20), "--tmpfs", cache]
    need(
        shutil.which("bwrap") and subprocess.run([*small_disk, "true"]).returncode == 0,
        "bubblewrap 0.7",
    )
    command = [*small_disk, sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
