"""What the commands do differently on each track."""

from pathlib import Path

import pytest

from mlx_referee.contest.commands import golden, private
from mlx_referee.contest.commands.init import init
from mlx_referee.contest.commands.options import InitOptions, RecordOptions
from mlx_referee.contest.commands.workflows import Hosting
from mlx_referee.contest.tracks import timed_track
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES

UNREAD = Path("no such file")


def hosting(shards=1):
    return Hosting("./referee", "self-hosted", "self-hosted", shards=shards)


def golden_inputs(example, **flags):
    source = EXAMPLES / example
    return golden.read_inputs(read_challenge(source), source, RecordOptions(**flags))


@pytest.mark.parametrize(
    ("example", "flags", "message"),
    [
        ("draft", {"upgrade": UNREAD}, "the draft track has no use"),
        ("draft", {"questions": UNREAD}, "the draft track has no use"),
        ("draft", {"seed": 0}, "--cases and --seed"),
        ("generate", {"texts": [UNREAD]}, "has no golden"),
        ("generate", {"upgrade": UNREAD}, "has no golden"),
        ("generate", {"out": UNREAD}, "has no golden"),
        ("generate", {"cases": 2}, "--cases and --seed"),
        ("dense", {"upgrade": UNREAD, "cases": 2}, "--cases and --seed"),
    ],
)
def test_golden_refuses_a_flag_that_does_nothing_before_it_reads_a_file(example, flags, message):
    with pytest.raises(UsageError, match=message):
        golden_inputs(example, **flags)


@pytest.mark.parametrize(
    ("example", "gives_a_golden", "asks_questions"),
    [("dense", True, True), ("generate", False, True), ("draft", True, False)],
)
def test_each_track_records_what_its_runs_need(example, gives_a_golden, asks_questions):
    inputs = golden_inputs(example)
    assert inputs.give_a_golden == gives_a_golden
    assert bool(inputs.questions) == asks_questions


def test_a_drafters_hidden_data_takes_no_questions():
    with pytest.raises(UsageError, match="asks none"):
        private.read_sources(EXAMPLES / "draft", [UNREAD], UNREAD)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ("dense", {"hosting": hosting(shards=9)}, "--shards: 8 sessions make at most 8 shards"),
        ("draft", {"hosting": hosting(shards=2)}, "--shards: the draft track has no sessions"),
    ],
)
def test_init_refuses_what_the_track_cannot_do(tmp_path, example, options, message):
    with pytest.raises(UsageError, match=message):
        init(InitOptions(tmp_path / "new", example=example, **options), Progress())
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("example", "claude", "material"),
    [("dense", "judge", "TEXTS --questions FILE"), ("draft", "review", "CONVERSATIONS")],
)
def test_the_next_steps_are_those_of_the_track(tmp_path, example, claude, material):
    steps = init(InitOptions(tmp_path, hosting(), example=example), Progress())
    assert f"for the {claude}, ANTHROPIC_API_KEY" in steps
    assert f"--texts {material}\n" in steps


def test_a_command_that_needs_a_runtime_refuses_the_draft_track():
    with pytest.raises(UsageError, match="`referee calibrate` is for the speed track and"):
        timed_track(read_challenge(EXAMPLES / "draft"), "calibrate")
