"""Profiles a prefill chunk and a decode step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from time import monotonic

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.profile import ProfiledWork, ask_for_spans
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.drivers.fed_tokens.feeder import TokenFeeder
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest, Step
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime
from mlx_referee.protocol import Span

TIMED_STEPS = 16
PREFILL_CHUNK = "Prefill chunk"


def profile_steps(context: RunContext, candidate: Engine, public: Golden) -> list[ProfiledWork]:
    case = max(public.cases, key=lambda case: len(case.steps))
    request = FedRequest(case.name, case.prompt_tokens, case.fed_tokens[:TIMED_STEPS])
    steps = request.steps(context.chunk_tokens)
    context.progress.stage("Profiling the submission")
    with load_runtime(context, candidate) as runtime:
        TokenFeeder(runtime).feed(FedRequest.warm_up(case).steps(context.chunk_tokens))
        seconds_by_phase = _time_parts(runtime, steps)
        traces = _trace(runtime, steps)
    return [
        ProfiledWork(name=phase, times=_describe(seconds_by_part), spans=traces[phase])
        for phase, seconds_by_part in seconds_by_phase.items()
    ]


def _describe(seconds_by_part: Mapping[str, Sequence[float]]) -> str:
    typical = {part: median(seconds) for part, seconds in seconds_by_part.items()}
    shares = ", ".join(f"{part} {1e3 * seconds:.3g}" for part, seconds in typical.items())
    return f"{1e3 * sum(typical.values()):.3g} ms: {shares}"


def _time_parts(runtime: LoadedRuntime, steps: Sequence[Step]) -> dict[str, dict[str, list[float]]]:
    """Return each step's seconds, by its phase and then by the part of the step."""
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        began = monotonic()
        spans = _profile_step(runtime, step, trace=False)
        whole = monotonic() - began
        parts = seconds[_phase_of(step)]
        for span in spans:
            parts[span.name].append(span.ended - span.began)
        parts["messages"].append(whole - (spans[-1].ended - spans[0].began))
    return seconds


def _trace(runtime: LoadedRuntime, steps: Sequence[Step]) -> dict[str, list[Span]]:
    """Trace the last chunk, and the first decode step."""
    chunks = sum(step.prefill for step in steps)
    return {
        _phase_of(step): _profile_step(runtime, step, trace=True) for step in steps[: chunks + 1]
    }


def _phase_of(step: Step) -> str:
    return PREFILL_CHUNK if step.prefill else "Decode step"


def _profile_step(runtime: LoadedRuntime, step: Step, trace: bool) -> list[Span]:
    return ask_for_spans(runtime, "profile", **vars(step), trace=trace)
