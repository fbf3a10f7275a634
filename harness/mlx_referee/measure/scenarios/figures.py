"""Turns the results of turns into a side's pace, and into each scenario's timed part. Pure."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from msgspec import structs

from mlx_referee.formats.timings import ScenarioRun, WorkerRun
from mlx_referee.measure.driver import Pace, SideResults
from mlx_referee.measure.scenarios.latency import reader_pace
from mlx_referee.measure.scenarios.turns import TurnResult, completions_of
from mlx_referee.stats import significant

_INSTANT = 1e-6


class ScenarioFigures:
    """The methods of a driver that are the same, however it has a side generate."""

    def pace(self, results: Sequence[TurnResult]) -> Pace:
        """Go by the first request."""
        completion = results[0].completions[0]
        return Pace(
            prefill=float(completion.arrivals[0]) / completion.prompt_length,
            decode=float(np.median(np.diff(completion.arrivals))),
        )

    def with_parts(
        self, run: WorkerRun, side: SideResults[TurnResult], baseline: SideResults[TurnResult]
    ) -> WorkerRun:
        """A turn under load is no timed part, since its schedule sets its length."""
        names = sorted({each.task.scenario for each in side.timed if not each.task.due_seconds})
        scenarios = tuple(_scenario_run(name, side, baseline) for name in names)
        return structs.replace(run, scenarios=scenarios)


def _scenario_run(
    name: str, side: SideResults[TurnResult], baseline: SideResults[TurnResult]
) -> ScenarioRun:
    results = [each for each in side.timed if each.task.scenario == name]
    baseline_results = [each for each in baseline.timed if each.task.scenario == name]
    arrivals = [each.arrivals for each in completions_of(results)]
    baseline_arrivals = [each.arrivals for each in completions_of(baseline_results)]
    paces = [reader_pace(*pair) for pair in zip(arrivals, baseline_arrivals, strict=True)]
    gaps = np.concatenate([np.diff(times) for times in arrivals])
    peak_bytes = max(side.card_bytes, *(result.peak_bytes for result in results))
    return ScenarioRun(
        name=name,
        requests=len(arrivals),
        output_tokens=sum(len(times) for times in arrivals),
        seconds=sum(result.seconds for result in results),
        first_token_seconds=float(np.median([times[0] for times in arrivals])),
        between_tokens_p50_seconds=float(np.quantile(gaps, 0.5)),
        between_tokens_p99_seconds=max(float(np.quantile(gaps, 0.99)), _INSTANT),
        reader_pace_seconds=fmean(paces),
        longest_gap_seconds=float(gaps.max()),
        peak_ram_gb=significant(peak_bytes / 1e9, 3),
    )
