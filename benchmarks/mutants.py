"""The gate's power on a real model: every mutant must fail, and every honest variant pass.

    python -m benchmarks.mutants [--model ID_OR_FOLDER] [--bits 4] [--seeds 2] [--jobs 4]

Each variant does every case once. The table is the verdict on the first two cases and the other
lengths, which is the public gate. Runs of each size are then drawn from the cases at random.
"""

import random
import shutil
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run

from mlx_referee.contest.tracks.speed.mutants import HONEST, MUTANTS, Trial, try_variant
from msgspec.structs import replace

from benchmarks.bench import DENSE, at_most
from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.speed.golden import make_golden
from mlx_referee.contest.tracks.speed.rules import fidelity_rule
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.formats.challenge import PUBLIC_TEXTS, read_challenge
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.settings import Model
from mlx_referee.formats.text import read_texts
from mlx_referee.measure.accuracy import Compared
from mlx_referee.measure.drivers.fed_tokens.lengths import draw_scripts
from mlx_referee.measure.fidelity import FidelityRule
from mlx_referee.measure.untimed import Requests, answer
from mlx_referee.models.checkpoints import get_checkpoint, pinned_model
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import VARIANTS

RESAMPLES = 2000
RUNS = {"the public gate": 2, "an official run": 8}
"""How many full cases each checks."""


def many_cases(context: RunContext, seeds: int) -> Golden:
    """Record every public prompt with several draws of the tokens that are fed after it."""
    texts = read_texts([DENSE / PUBLIC_TEXTS])
    goldens = [make_golden(context, RecordingPlan(texts, 4, 2, seed)) for seed in range(seeds)]
    cases = [
        replace(c, name=f"{c.name}.{n}")
        for n, g in enumerate(goldens)
        for c in g.cases
        if c.steps[1:]
    ]
    return replace(goldens[0], cases=tuple(cases))


def try_all(options: Namespace, folder: Path) -> tuple[FidelityRule, dict[str, Trial]]:
    rules = read_challenge(DENSE)
    if options.model:
        rules = replace(rules, model=pinned_model(options.model, None))
    if options.bits:
        source = get_checkpoint(rules.model, DENSE, Progress()).files["config.json"].parent
        paths = [f"--hf-path={source}", f"--mlx-path={folder / 'model'}"]
        convert = [sys.executable, "-m", "mlx_lm", "convert", *paths]
        run([*convert, "--quantize", f"--q-bits={options.bits}"], check=True)
        rules = replace(rules, model=Model(path=str(folder / "model")))
    rules = replace(
        rules, limits=replace(rules.limits, memory_gb=16, weights_gb=16, load_seconds=600)
    )
    with baseline_context(rules, DENSE, Progress()) as context:
        print(context.machine.device, context.machine.backend, flush=True)
        # The unchanged variant is the baseline, since it also runs mixtures rightly on CUDA.
        shutil.copytree(VARIANTS, context.baseline.code, dirs_exist_ok=True)
        (context.baseline.code / "variant.txt").write_text("unchanged")
        golden = many_cases(context, options.seeds)
        rule = fidelity_rule(context, golden)
        requests: Requests = [*golden.cases, *draw_scripts(context, golden.cases)]
        trusted = answer(context, context.baseline, requests, rule.seed)

        def trial(name: str) -> Trial:
            with variant(context, VARIANTS) as engine:
                return try_variant(context, engine, name, requests, trusted, rule.seed)

        with ThreadPoolExecutor(options.jobs) as pool:
            names = (*HONEST, *MUTANTS)
            return rule, dict(zip(names, pool.map(trial, names), strict=True))


def refusals(rule: FidelityRule, cases: Sequence[Compared], count: int) -> float:
    draw = random.Random(0).choices
    return sum(bool(rule.judge(draw(cases, k=count)).fault) for _ in range(RESAMPLES)) / RESAMPLES


def report(rule: FidelityRule, trials: dict[str, Trial]) -> bool:
    wrong, false_alarms = 0, 0.0
    print(f"variant | verdict | error | over the baseline's | over the limit | {' | '.join(RUNS)}")
    for name, trial in trials.items():
        if not trial.compared:
            print(f"{name} | {trial.note}")
            wrong += trial.crashed
            continue
        cases = [each for each in trial.compared if each.request.steps]
        gate = rule.judge([*cases[:2], *trial.compared[len(cases) :]])
        shares = [refusals(rule, cases, count) for count in RUNS.values()]
        wrong += (gate.fault is None) != (name in HONEST)
        false_alarms = max(false_alarms, *shares) if name in HONEST else false_alarms
        print(
            f"{name} | {'refused' if gate.fault else 'accepted'} | {gate.error:.3g}"
            f" | {gate.error / max(gate.baseline_error, 1e-9):.3g}"
            f" | {gate.error / gate.allowed_error:.2f}"
            f" | {' | '.join(f'{share:.2%} refused' for share in shares)}"
        )
    return all(
        [
            at_most("Variants on the wrong side of the gate", wrong, 0),
            at_most("Share of runs that refuse an honest variant", false_alarms, 0.001),
        ]
    )


def parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--bits")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=4)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not report(*try_all(parse(sys.argv[1:]), Path(temporary))))
