"""What the checks' findings mean for the timing: what cannot run, or has no yardstick. Pure."""

from collections.abc import Collection, Mapping, Sequence

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase, SideResult
from mlx_referee.compare.conclusion import failing_findings
from mlx_referee.completions import Declined
from mlx_referee.formats.comparison import CheckFinding, ModelRecord
from mlx_referee.formats.load import LOAD
from mlx_referee.formats.scenarios import ScenarioKind
from mlx_referee.formats.types import Side

_CHECK_OF: dict[ScenarioKind, str] = {
    "chat": names.DECODE,
    "edit": names.DECODE,
    "long": names.LONG_PROMPT,
    "batch": names.BATCH,
    "turns": names.PREFIX,
}
_UNDER_ALL = (names.PLAIN_PASS, names.DECODE, names.OPTIONS)


def lost_scenarios(
    record: ModelRecord, lacks: Mapping[Side, Collection[str]]
) -> list[CheckFinding]:
    """Fail what only HEAD says that it lacks, unless a check has failed it already."""
    lost = set(lacks["candidate"]) - set(lacks["baseline"])
    failing = {finding.check for finding in failing_findings(record)}
    return [
        CheckFinding(
            check=check,
            verdict="changed",
            cases=1,
            request=f"The scenario {kind}",
            base="does it",
            head="cannot do it",
        )
        for kind, check in [*_CHECK_OF.items(), (LOAD, names.BATCH)]
        if kind in lost and check not in failing
    ]


def base_cannot_generate(judged: Sequence[JudgedCase]) -> bool:
    return "chat" in crashes_in(judged, "baseline")


def crashes_in(judged: Sequence[JudgedCase], side: Side) -> list[ScenarioKind]:
    """Name the kinds of scenario whose simplest case a side could not do.

    Left in, one of them would cost all the others their timings.
    """
    simplest: dict[str, SideResult] = {}
    for each in judged:  # the model's own cases come before its miniature's
        simplest.setdefault(each.case.check, each.base if side == "baseline" else each.head)
    crashed = {
        check
        for check, result in simplest.items()
        if isinstance(result, Crash) or (isinstance(result, Declined) and result.raised)
    }
    return [kind for kind, check in _CHECK_OF.items() if crashed & {check, names.DECODE}]


def base_is_a_yardstick(
    judged: Sequence[JudgedCase], kind: ScenarioKind, also_needs: Collection[str]
) -> bool:
    """It is not where either side is wrong, since HEAD's text is held to BASE's logits."""
    checks = {*_UNDER_ALL, _CHECK_OF[kind], *also_needs}
    results = [
        result for each in judged if each.case.check in checks for result in (each.base, each.head)
    ]
    return not any(isinstance(each, SideReading) and each.right is False for each in results)
