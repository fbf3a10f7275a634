import json
import zipfile

import pytest
import yaml
from msgspec.structs import replace

from mlx_referee.formats.comparison import ComparedSide, Trouble
from support.challenges import ROOT, git, referee
from support.comparing import COMMIT, comparison_of, model_record
from support.comparison_artifacts import archive
from support.github import MAIN, TOKEN, zipped

EQUAL, SLOWER = [0.999, 1.001, 0.998, 1.002], [0.899, 0.901, 0.898, 0.902]


def of(model, speedups=EQUAL, **fields):
    return comparison_of(model_record({"chat": speedups}, model), **fields)


@pytest.fixture
def publish(github):
    github.add_pull(7, COMMIT)

    def publish(archives, sha=COMMIT, **fields):
        run = github.add_comparison(sha, archives, **fields)
        env = {**github.env, "GITHUB_TOKEN": TOKEN}
        referee("compare-comment", "--run-id", run, env=env, expect=0)
        return github.statuses[-1][2] if github.statuses else None

    return publish


def test_the_jobs_of_a_matrix_become_one_table_and_one_status(github, publish):
    jobs = {"compare-0-1": archive(of("one")), "compare-1-1": archive(of("two", SLOWER))}
    assert publish(jobs) == "failure"
    assert github.statuses == [(COMMIT, "referee/compare", "failure")]
    assert publish(jobs | {"compare-1-2": archive(of("two"))}) == "success"
    (body,) = github.bodies()
    assert ("`one`" in body, "`two`" in body, "says the pull request" in body) == (
        True,
        True,
        False,
    )


def test_a_comment_says_what_was_not_ruled_out_and_in_which_model(github, publish):
    noisy = of("two", [0.99, 1.01, 0.995, 1.005])
    assert publish({"compare-0-1": archive(of("one")), "compare-1-1": archive(noisy)}) == "success"
    (body,) = github.bodies()
    assert "in chat with model 2 was not ruled out; `--sessions " in body
    assert "#### Model 2: `two`" in body


def test_a_status_that_cannot_hold_the_headline_ends_after_a_whole_word(github):
    github.add_pull(7, COMMIT)
    noisy = model_record(dict.fromkeys(("chat", "long"), (0.99, 1.01, 0.995, 1.005)))
    run = github.add_comparison(COMMIT, {"compare-0-1": archive(comparison_of(noisy))})
    env = {**github.env, "GITHUB_TOKEN": TOKEN}
    log = referee("compare-comment", "--run-id", run, env=env, expect=0).stderr
    description = log.partition("Pull request 7: ")[2].splitlines()[0]
    assert len(description) <= 140
    assert description.endswith(" ...")
    assert description.removesuffix("...") in github.bodies()[0]


def test_an_interrupted_job_is_never_a_pass(github, publish):
    jobs = {"compare-0-1": archive(of("one")), "compare-1-1": archive(of("two", interrupted=True))}
    assert publish(jobs) == "error"
    assert "**Incomplete: the comparison was interrupted after" in github.bodies()[0]


def test_a_job_with_no_result_is_never_a_pass(github, publish):
    assert publish({"compare-0-1": archive(of("one"))}, conclusion="failure") == "error"
    assert "Incomplete: a model is missing" in github.bodies()[0]
    assert "Passed" not in github.bodies()[0]


def test_a_build_that_failed_in_one_job_fails_the_whole(publish):
    broken = comparison_of(trouble=Trouble(side="candidate", stage="build", detail="No compiler."))
    assert publish({"compare-0-1": archive(of("one")), "compare-1-1": archive(broken)}) == "failure"


@pytest.mark.parametrize(
    "archives",
    [
        [],
        [b"PK"],
        [archive(replace(of("one", SLOWER), status="passed"))],
        [archive(of("one", head=ComparedSide(given="HEAD", commit="c" * 40, engine="mlx-lm")))],
        [archive(of("one")), archive(of("one"))],
        [archive(of("one")), archive(of("two", max_slowdown=5.0))],
        [archive(of("one")), archive(of("two", rule_version=1))],
    ],
    ids=[
        "none",
        "damaged",
        "forged",
        "another commit",
        "one model twice",
        "other terms",
        "another rule",
    ],
)
def test_artifacts_that_cannot_be_believed_give_no_result(github, publish, archives):
    assert publish({f"compare-{n}-1": each for n, each in enumerate(archives)}) == "error"
    assert "**No result.**" in github.bodies()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"also": ["../compare.json"]}, "leads out of its folder"),
        ({"compression": zipfile.ZIP_BZIP2}, "cannot be bounded"),
    ],
)
def test_a_hostile_archive_gives_no_result_though_its_comparison_is_sound(
    github, publish, options, message
):
    assert publish({"compare-0-1": archive(of("one"), **options)}) == "error"
    assert message in github.bodies()[0]


def test_a_workflow_may_upload_more_files_beside_the_report(publish):
    assert publish({"compare-0-1": archive(of("one"), also=["logs/build.txt"])}) == "success"


def test_a_locked_pull_request_does_not_keep_another_from_its_comment(github):
    github.add_pull(7, COMMIT)
    github.add_pull(8, COMMIT, base={"ref": "release", "sha": MAIN})
    github.locked.add(7)
    run = github.add_comparison(COMMIT, {"compare-0-1": archive(of("one", SLOWER))})
    referee("compare-comment", "--run-id", run, env={**github.env, "GITHUB_TOKEN": TOKEN}, expect=3)
    assert "Failed" in github.bodies(8)[0]
    assert states(github) == {"referee/compare": "failure", "referee/compare/release": "failure"}


def test_another_workflow_or_an_older_push_gets_no_comment(github, publish):
    jobs = {"compare-0-1": archive(of("one"))}
    assert publish(jobs, path=".github/workflows/other.yml") is None
    github.add_pull(7, "d" * 40)
    assert (publish(jobs), github.bodies()) == ("success", [])


@pytest.mark.parametrize("model", ["${{ secrets.KEY }}", "two words", "a\nb"])
def test_no_value_can_become_code_in_a_workflow(model, tmp_path):
    git(tmp_path, "init", "--quiet")
    assert (
        "only letters" in referee("compare-workflows", tmp_path, "--model", model, expect=2).stderr
    )
    assert not (tmp_path / ".github").exists()


def test_a_workflow_of_the_same_name_is_not_overwritten(tmp_path):
    git(tmp_path, "init", "--quiet")
    (other := tmp_path / ".github/workflows/compare.yml").parent.mkdir(parents=True)
    other.write_text("name: mine")
    assert "Rename it" in referee("compare-workflows", tmp_path, "--model", "a/b", expect=2).stderr
    assert other.read_text() == "name: mine"


RELEASE, PARTED = "e" * 40, "f" * 40


def against(tip, speedups=EQUAL, parted=None):
    """The artifacts of a run whose BASE is the action's default, for a target at `tip`."""
    base = ComparedSide(given=f"{tip}...{COMMIT}", commit=parted or tip, engine="mlx-lm")
    return {"compare-0-1": archive(of("one", speedups, base=base))}


def test_a_pull_request_into_another_branch_gets_a_status_of_its_own(github, publish):
    github.add_pull(7, COMMIT, base={"ref": "release/1.x", "sha": RELEASE})
    publish(against(RELEASE, SLOWER))
    assert github.statuses == [(COMMIT, "referee/compare/release/1.x", "failure")]
    assert "Failed: HEAD is slower" in github.bodies()[0]


def test_a_pass_against_another_branch_never_turns_the_default_green(github, publish):
    github.add_pull(6, COMMIT, base={"ref": "release", "sha": RELEASE})
    publish(against(MAIN, SLOWER))
    publish(against(RELEASE))
    assert github.statuses == [
        (COMMIT, "referee/compare", "failure"),
        (COMMIT, "referee/compare/release", "success"),
    ]
    assert "Failed" in github.bodies(7)[0]
    assert "Passed" in github.bodies(6)[0]


def test_a_run_from_before_the_target_was_changed_is_no_result(github, publish):
    assert publish(against(RELEASE)) == "error"
    assert "another branch than this pull request's target" in github.bodies()[0]


def test_a_target_that_has_moved_on_keeps_its_result(github, publish):
    github.merge_bases[MAIN] = PARTED
    publish(against("c" * 40, parted=PARTED))
    assert github.statuses == [(COMMIT, "referee/compare", "success")]


def with_base(given, speedups=EQUAL):
    """The artifacts of a run whose workflow has a BASE of its own."""
    base = ComparedSide(given=given, commit=PARTED, engine="mlx-lm")
    return {"compare-0-1": archive(of("one", speedups, base=base))}


def states(github):
    return {context: state for _, context, state in github.statuses}


def test_targets_with_one_fork_point_keep_their_own_results(github, publish):
    github.add_pull(8, COMMIT, base={"ref": "release", "sha": RELEASE})
    github.merge_bases |= {MAIN: PARTED, RELEASE: PARTED}
    publish(against(MAIN, SLOWER, PARTED))
    publish(against(RELEASE, EQUAL, PARTED))
    assert states(github) == {"referee/compare": "failure", "referee/compare/release": "success"}
    assert "Failed" in github.bodies(7)[0]


def test_a_run_for_an_earlier_target_with_the_same_fork_point_is_no_result(github, publish):
    github.merge_bases |= {MAIN: PARTED, RELEASE: PARTED}
    assert publish(against(RELEASE, EQUAL, PARTED)) == "error"


@pytest.mark.parametrize("given", ["origin/main", f"{MAIN}...{COMMIT}"], ids=["own", "same tip"])
def test_a_pass_that_may_be_another_targets_never_turns_the_default_green(github, publish, given):
    github.add_pull(8, COMMIT, state="closed", base={"ref": "release", "sha": MAIN})
    assert publish(with_base(given)) == "error"
    assert "does not say which it was for" in github.bodies(7)[0]


def test_a_failure_stands_against_a_pass_that_may_be_another_targets(github, publish):
    github.add_pull(8, COMMIT, base={"ref": "release", "sha": RELEASE})
    publish(with_base("v2.0", SLOWER))
    publish(with_base("v1.0"))
    assert states(github) == {"referee/compare": "failure", "referee/compare/release": "success"}
    assert "Failed" in github.bodies(7)[0]


def test_a_single_pull_request_may_have_a_base_of_the_workflows_own(publish):
    assert publish(with_base("v1.0")) == "success"


def test_the_generated_workflows_title_says_which_target_a_run_was_for(github, publish, tmp_path):
    git(tmp_path, "init", "--quiet")
    referee("compare-workflows", tmp_path, "--model=a/b", f"--actions=a/b@{MAIN}", expect=0)
    workflow = yaml.safe_load((tmp_path / ".github/workflows/compare.yml").read_text())

    def title(number, branch):
        text = workflow["run-name"].replace("${{ github.base_ref }}", branch)
        return text.replace("${{ github.event.pull_request.number }}", str(number))

    assert publish(with_base("v1.0"), display_title=title(7, "earlier-target")) == "error"
    github.add_pull(8, COMMIT, base={"ref": "release", "sha": MAIN})
    publish(with_base("v2.0"), display_title=title(7, "main"))
    publish(with_base("v1.0", SLOWER), display_title=title(8, "release"))
    assert states(github) == {"referee/compare": "success", "referee/compare/release": "failure"}


def test_branches_with_names_that_no_status_can_hold_still_get_one_each(github, publish):
    for number, name in enumerate(["x" * 250, "x" * 251, "fix-🐛", "fix-🚀"], start=7):
        github.add_pull(number, COMMIT, base={"ref": name, "sha": RELEASE})
    publish(against(RELEASE))
    contexts = {context for _, context, _ in github.statuses}
    assert len(contexts) == 4
    assert all(each.isascii() and each.startswith("referee/compare/") for each in contexts)


@pytest.mark.parametrize(("name", "state"), [("passed", "success"), ("failed", "failure")])
def test_an_earlier_releases_artifact_keeps_its_verdict(github, publish, tmp_path, name, state):
    stored = json.loads((ROOT / f"tests/releases/2/comparisons/{name}/compare.json").read_text())
    stored["head"]["commit"] = COMMIT
    (tmp_path / "report").mkdir()
    (tmp_path / "report/compare.json").write_text(json.dumps(stored))
    assert publish({"compare-0-1": zipped(tmp_path / "report")}) == state


def written_job(folder, *flags):
    git(folder, "init", "--quiet")
    referee("compare-workflows", folder, f"--actions=a/b@{MAIN}", *flags, expect=0)
    job = yaml.safe_load((folder / ".github/workflows/compare.yml").read_text())["jobs"]["compare"]
    return job["strategy"]["matrix"]["include"], job["steps"][1]["with"]


def test_what_has_changed_is_compared_by_default_with_the_flags_given(tmp_path):
    flags = ("--reference=transformers", "--no-timing", "--trust-remote-code")
    matrix, inputs = written_job(tmp_path, *flags)
    assert matrix == [{"number": 0, "model": "changed"}]
    wanted = {"reference": "transformers", "no-timing": "true", "trust-remote-code": "true"}
    assert wanted.items() <= inputs.items()


def test_scenarios_are_only_for_the_models_that_are_named(tmp_path):
    matrix, inputs = written_job(tmp_path, "--model", "mini:llama", "changed", "--scenario=chat")
    jobs = [(job["model"], job["scenarios"]) for job in matrix]
    assert jobs == [("changed", ""), ("mini:llama", "chat")]
    assert inputs["scenarios"] == "${{ matrix.scenarios }}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine=."], "has no miniatures"),
        (["--engine=.", "--model", "a/b", "mini:llama"], "has no miniatures"),
        (["--scenario=chat"], "Name a --model to time"),
        (["--scenario=chat", "--no-timing", "--model=a/b"], "cannot be used together"),
        (["--model", *(f"a/{number}" for number in range(17))], "at most 16"),
        (["--model=mini:${{secrets.KEY}}"], "only letters"),
    ],
)
def test_workflows_that_could_not_work_are_not_written(tmp_path, flags, message):
    git(tmp_path, "init", "--quiet")
    assert message in referee("compare-workflows", tmp_path, *flags, expect=2).stderr
    assert not (tmp_path / ".github").exists()
