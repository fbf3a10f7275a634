import shutil

import msgspec
import pytest

from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import DocumentError
from mlx_referee.formats.challenge import Challenge, read_challenge, read_challenge_to_run
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.unused_keys import UNUSED_KEYS, written_keys
from mlx_referee.storage.bundled import EXAMPLES
from support.challenges import ROOT, referee

WRITTEN_BY_INIT = [
    *EXAMPLES.glob("*/challenge.toml"),
    *(ROOT / "tests/releases").glob("*/*/challenge.toml"),
]


def example_with(folder, example, **changes):
    shutil.copy(EXAMPLES / example / "challenge.toml", folder)
    update_settings(folder, **changes)
    return folder


def faults_of(folder):
    with pytest.raises(DocumentError) as raised:
        read_challenge_to_run(folder)
    return raised.value.faults


@pytest.mark.parametrize(
    ("example", "key", "value", "remedy"),
    [
        ("generate", "score.decode_floor", 0.95, "each scenario's floor"),
        ("generate", "score.decode_weight", 0.5, "each scenario's weight"),
        ("generate", "workload.prompt_tokens", 512, "each scenario's prompt_tokens"),
        ("generate", "official.prefills", 8, "each scenario's repeats"),
        ("generate", "preview.decode_tokens", 8, "each scenario's output_tokens"),
        ("generate", "fidelity.tolerance", 0.5, "fidelity.budget"),
        ("generate", "draft.max_draft_tokens", 4, "Remove it."),
        ("dense", "draft.floor", 9, "score.decode_floor"),
        ("dense", "review.max_tau_ratio", 2, "Remove it."),
        ("draft", "workload.prompt_tokens", 64, "draft.prompt_tokens"),
        ("draft", "quick.sessions", 2, "draft.quick_conversations"),
        ("draft", "score.plausible_up_to", 3, "draft.plausible_up_to"),
        ("draft", "semantic.required", True, "Remove it."),
        ("draft", "fidelity.budget", 1.05, "Remove it."),
    ],
)
def test_a_key_that_does_nothing_is_named_with_its_remedy(tmp_path, example, key, value, remedy):
    table, name = key.split(".")
    (fault,) = faults_of(example_with(tmp_path, example, **{table: {name: value}}))
    assert fault.startswith(f"{key}: does nothing on the ")
    assert remedy in fault


def test_every_such_key_is_named_at_once_and_so_is_an_empty_table(tmp_path):
    example_with(
        tmp_path, "generate", score={"Decode_Floor": 2}, official={"prefills": 4}, draft={}
    )
    named = {fault.partition(":")[0] for fault in faults_of(tmp_path)}
    assert named == {"score.decode_floor", "official.prefills", "draft"}


@pytest.mark.parametrize(
    ("example", "changes"),
    [
        ("generate", {"workload": {"chunk_tokens": 64}, "fidelity": {"gpu_tolerance": 0.5}}),
        ("generate", {"review": {"rules": ["No table of answers."], "turns": 9}}),
        ("draft", {"workload": {"chunk_tokens": 64}, "limits": {"load_seconds": 9}}),
    ],
)
def test_a_key_that_the_track_reads_is_kept(tmp_path, example, changes):
    folder = example_with(tmp_path, example, **changes)
    assert read_challenge_to_run(folder) == read_challenge(folder)


def test_every_listed_key_exists():
    data = msgspec.to_builtins(read_challenge(EXAMPLES / "dense"))
    known = {*written_keys(data), *Challenge.__struct_fields__}
    assert {key for keys in UNUSED_KEYS.values() for key in keys} <= known


@pytest.mark.parametrize("file", WRITTEN_BY_INIT, ids=lambda file: "-".join(file.parts[-3:-1]))
def test_what_init_wrote_still_runs_under_the_same_digest(file):
    to_run = read_challenge_to_run(file.parent)
    assert document_digest(to_run) == document_digest(read_challenge(file.parent))


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--quick"],
        ["check"],
        ["golden"],
        ["prepare"],
        ["calibrate"],
        ["mutants"],
        ["upgrade"],
        ["review", "--out", "review"],
        ["private", "--private", "store", "--check"],
    ],
    ids=lambda command: command[0],
)
def test_no_command_runs_checks_or_prepares_such_a_challenge(tmp_path, command):
    example_with(tmp_path, "generate", score={"decode_floor": 0.95})
    result = referee(command[0], tmp_path, *command[1:], expect=2, cwd=tmp_path)
    assert "score.decode_floor: does nothing on the generate track" in result.stderr


def test_a_stored_run_outlasts_such_a_key_in_its_challenge(tmp_path):
    contest = shutil.copytree(ROOT / "tests/releases/1", tmp_path / "contest")
    challenge = contest / "speed"
    run = contest / "runs/speed-passed"
    update_settings(challenge, draft={"floor": 1.0})
    assert faults_of(challenge)[0].startswith("draft.floor: does nothing")
    assert validate(run, challenge, private=str(contest / "store")).faults == []
    referee("comment", challenge, "--from", run, expect=0)
    shown = referee("board", "show", challenge, "--data", contest / "board", expect=0)
    assert "speed-passed" in shown.stdout


@pytest.mark.parametrize(
    ("example", "flag"), [("draft", "--cases"), ("draft", "--seed"), ("generate", "--seed")]
)
def test_a_flag_of_golden_that_does_nothing_on_the_track_is_refused(tmp_path, example, flag):
    result = referee("golden", example_with(tmp_path, example), flag, 2, expect=2)
    assert "--cases and --seed: apply only to" in result.stderr
