"""Runs a program outside the sandbox, so that neither it nor its children outlive the referee."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.interpreter import module_command
from mlx_referee.isolation.supervisor import SupervisorSpec


def run_supervised(
    argv: Sequence[str],
    env: Mapping[str, str],
    seconds: float | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `argv` with `env` added to the referee's environment.

    Its stderr joins its stdout, and the exit code 128 + n stands for signal n.
    Raises subprocess.TimeoutExpired after `seconds`.
    """
    supervisor_lifeline, lifeline = os.pipe()
    spec = SupervisorSpec(
        argv=list(argv),
        env=None,  # inherited, since every user can read the supervisor's command line
        command_descriptors=[],
        lifeline=supervisor_lifeline,
        cgroup=None,
        caps=None,
    )
    supervisor = None
    try:
        supervisor = subprocess.Popen(
            module_command("mlx_referee.isolation.supervisor", json.dumps(spec)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env},
            cwd=cwd,
            text=True,
            errors="replace",
            pass_fds=(supervisor_lifeline,),
            start_new_session=True,  # a signal to the referee's group must leave it to clean up
        )
        printed, _ = supervisor.communicate(timeout=seconds)
        return subprocess.CompletedProcess(argv, supervisor.returncode, printed)
    finally:
        with uninterrupted():
            os.close(lifeline)
            os.close(supervisor_lifeline)
            if supervisor is not None and supervisor.returncode is None:
                supervisor.communicate()
