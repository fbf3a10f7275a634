"""The contest that each release wrote still opens, runs and ranks with today's code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
import yaml

from mlx_referee.contest.data import bundles_at
from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.comparison import Comparison
from mlx_referee.formats.documents import encode, read_document
from mlx_referee.formats.faults import load_schema
from mlx_referee.formats.public import kind_of
from support.challenges import ROOT, SUBMISSIONS, ChallengeFolder, referee

RELEASES = sorted(path for path in (ROOT / "tests/releases").glob("[0-9]*/"))
RUNS = [run for release in RELEASES for run in sorted(release.glob("runs/*"))]
COMPARISONS = [each for release in RELEASES for each in sorted(release.glob("comparisons/*"))]
pytestmark = pytest.mark.xdist_group("releases")


def named(folder):
    return f"{folder.parents[1].name}/{folder.name}"


def challenge_of(run):
    return run.parents[1] / json.loads((run / "score.json").read_text())["challenge"]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def contest(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "contest"))


def tracks_in(contest):
    return [path.parent.name for path in sorted(contest.glob("*/challenge.toml"))]


def board(contest, track, action, *flags, **options):
    data = ["--data", contest / "board"]
    return referee("board", action, contest / track, *data, *flags, expect=0, **options).stdout


@pytest.mark.parametrize("run", RUNS, ids=named)
def test_a_stored_run_is_valid_against_its_challenge_and_its_bundle(run):
    validation = validate(run, challenge_of(run), private=str(run.parents[1] / "store"))
    assert validation.faults == []


@pytest.mark.parametrize("run", RUNS, ids=named)
def test_a_stored_file_fits_todays_schema_and_is_written_back_as_it_was(run):
    for path in run.iterdir():
        kind, stored = kind_of(path.name), json.loads(path.read_text())
        jsonschema.validate(stored, load_schema(kind.SCHEMA))
        assert json.loads(encode(read_document(kind, path))) == stored


def test_the_stored_bundles_are_the_pinned_ones_and_serve_their_challenges(contest):
    pins = {read_challenge(contest / track).private.sha256 for track in tracks_in(contest)}
    assert set(bundles_at(str(contest / "store"), None)) == pins
    for track in tracks_in(contest):
        referee("private", contest / track, "--private", contest / "store", "--check", expect=0)


@pytest.mark.parametrize("stored", [run for run in RUNS if "sharded" in run.name], ids=named)
def test_the_stored_shards_merge_to_the_stored_score(stored, tmp_path):
    challenge = challenge_of(stored)
    shards = [run for run in RUNS if "shard-" in run.name and challenge_of(run) == challenge]
    referee("merge", *shards, "--out", tmp_path, expect=0)
    assert validate(tmp_path, challenge).faults == []
    then, now = (json.loads((folder / "score.json").read_text()) for folder in (stored, tmp_path))
    assert now["score_ci95"] == pytest.approx(then["score_ci95"])
    assert now["scoring_version"] == then.get("scoring_version", 1)


@pytest.mark.parametrize("stored", COMPARISONS, ids=named)
def test_a_stored_comparison_is_valid_and_is_written_back_as_it_was(stored):
    referee("validate", stored, expect=0)
    content = json.loads((stored / "compare.json").read_text())
    jsonschema.validate(content, load_schema("compare"))
    assert json.loads(encode(read_document(Comparison, stored / "compare.json"))) == content


@pytest.mark.parametrize(
    ("release", "track", "season"),
    [
        ("1", "draft", 1),
        ("2", "speed", 1),
        ("2", "generate", 2),  # scoring version 3 changed a floor of the generate track
        ("2", "draft", 1),
    ],
)
@pytest.mark.usefixtures("_official")
def test_the_old_challenge_runs_on_its_old_bundle_and_joins_the_old_board(
    tmp_path, release, track, season
):
    contest = Path(shutil.copytree(ROOT / "tests/releases" / release, tmp_path / "contest"))
    assert board(contest, track, "show") == (contest / f"{track}-standings.txt").read_text()
    log = {path: path.read_bytes() for path in contest.glob("board/*/log/*")}
    old = contest / f"runs/{track}-passed"
    code = contest / "draft/submission" if track == "draft" else SUBMISSIONS / "faster"
    (shutil.copytree(code, contest / "entry") / "notes.txt").write_text("Another submission.")

    flags = ["--private", contest / "store", "--runner", "two cores", "--out", contest / "new"]
    referee("run", contest / track, "--submission", contest / "entry", *flags, expect=0)
    then, now = (json.loads((run / "score.json").read_text()) for run in (old, contest / "new"))
    for name in ("challenge", "model", "golden", "questions", "bundle", "baseline"):
        assert now["digests"][name] == then["digests"][name]

    board(contest, track, "add", "--from", contest / "new", "--author", "newcomer")
    shown = board(contest, track, "show")
    assert shown.startswith(f"Season {season}")
    assert ("newcomer" in shown, f"{track}-passed" in shown) == (True, season == 1)
    assert log == {path: path.read_bytes() for path in log}


@pytest.mark.usefixtures("_official")
def test_a_challenge_with_a_tolerance_joins_its_old_board_once_it_is_upgraded(tmp_path):
    contest = Path(shutil.copytree(ROOT / "tests/releases/1", tmp_path / "contest"))
    assert board(contest, "speed", "show") == (contest / "speed-standings.txt").read_text()
    log = {path: path.read_bytes() for path in contest.glob("board/*/log/*")}
    store = ["--private", contest / "store"]
    run = ["run", contest / "speed", *store, "--submission", SUBMISSIONS / "faster"]
    assert "`referee upgrade" in referee(*run, expect=2).stderr

    referee("upgrade", contest / "speed", *store, expect=0)
    referee(*run, "--runner", "two cores", "--out", contest / "new", expect=0)
    board(contest, "speed", "add", "--from", contest / "new", "--author", "newcomer")
    shown = board(contest, "speed", "show")
    assert shown.startswith("Season 2")
    assert "newcomer" in shown
    assert log == {path: path.read_bytes() for path in log}


def test_the_stored_workflows_use_only_actions_inputs_and_outputs_that_exist(contest):
    used = 0
    for path in contest.glob(".github/workflows/*.yml"):
        for job in yaml.safe_load(path.read_text())["jobs"].values():
            for step in (s for s in job["steps"] if "mlx-referee/" in s.get("uses", "")):
                name = step["uses"].split("@")[0].split("/")[-1]
                action = yaml.safe_load((ROOT / f"actions/{name}/action.yml").read_text())
                assert set(step.get("with", ())) <= set(action.get("inputs", ()))
                for use in json.dumps(job).split(f"steps.{step.get('id')}.outputs.")[1:]:
                    assert use.startswith(tuple(action["outputs"]))
                used += 1
    assert used > 20


class Edit(NamedTuple):
    file: str
    old: str
    new: str


LATER_RELEASE = [
    # New keys: in a record, in a list in a record, and in the challenge
    Edit("formats/records.py", "    answer_count: Count = 0\n", "    answer_count: Count = 0\n    word_count: Count = 5\n"),
    Edit("formats/timings.py", "    wall_seconds: Seconds\n", "    wall_seconds: Seconds\n    joules: Amount | None = None\n"),
    Edit("formats/challenge.py", '    season: SeasonName = ""\n', '    season: SeasonName = ""\n    pause: bool = True\n'),
    # A changed default, for a key that the stored challenges leave out
    Edit("formats/challenge.py", "    attempts: Attempts = 20\n", "    attempts: Attempts = 200\n"),
    # Renamed keys: in a list in a record, and into a new table of the challenge
    Edit("formats/timings.py", "    retained: Count\n", '    retained: Count = msgspec.field(name="held")\n'),
    Edit("formats/timings.py", "from msgspec import Meta\n", "import msgspec\nfrom msgspec import Meta\n"),
    Edit("formats/challenge.py", "    max_half_width: Positive = 0.05\n", "    noise: NoiseLimit = NoiseLimit()\n    max_half_width = property(lambda self: self.noise.half_width)\n"),
    Edit("formats/challenge.py", "class Scoring(", "class NoiseLimit(Part, frozen=True, kw_only=True):\n    half_width: Positive = 0.05\nclass Scoring("),
]  # fmt: skip
LATER_HISTORY = """
SCORING_VERSION += 1
HISTORY["answer-count"] = [(Added("word_count", 0),)]
requests = [f"{side}.requests.*" for side in ("baseline", "candidate")]
HISTORY["session"].append(tuple(Added(f"{each}.joules") for each in requests))
HISTORY["session"].append(tuple(Renamed(f"{each}.trace.chunks.*.retained", f"{each}.trace.chunks.*.held") for each in requests))
HISTORY["challenge"].append((NewDefault("board.attempts", 20), Added("board.pause", False)))
HISTORY["challenge"].append((Renamed("score.max_half_width", "score.noise.half_width"), Removed("semantic.retries", 3)))
HISTORY["judge"] = [(Removed("verdict_count", 0),)]
"""
LATER_SCORING = """
import dataclasses
from mlx_referee.formats.versions import SCORING_VERSION
RULES = {**RULES, SCORING_VERSION: lambda *given: dataclasses.replace(assess(*given), value=123.0)}
"""


def later_release(folder, history):
    """Today's source, changed as docs/architecture.md says to change it."""
    package = Path(shutil.copytree(ROOT / "harness", folder / "harness")) / "mlx_referee"
    for edit in LATER_RELEASE:
        source = (package / edit.file).read_text()
        assert source.count(edit.old) == 1
        (package / edit.file).write_text(source.replace(edit.old, edit.new))
    for name, addition in (
        ("formats/versions.py", history),
        ("contest/tracks/speed/scoring.py", LATER_SCORING),
    ):
        (package / name).write_text((package / name).read_text() + addition)
    env = {"PYTHONPATH": str(folder / "harness")}
    subprocess.run([sys.executable, "-m", "mlx_referee.formats.schemas"], env=env, check=True)
    return env


@pytest.mark.parametrize("contest", RELEASES[1:2], indirect=True)
def test_a_release_that_changes_keys_and_a_default_and_the_scoring_keeps_it_all(contest):
    env = later_release(contest / "later", LATER_HISTORY)
    for run in ("speed-passed", "speed-sharded", "draft-passed"):
        trusted = ["--challenge", challenge_of(contest / "runs" / run)]
        referee("validate", contest / "runs" / run, *trusted, env=env, expect=0)
    standings = (contest / "speed-standings.txt").read_text()
    assert board(contest, "speed", "show", env=env) == standings

    ChallengeFolder(contest / "speed").use("faster", "baseline")  # it is quicker to start
    entry = ["--submission", SUBMISSIONS / "faster", "--out", contest / "new"]
    referee("run", contest / "speed", "--quick", *entry, env=env, expect=0)
    assert json.loads((contest / "new/score.json").read_text())["score"] == 123
    rules = json.loads((contest / "new/setup.json").read_text())["challenge"]
    assert rules["board"]["attempts"] == 20
    assert "max_half_width" in rules["score"]
    assert "verdict_count" not in json.loads((contest / "new/judge.json").read_text())
    session = (contest / "new/session-000.json").read_text()
    assert '"held"' in session
    assert '"retained"' not in session


@pytest.mark.parametrize("contest", RELEASES[:1], indirect=True)
def test_the_same_changes_without_their_history_break_a_stored_run(contest):
    env = later_release(contest / "later", "")
    referee("validate", contest / "runs/speed-passed", env=env, expect=1)
