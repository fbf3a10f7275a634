"""The commands that look after this machine: `doctor` and `clean`."""

from pathlib import Path
from time import monotonic
from typing import Annotated

from mlx_referee.cli.parameters import GivenTerminal
from mlx_referee.errors import Exit
from mlx_referee.flags import flag, operand, switch


def doctor(
    source: Annotated[
        Path | None,
        operand("DIR", "a challenge whose toolchains to try (default: this one, if any)"),
    ] = None,
    /,
    *,
    report: Annotated[bool, switch("print what a bug report needs")] = False,
    terminal: GivenTerminal,
) -> int:
    """Try the sandbox, the device, the BLAS, a tiny model and the toolchains."""
    from mlx_referee.contest.commands import doctor
    from mlx_referee.formats.challenge import FILE_NAME

    if source is None and Path(FILE_NAME).is_file():
        source = Path()
    began = monotonic()
    findings = doctor.examine(source)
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
