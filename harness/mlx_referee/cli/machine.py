"""The commands that look after this machine: `doctor` and `clean`."""

from pathlib import Path
from time import monotonic
from typing import Annotated

from mlx_referee.cli.parameters import GivenTerminal
from mlx_referee.errors import Exit
from mlx_referee.flags import flag, switch


def doctor(
    *,
    report: Annotated[bool, switch("print what a bug report needs")] = False,
    terminal: GivenTerminal,
) -> int:
    """Try the sandbox, the device, the BLAS and a tiny model."""
    from mlx_referee.contest.commands import doctor

    began = monotonic()
    findings = doctor.examine()
    if report:
        print(doctor.report(findings, monotonic() - began))
    else:
        terminal.table((finding.name, finding.text, finding.state) for finding in findings)
    failed = any(finding.state == "failed" for finding in findings)
    return Exit.INCOMPLETE if failed else Exit.PASSED


def clean(
    *,
    work: Annotated[Path | None, flag("DIR", "also wipe this run folder's private half")] = None,
    everything: Annotated[
        bool, switch("also remove models, packages and comparisons' reports", name="--all")
    ] = False,
) -> int:
    """Remove cached transforms and abandoned run folders."""
    from mlx_referee.contest.commands.clean import clean

    clean(work, everything)
    return Exit.PASSED
