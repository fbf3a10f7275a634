import pytest
from msgspec.structs import replace

from mlx_referee.compare.comment import publish
from mlx_referee.formats.comparison import CheckFinding
from mlx_referee.progress import Progress
from mlx_referee.services import github as service
from support.comparing import COMMIT, comparison_of, model_record
from support.comparison_artifacts import archive
from support.github import BOT, MAIN, TOKEN

LABEL = "referee:accept-change"
OTHER = "d" * 40


def at(minute):
    return f"2026-01-01T00:{minute:02}:00Z"


def record(*verdicts, model="one"):
    findings = tuple(
        CheckFinding(check=f"check-{number}", verdict=verdict, cases=1)
        for number, verdict in enumerate(verdicts)
    )
    return replace(model_record({"chat": [0.999, 1.001, 0.998, 1.002]}, model), findings=findings)


class Scene:
    """Each method does what GitHub would start, and returns the status that then stands."""

    def __init__(self, github):
        self.github = github
        github.add_pull(7, COMMIT)

    def comment(self, run):
        publish(run, "compare.yml", BOT, Progress())
        states = [state for _, name, state in self.github.statuses if name == "referee/compare"]
        return states[-1] if states else None

    def compare(self, minute, *parts, **fields):
        parts = parts or [comparison_of(record("changed"))]
        archives = {f"compare-{number}-1": archive(part) for number, part in enumerate(parts)}
        self.run = self.github.add_comparison(COMMIT, archives, created_at=at(minute), **fields)
        return self.comment(self.run)

    def label(self, minute, pull=7, name=LABEL):
        self.github.add_label(pull, name, at(minute))
        return self._label_run()

    def unlabel(self, minute):
        self.github.remove_label(7, LABEL, at(minute))
        return self._label_run()

    def force_push(self, minute, commit):
        self.github.add_event(7, "head_ref_force_pushed", at(minute), commit_id=commit)

    def _label_run(self):
        path = ".github/workflows/compare-label.yml"
        return self.comment(self.github.add_preview(COMMIT, None, path=path))

    @property
    def body(self):
        (body,) = self.github.bodies()
        return body


@pytest.fixture
def scene(github, monkeypatch):
    for name, value in {**github.env, "GITHUB_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # PyGithub waits between writes
    return Scene(github)


def test_the_status_follows_the_label_with_no_new_comparison(scene):
    assert scene.compare(1) == "failure"
    assert f"by adding the label `{LABEL}`" in scene.body
    assert scene.label(2, name="bug") == "failure"
    assert scene.label(3) == "success"
    assert "accepts the change in this commit" in scene.body
    assert scene.unlabel(4) == "failure"


def test_an_artifact_cannot_accept_its_own_change(scene):
    accepted = comparison_of(record("changed"), accept_change=True)
    assert accepted.status == "passed"
    assert scene.compare(1, accepted) == "failure"


def test_a_check_of_an_engine_against_itself_is_no_result(scene):
    assert scene.compare(1, comparison_of(record("passed"), self_check=True)) == "error"


def test_the_label_is_neither_offered_nor_of_use_for_a_fault(scene):
    assert scene.compare(1, comparison_of(record("changed", "failed"))) == "failure"
    assert "by adding the label" not in scene.body
    assert scene.label(2) == "failure"


def test_the_label_does_not_make_up_for_a_missing_model(scene):
    scene.compare(1, conclusion="failure")
    assert scene.label(2) == "error"


def test_a_label_from_before_a_push_has_to_be_put_on_again(scene):
    assert scene.label(1) is None
    assert scene.compare(2) == "failure"
    assert "take it off and put it on again" in scene.body
    scene.unlabel(3)
    assert scene.label(4) == "success"


def test_a_label_put_on_during_the_comparison_counts_even_if_that_is_run_again(scene):
    scene.github.add_label(7, LABEL, at(2))
    assert scene.compare(1) == "success"
    scene.github.run_again(scene.run, None, run_started_at=at(9))
    assert scene.comment(scene.run) == "success"


def test_reopening_voids_the_label_and_the_earlier_run_cannot_bring_it_back(scene):
    scene.compare(1)
    earlier = scene.run
    scene.label(2)
    assert scene.compare(3) == "failure"
    assert scene.comment(earlier) == "failure"


@pytest.mark.parametrize(
    ("minute", "commit", "state"),
    [
        (1, None, "success"),
        (3, COMMIT, "success"),
        (3, OTHER, "failure"),
        (7, COMMIT, "failure"),
    ],
    ids=["that began the run", "back before the label", "away before the label", "back after it"],
)
def test_an_old_run_is_accepted_only_if_its_commit_was_the_head_when_labelled(
    scene, minute, commit, state
):
    scene.force_push(minute, commit)
    scene.github.add_label(7, LABEL, at(5))
    assert scene.compare(1) == state


def test_a_label_on_a_later_commit_does_not_pass_an_earlier_one(scene):
    scene.github.add_pull(7, OTHER)
    scene.github.add_label(7, LABEL, at(5))
    assert scene.compare(1) == "failure"


def test_a_push_cannot_be_hidden_behind_a_flood_of_events(scene, monkeypatch):
    monkeypatch.setattr(service, "MAX_PAGES", 1)
    scene.github.add_label(7, LABEL, at(2))
    for _ in range(100):
        scene.github.add_event(7, "renamed", at(3))
    scene.force_push(4, COMMIT)
    assert scene.compare(1) == "failure"


def test_a_label_counts_only_for_its_own_pull_request(scene):
    scene.github.add_pull(8, COMMIT, base={"ref": "release", "sha": MAIN})
    scene.compare(1, display_title="referee compare: #7 into main")
    scene.compare(2, display_title="referee compare: #8 into release")
    assert scene.label(3, pull=8) == "failure"
    assert (COMMIT, "referee/compare/release", "success") in scene.github.statuses


def test_the_label_reaches_a_result_that_a_later_dead_run_has_left_standing(scene):
    scene.compare(1)
    scene.comment(scene.github.add_comparison(COMMIT, {}, conclusion="cancelled"))
    assert scene.label(3) == "success"


def test_removing_the_label_ends_a_pass_whose_artifacts_have_expired(scene):
    scene.compare(1)
    scene.label(2)
    scene.github.other_artifacts.clear()
    assert scene.unlabel(3) == "error"
    assert "have expired" in scene.body


def test_a_label_that_is_removed_while_the_comment_is_written_leaves_no_pass(scene):
    def remove_it_meanwhile(request, answer):
        if request.method == "POST" and scene.github.pulls[7]["labels"]:
            scene.github.remove_label(7, LABEL, at(3))
        return answer()

    scene.github.add_label(7, LABEL, at(2))
    scene.github.intercept = remove_it_meanwhile
    assert scene.compare(1) == "failure"


@pytest.mark.parametrize("verdicts", [("failed", "changed"), ("changed", "failed")])
def test_of_two_records_of_one_miniature_the_worse_stands(scene, verdicts):
    scene.github.add_label(7, LABEL, at(2))
    parts = [comparison_of(record(verdict, model="mini:llama")) for verdict in verdicts]
    assert scene.compare(1, *parts) == "failure"
    assert scene.body.count(": `mini:llama`\n") == 1


def test_sixteen_named_models_fit_beside_those_that_changed(scene):
    changed = comparison_of(*(record("passed", model=f"mini:{n}") for n in range(8)))
    named = [comparison_of(record("passed", model=f"a/{n}")) for n in range(16)]
    assert scene.compare(1, changed, *named) == "success"
