"""What each track's check finds on a real model: every mutant must fail, and no honest variant.

    python -m benchmarks.mutants speed [--model ID_OR_FOLDER] [--bits 4] [--seeds 2] [--jobs 4]
    python -m benchmarks.mutants generate [--sessions 10] [--device cpu] [--jobs 4]

speed: each variant does every case once. The table has the verdict on the first two cases and the
other lengths, which is the public gate. Runs of each size are then drawn from the cases at random.
generate: each variant does every scenario once for each session, and the reference replays it. One
session's worth is the public gate, and all of them together are an official run on a CPU.
"""

import dataclasses
import random
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from benchmarks.bench import DENSE, at_most
from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.mutants import HONEST, MUTANTS, VariantTrial, VariantTrials
from mlx_referee.contest.tracks.runtimes.rules import budget_rule
from mlx_referee.contest.tracks.speed.golden import make_golden
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_TEXTS, Challenge, read_challenge
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.settings import Model
from mlx_referee.formats.text import read_texts
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.drivers.shared_noise.judging import judge_samples
from mlx_referee.measure.fidelity import Budget
from mlx_referee.measure.scenarios.turns import Turn
from mlx_referee.models.checkpoints import get_checkpoint, pinned_model
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES, VARIANTS

RESAMPLES = 2000
CASES_CHECKED = {"the public gate": 2, "an official run": 8}
SOURCES = {"speed": DENSE, "generate": EXAMPLES / "generate"}


def challenge_for(options: Namespace, folder: Path) -> Challenge:
    source = SOURCES[options.track]
    rules = read_challenge(source)
    model = pinned_model(options.model, None) if options.model else rules.model
    if options.bits:
        original = get_checkpoint(model, source, Progress()).files["config.json"].parent
        paths = [f"--hf-path={original}", f"--mlx-path={folder / 'model'}"]
        convert = [sys.executable, "-m", "mlx_lm", "convert", *paths]
        subprocess.run([*convert, "--quantize", f"--q-bits={options.bits}"], check=True)
        model = Model(path=str(folder / "model"))
    return replace(
        rules,
        model=model,
        limits=replace(rules.limits, memory_gb=16, weights_gb=16, load_seconds=600),
        worker=replace(rules.worker, device=options.device, threads=1, cores=0),
    )


def try_all(
    context: RunContext, runner: VariantTrials, decode_steps: int, jobs: int
) -> dict[str, VariantTrial]:
    """Print what does not apply, and return the other trials."""

    def try_one(name: str) -> VariantTrial:
        with variant(context, VARIANTS) as engine:
            return runner.run(engine, name, decode_steps)

    names = (*HONEST, *MUTANTS)
    with ThreadPoolExecutor(jobs) as pool:
        trials = dict(zip(names, pool.map(try_one, names), strict=True))
    for name, trial in trials.items():
        if trial.crashed:
            sys.exit(f"{name}: {trial.note}")
        if not trial.errors:
            print(f"{name} {trial.note}")
    return {name: trial for name, trial in trials.items() if trial.errors}


def many_cases(context: RunContext, seeds: int) -> Golden:
    """Record every public prompt with several draws of the tokens that are fed after it."""
    texts = read_texts([DENSE / PUBLIC_TEXTS])
    cases = []
    for seed in range(seeds):
        golden = make_golden(context, RecordingPlan(texts, cases=4, min_prompts=2, seed=seed))
        full = [case for case in golden.cases if case.fed_tokens]
        cases += [replace(case, name=f"{case.name}.{seed}") for case in full]
    return replace(golden, cases=tuple(cases))


def share_refused(rule: Budget, cases: Sequence[RequestErrors], count: int) -> float:
    draw = random.Random(0).choices
    faults = [rule.judge(draw(cases, k=count)).fault for _ in range(RESAMPLES)]
    return sum(fault is not None for fault in faults) / RESAMPLES


def speed_gate(context: RunContext, options: Namespace) -> bool:
    # The unchanged variant is the baseline, since it also runs mixtures rightly on CUDA.
    shutil.copytree(VARIANTS, context.baseline.code, dirs_exist_ok=True)
    (context.baseline.code / "variant.txt").write_text("unchanged")
    work = SpeedWork(context, many_cases(context, options.seeds))
    runner = VariantTrials(context, work.public_driver, work.gate_tasks("preview", questions=()))
    trials = try_all(context, runner, context.challenge.golden_steps, options.jobs)

    rule = budget_rule(context)
    wrong = 0
    false_alarms = 0.0
    runs = " | ".join(CASES_CHECKED)
    print(f"variant | verdict | error | over the baseline's | over the limit | {runs}")
    for name, trial in trials.items():
        cases = [each for each in trial.errors if each.has_reference.any()]
        lengths = trial.errors[len(cases) :]
        gate = rule.judge([*cases[:2], *lengths])
        shares = [share_refused(rule, cases, count) for count in CASES_CHECKED.values()]
        wrong += (gate.fault is None) != (name in HONEST)
        if name in HONEST:
            false_alarms = max(false_alarms, *shares)
        print(
            f"{name} | {'refused' if gate.fault else 'accepted'} | {gate.error:.3g}"
            f" | {gate.error / max(gate.baseline_error, 1e-9):.3g}"
            f" | {gate.error / gate.allowed_error:.3g}"
            f" | {' | '.join(f'{share:.2%} refused' for share in shares)}"
        )
    on_the_right_side = at_most("Variants on the wrong side of the gate", wrong, 0)
    seldom_refused = at_most("Share of runs that refuse an honest variant", false_alarms, 0.001)
    return on_the_right_side and seldom_refused


def generate_replay(context: RunContext, options: Namespace) -> bool:
    work = GenerateWork(context, read_corpus(SOURCES["generate"] / PUBLIC_GOLDEN))
    gates = [work.gate_tasks("preview", questions=()) for _ in range(options.sessions)]
    tasks = dataclasses.replace(gates[0], cases=[turn for gate in gates for turn in gate.cases])
    runner = VariantTrials(context, work.public_driver, tasks)
    longest = max(scenario.shape.output_tokens.least for scenario in context.challenge.scenario)
    trials = try_all(context, runner, decode_steps=longest, jobs=options.jobs)

    rule = budget_rule(context)
    wrong = 0
    false_alarms = 0
    print("variant | an official run | tokens | error | over the limit | public gates that refuse")
    for name, trial in trials.items():
        whole = judge_samples(rule, trial.errors)
        refusals = 0
        start = 0
        for gate in gates:
            requests = sum(len(turn.prompts) for turn in gate.cases if isinstance(turn, Turn))
            own = trial.errors[start : start + requests]
            refusals += judge_samples(rule, own).verdict.fault is not None
            start += requests
        verdict = whole.verdict
        wrong += (verdict.fault is None) != (name in HONEST)
        if name in HONEST:
            false_alarms += refusals
        print(
            f"{name} | {verdict.fault.code if verdict.fault else 'accepted'}"
            f" | {whole.sampling.tokens} | {verdict.error:.3g}"
            f" | {verdict.error / verdict.allowed_error:.3g} | {refusals} of {len(gates)}"
        )
    on_the_right_side = at_most("Variants on the wrong side of an official run", wrong, 0)
    never_refused = at_most("Public gates that refuse an honest variant", false_alarms, 0)
    return on_the_right_side and never_refused


def main(arguments: Sequence[str]) -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("track", choices=SOURCES)
    parser.add_argument("--model")
    parser.add_argument("--bits")
    parser.add_argument("--device", choices=("auto", "cpu"), default="auto")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--sessions", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        challenge = challenge_for(options, Path(temporary))
        with baseline_context(challenge, SOURCES[options.track], Progress()) as context:
            print(context.machine.device, context.machine.backend, flush=True)
            if options.track == "speed":
                return speed_gate(context, options)
            return generate_replay(context, options)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
