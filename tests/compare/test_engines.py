"""Real libraries as the sides: mlx-lm's source and its releases, mlx itself, and transformers."""

import pytest
from benchmarks import planted

from support import tiny
from support.comparing import compare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("long") / "model", context=2048)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    planted.make_repository(folder := tmp_path_factory.mktemp("mlx-lm"))
    return folder


def imports(result, side):
    found = result.report["models"][0]["imports"]
    return {i["module"]: (i["version"], i["own"]) for i in found if i["side"] == side}


@pytest.mark.xdist_group("planted")
def test_a_change_to_comments_passes(clone, model, tmp_path):
    planted.plant(clone, "comments", {})
    result = compare("main", "HEAD", "--model", model, out=tmp_path, expect=0, cwd=clone)
    assert result.checks == dict.fromkeys(
        ("sampler", "chat", "long", "batch", "turns", "past-1024", "overall"), "passed"
    )
    for side, name in (("baseline", "base"), ("candidate", "head")):
        version, own = imports(result, side)["mlx_lm"]  # its build puts the commit in the version
        assert (result.report[name]["commit"][:7] in version, own) == (True, True)
    assert imports(result, "candidate")["mlx"][1] is False


@pytest.mark.xdist_group("planted")
def test_three_planted_faults_are_told_apart_and_the_first_is_found(clone, model, tmp_path):
    commits = planted.plant(clone, "faults", {7: "no build", 9: "leak", 12: "cache", 14: "sampler"})
    flags = ("--model", model, "--scenario", "chat", "batch", "--bisect")
    result = compare("main", "faults", *flags, out=tmp_path, expect=1, cwd=clone)
    assert result.checks == {"chat": "passed"} | dict.fromkeys(
        ("sampler", "batch", "past-1024", "overall"), "failed"
    )
    found = result.report["bisection"]
    assert (found["commits"], found["suspects"]) == (
        16,
        [{"commit": commits[9], "subject": "Change 9"}],
    )
    assert found["steps"][0]["finding"] == "broken"


def test_an_old_release_on_an_older_mlx_is_the_same_model_and_lacks_batches(model, tmp_path):
    flags = ("--model", model, "--scenario", "batch", "turns")
    result = compare("mlx-lm==0.26.4,mlx==0.32.4", "mlx-lm==0.32.2", *flags, out=tmp_path, expect=0)
    assert imports(result, "baseline") == {"mlx_lm": ("0.26.4", True), "mlx": ("0.32.4", True)}
    assert (result.rows["batch"]["change"], result.rows["turns"]["same_model"]) == ("skipped", True)
    assert "Skipped batch: BASE cannot do it" in result.stdout


def test_transformers_is_the_same_model_as_mlx_lm(model, tmp_path):
    flags = ("--model", model, "--head-engine", "transformers", "--scenario", "batch", "turns")
    result = compare("mlx-lm==0.32.2", "torch==2.13.0", *flags, out=tmp_path, expect=0)
    assert [row["same_model"] for row in result.rows.values()] == [True, True]
    assert imports(result, "candidate")["torch"][1]
