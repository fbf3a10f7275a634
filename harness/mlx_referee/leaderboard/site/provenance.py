"""Where a result came from, in labelled groups."""

from msgspec.structs import asdict

from mlx_referee.formats.score import Score

Facts = dict[str, str]


def provenance(score: Score) -> dict[str, Facts]:
    estimates, machine = score.estimates, score.machine
    run = {
        "Mode": score.mode,
        "Started": when(score.metrics.timestamp),
        "Runner": score.runner,
        "Sessions": estimates and f"{estimates.sessions}, {estimates.schedule}",
        "Shards": str(estimates.machines) if estimates and estimates.machines > 1 else None,
    }
    if machine is not None:
        versions = asdict(machine.versions).items()
        run |= {
            "Machine": f"{machine.processor}, {machine.cores} cores, {machine.memory_gb:g} GB",
            "System": machine.system,
            "Backend": f"{machine.device}, {machine.backend}",
            "Sandbox": machine.sandbox,
            "Versions": ", ".join(
                f"{name.replace('_', '-')} {number}" for name, number in versions
            ),
        }
    digests = {"commit": score.metrics.commit, **(asdict(score.digests) if score.digests else {})}
    return {
        "run": {name: value for name, value in run.items() if value},
        "digests": {name.capitalize(): value for name, value in digests.items() if value},
    }


def when(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:16]} UTC"
