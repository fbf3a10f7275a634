"""Real libraries as the sides: mlx-lm's source and its releases, mlx itself, and transformers."""

import pytest

from support import planted, tiny
from support.comparing import compare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("long") / "model", context=2048)


def imports(result, side):
    found = result.report["models"][0]["imports"]
    return {i["module"]: (i["version"], i["own"]) for i in found if i["side"] == side}


def test_planted_faults_are_told_apart_and_found_among_commits_that_change_comments(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_COMPILE", "0")  # or each build would compile setuptools anew
    planted.make_repository(clone := tmp_path / "mlx-lm")
    commits = planted.plant(clone, "faults", {7: "no build", 9: "cache", 12: "leak"})
    checks = ("long-prompt", "batch", "saved-cache")
    flags = ("--model", "mini:llama", "--check", *checks, "--bisect")
    result = compare("main", "HEAD", *flags, out=tmp_path / "report", expect=1, cwd=clone)
    assert [result.verdicts[check] for check in checks] == ["failed", "failed", "passed"]
    for side, name in (("baseline", "base"), ("candidate", "head")):
        version, own = imports(result, side)["mlx_lm"]  # its build puts the commit in the version
        assert (result.report[name]["commit"][:7] in version, own) == (True, True)
        assert imports(result, side)["mlx"][1] is False

    found = result.report["bisection"]
    assert found["suspects"] == [{"commit": commits[9], "subject": "Change 9"}]
    findings = {commits.index(step["commit"]): step["finding"] for step in found["steps"]}
    assert (found["commits"], findings[7], findings[8]) == (16, "broken", "good")


@pytest.mark.xdist_group("torch")
def test_transformers_is_the_same_model_as_an_old_mlx_lm_on_an_older_mlx(model, tmp_path):
    flags = ("--model", model, "--head-engine", "transformers", "--scenario", "batch", "turns")
    flags += ("load", "--rate", "20", "--check", "plain-pass", "batch")
    result = compare("mlx-lm==0.30.7,mlx==0.32.4", "torch==2.13.0", *flags, out=tmp_path, expect=0)
    assert [row["same_model"] for row in result.rows.values()] == [True, True]
    assert result.checks["load-20"] == "passed"
    assert imports(result, "baseline") == {"mlx_lm": ("0.30.7", True), "mlx": ("0.32.4", True)}
    assert imports(result, "candidate")["torch"][1]
