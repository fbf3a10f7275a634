"""Records of runs that never happened, with chosen timings, for the pure parts."""

from msgspec.structs import replace

from mlx_referee.formats import records as r
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Digests, Machine, Versions
from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.settings import Model
from mlx_referee.formats.timings import Counters, RequestTiming, WorkerRun

HASH = "a" * 64
DIGESTS = Digests(**dict.fromkeys(Digests.__struct_fields__, HASH) | {"rival": None})
MACHINE = Machine(
    system="Linux",
    processor="test",
    cores=2,
    memory_gb=16,
    device="cpu",
    device_name="",
    blas="OpenBLAS",
    blas_tuned=True,
    threads=2,
    compile=True,
    sandbox="bubblewrap",
    freezer="cgroup",
    versions=Versions(**dict.fromkeys(Versions.__struct_fields__, "1")),
)
ACCURACY = r.Accuracy(error=1e-5, baseline_error=0, allowed_error=0.001)
CHALLENGE = Challenge(name="test", model=Model(id="owner/model", revision="b" * 40))


def worker_run(plan, decode_speedup=1.0, prefill_speedup=1.0, drift=1.0):
    """At a speedup of 1, decode takes 0.1 s a token and a prefill takes 2.56 s."""
    prefill = 2.56 * drift / prefill_speedup
    requests = [
        RequestTiming(
            prompt_tokens=512,
            output_tokens=tokens,
            prefill_seconds=prefill,
            first_token_seconds=prefill,
            decode_seconds=(tokens - 1) * 0.1 * drift / decode_speedup or None,
            wall_seconds=100,
            mlx_active_gb=0.5,
            mlx_peak_gb=0.7,
            trace=None,
        )
        for tokens in [plan.decode_tokens] + [1] * (plan.prefills - 1)
    ]
    return WorkerRun(
        load_seconds=1,
        warm_up_seconds=1,
        peak_ram_gb=1,
        counters=Counters(),
        requests=tuple(requests),
    )


def run_with(speedups, mode="preview", drifts=None, **rules):
    """A challenge and its records, with one (decode, prefill) pair of speedups a session."""
    plan = replace(CHALLENGE.plan(mode), sessions=len(speedups))
    challenge = replace(CHALLENGE, score=replace(CHALLENGE.score, **rules), **{mode: plan})
    sessions = [
        SessionRecord(
            index=index,
            shard=0,
            schedule="interleaved",
            first="baseline",
            digests=DIGESTS,
            machine=MACHINE,
            baseline=worker_run(plan, drift=drift),
            candidate=worker_run(plan, *pair, drift=drift),
        )
        for index, (pair, drift) in enumerate(
            zip(speedups, drifts or [1] * len(speedups), strict=True)
        )
    ]
    weights = r.Weights(sha256=HASH, bytes=1, cached=False)
    gate = r.PublicGate(
        passed=True, case_count=2, checked_steps=512, max_logit_error=0, tolerance=0.01
    )
    return challenge, r.Records(
        setup=r.SetupRecord(
            mode=mode,
            timestamp="2026-01-01T00:00:00Z",
            challenge=challenge,
            digests=DIGESTS,
            machine=MACHINE,
        ),
        transform=r.TransformRecord(baseline=weights, candidate=weights),
        benchmark=r.BenchmarkRecord(public_gate=gate, accuracy=ACCURACY),
        answers=r.AnswersRecord(),
        judge=r.JudgeRecord(),
        sessions=tuple(sessions),
    )
