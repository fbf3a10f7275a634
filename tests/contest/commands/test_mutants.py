import re
import shutil
import subprocess
import sys

import pytest

from mlx_referee.cli import main
from mlx_referee.contest.commands import mutants
from mlx_referee.contest.tracks.runtimes.mutants import HONEST, MUTANTS, VariantTrials
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.storage.bundled import VARIANTS
from support import tiny_moe
from support.challenges import ChallengeFolder, referee
from support.warm import NO_COMPILER

ONLY_MIXTURES = {"one-flipped-expert", "expert-skipped", "smaller-top-k"}


def verdicts(text):
    return dict(re.findall(r"([\w-]+) \(\w+\)\W+(accepted|refused|does not apply|error)", text))


def expected(absent, allowed=()):
    found = {
        name: "accepted" if name in (*HONEST, *allowed) else "refused"
        for name in (*HONEST, *MUTANTS, *allowed)
    }
    return found | dict.fromkeys(absent, "does not apply")


@pytest.fixture(autouse=True)
def _compiler_for_the_compiled_variant(monkeypatch):
    def run(self, engine, name, *rest, honest=VariantTrials.run):
        with monkeypatch.context() as patch:
            if name == "compiled":
                patch.delenv(NO_COMPILER)
            return honest(self, engine, name, *rest)

    monkeypatch.setattr(VariantTrials, "run", run)


def only(monkeypatch, capsys, challenge, honest, faults, *flags):
    """Each variant costs an import of mlx-lm, so most tests try a few."""
    monkeypatch.setattr(mutants, "HONEST", ("unchanged", *honest))
    monkeypatch.setattr(mutants, "MUTANTS", faults)
    monkeypatch.setenv("COLUMNS", "300")
    return main(["mutants", str(challenge.path), *flags]), capsys.readouterr().out


def challenge_for(model, folder):
    referee("init", folder, "--model", model, "--defer", expect=0)
    (folder / "public/questions.json").unlink()
    challenge, short = ChallengeFolder(folder), {"decode_tokens": 24}
    lengths = {"prompt_tokens": 40, "chunk_tokens": 16, "question_tokens": 40}
    challenge.set(
        workload=lengths, official=short, preview=short, quick=short, worker={"threads": 1}
    )
    referee("golden", folder, expect=0)
    return challenge


def test_the_budget_refuses_every_mutant_and_no_honest_variant(challenge, monkeypatch, capsys):
    code, table = only(monkeypatch, capsys, challenge, HONEST[1:], MUTANTS)
    assert (code, verdicts(table)) == (0, expected({*ONLY_MIXTURES, "weights-fewer-bits"}))


def test_a_named_precision_is_allowed_and_the_table_shows_what_else_gets_in(
    challenge, monkeypatch, capsys
):
    faults, flags = ("cache-8-bit", "weights-4-bit"), ("--allow", "arithmetic-16-bit", "--write")
    code, table = only(monkeypatch, capsys, challenge, (), faults, *flags)
    assert verdicts(table) == {
        "unchanged": "accepted",
        "arithmetic-16-bit": "accepted",
        "cache-8-bit": "accepted",  # it is smaller than bfloat16's rounding
        "weights-4-bit": "refused",
    }
    assert code == 1
    (allowance,) = read_challenge(challenge.path).fidelity.allow
    assert allowance.name == "arithmetic-16-bit"
    challenge.on_step("logits = logits.astype(mx.bfloat16)")
    challenge.run(expect=0)


@pytest.mark.slow
def test_they_work_on_a_4_bit_model(tiny_model, tmp_path, monkeypatch, capsys):
    paths = [f"--hf-path={tiny_model}", f"--mlx-path={tmp_path / 'model'}"]
    subprocess.run([sys.executable, "-m", "mlx_lm", "convert", "-q", *paths], check=True)
    challenge = challenge_for(tmp_path / "model", tmp_path / "contest")
    honest, faults = ("fused-projections", "split-sums"), ("weights-4-bit", "weights-fewer-bits")
    code, table = only(monkeypatch, capsys, challenge, honest, faults)
    assert (code, list(verdicts(table).values())) == (
        0,
        [*["accepted"] * 3, "does not apply", "refused"],
    )


def test_they_work_on_a_mixture_of_experts(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tiny_moe, "INNER", 64)
    monkeypatch.setitem(tiny_moe.CONFIG, "intermediate_size", 64)
    model = tiny_moe.write_model(tmp_path / "model", tiny_model)
    challenge = challenge_for(model, tmp_path / "contest")
    honest, faults = ("compiled", "split-sums"), ("expert-skipped", "smaller-top-k")
    code, table = only(monkeypatch, capsys, challenge, honest, faults)
    assert (code, list(verdicts(table).values())) == (0, ["accepted"] * 3 + ["refused"] * 2)


def test_a_mutant_that_crashes_is_an_error(challenge, tmp_path, monkeypatch, capsys):
    variants = shutil.copytree(VARIANTS, tmp_path / "variants")
    with (variants / "faults.py").open("a") as source:
        source.write("\ndef layer_skipped(runtime): 1 / 0\n")
    monkeypatch.setattr(mutants, "VARIANTS", variants)
    code, table = only(monkeypatch, capsys, challenge, (), ("layer-skipped",))
    assert code == 1
    assert re.search(r"error \(crashed\): ZeroDivisionError.* failed", table)


def test_an_unknown_mutant_is_refused_at_once(challenge):
    assert (
        "Choose from weights-8-bit"
        in referee("mutants", challenge.path, "--allow", "x", expect=2).stderr
    )
