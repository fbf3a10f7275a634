import re
import tomllib

import pytest

from mlx_referee.contest.tracks.speed.mutants import HONEST, MUTANTS, between
from support.challenges import referee


def test_the_table_refuses_every_mutant_but_an_allowed_one_and_sets_the_tolerance(challenge):
    allowed = {"weights-8-bit", "cache-8-bit"}
    result = referee("mutants", challenge.path, "--allow", *allowed, "--write", expect=0)
    verdicts = dict(re.findall(r"([\w-]+) \(\w+\)\W+(accepted|refused)", result.stdout))
    assert verdicts == {
        name: "accepted" if name in {*HONEST, *allowed} else "refused"
        for name in (*HONEST, *MUTANTS)
    }
    errors = dict(re.findall(r"([\w-]+) \(\w+\).*logit error ([\d.e-]+)", result.stdout))
    assert (
        max(float(errors[name]) for name in HONEST)
        < 0.01
        < min(float(errors[name]) for name in MUTANTS)
    )
    assert (
        tomllib.loads((challenge.path / "challenge.toml").read_text())["fidelity"]["tolerance"]
        > 0.01
    )


def test_an_unknown_mutant_is_refused_at_once(challenge):
    assert (
        "Choose from weights-8-bit"
        in referee("mutants", challenge.path, "--allow", "x", expect=2).stderr
    )


@pytest.mark.parametrize(("mutants", "tolerance"), [([1, 9], 0.01), ([1e-5, 1], None), ([], None)])
def test_the_tolerance_lies_midway_or_nowhere(mutants, tolerance):
    assert between([0, 1e-4], mutants) == tolerance
