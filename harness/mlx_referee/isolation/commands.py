"""Runs a program outside the sandbox, so that neither it nor its children outlive the referee."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence

from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.interpreter import module_command


def run_supervised(
    argv: Sequence[str], env: Mapping[str, str], seconds: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `argv` with `env` added to ours. Its stderr joins its stdout, and 128 + n is signal n.

    Raises subprocess.TimeoutExpired after `seconds`.
    """
    their_lifeline, lifeline = os.pipe()
    spec = {
        "argv": list(argv),
        "env": None,  # inherited, since every user can read the supervisor's command line
        "pipe": [],
        "lifeline": their_lifeline,
        "cgroup": None,
        "caps": None,
    }
    supervisor = None
    try:
        supervisor = subprocess.Popen(
            module_command("mlx_referee.isolation.supervisor", json.dumps(spec)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env},
            text=True,
            errors="replace",
            pass_fds=(their_lifeline,),
            start_new_session=True,  # a signal to our whole group must leave it to clean up
        )
        printed, _ = supervisor.communicate(timeout=seconds)
        return subprocess.CompletedProcess(argv, supervisor.returncode, printed)
    finally:
        with uninterrupted():
            os.close(lifeline)
            os.close(their_lifeline)
            if supervisor is not None and supervisor.returncode is None:
                supervisor.communicate()
