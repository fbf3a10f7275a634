"""How words become a command's arguments, and what a mistake in them says."""

import inspect
import shlex
from pathlib import Path

import pytest

from mlx_referee import __version__
from mlx_referee.cli import main
from mlx_referee.cli.command_line import CommandLine, arguments_of
from mlx_referee.cli.commands import REFEREE
from mlx_referee.cli.terminal import Terminal
from mlx_referee.contest.jobs.options import RunOptions

COMMANDS = [[name] for name in REFEREE] + [["board", name] for name in REFEREE["board"]]


def parsed(line):
    """What the command's function would be given. It is not called."""
    call = CommandLine.read(REFEREE, shlex.split(line)).bind(Terminal())
    return inspect.signature(call.func).bind(*call.args, **call.keywords).arguments


@pytest.mark.parametrize(
    "line",
    [
        "compare old new --model a b",
        "compare old new --model a --model b",
        "compare --model=a --model=b old new",
        "compare old --model a --model=b new",
        "compare --model a b -- old new",
        "compare --model a b --verbose old new",
        "--verbose compare old new --model a b",
    ],
)
def test_a_flag_with_several_values_leaves_the_operands_alone(line):
    given = parsed(line)
    assert (given["base"], given["head"], given["models"]) == ("old", "new", ["a", "b"])


@pytest.mark.parametrize("text", ["none", "null", "[1]", '{"a": 1}', "-1", "- a b", "a=b", ""])
def test_a_value_arrives_as_it_was_typed(text):
    word = shlex.quote(text)
    assert parsed(f"run --private {word}")["options"].private == text
    assert parsed(f"golden --texts {word}")["options"].texts == [Path(text)]


def test_a_value_or_an_operand_may_look_like_a_flag():
    given = parsed("board withdraw --id 1 --reason=--help -- --verbose")
    assert (given["reason"], given["source"]) == ("--help", Path("--verbose"))


def test_a_runs_flags_are_its_options_and_the_last_value_counts():
    given = parsed("setup --shard 1/4 --quick --work w --shard=2/4 --runner ' m4 ' --quick")
    assert given["options"] == RunOptions(quick=True, shard=(2, 4), runner="m4")


def test_a_repeated_list_of_texts_loses_none():
    assert parsed("private --private s --texts a --texts b")["texts"] == [Path("a"), Path("b")]


def test_every_path_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parsed("judge --work=~/run")["work"] == parsed("clean --work=~/run")["work"]
    assert parsed("judge --work=~/run")["work"] == tmp_path / "run"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "A command must come first. Choose from compare,"),
        ("board", "Choose from add, approve,"),
        ("rnu --help", "There is no command 'rnu'"),
        ("compare old --model a", "HEAD is missing. See `referee compare --help`."),
        ("board admit --ref a", "--pull-request is missing. See `referee board admit --help`."),
        ("run --quik", "Did you mean --quick?"),
        ("run --no-quick", "Unknown option"),
        ("run a b", "Too many words: 'b'"),
        ("run --out --verbose a", "--out needs a value"),
        ("run --against -x", "write --against=VALUE"),
        ("run --shard 5/4", "--shard: needs I from 1 to N"),
        ("review --ref a --work b", "--ref and --work cannot be used together"),
        ("comment", "One of --run-id, --from, --conflicts is needed"),
        ("comment --conflicts=false", "is needed"),
        ("compare a b --model c --sweep 1 x", "--sweep: must be a whole number of at least 1"),
        ("calibrate --precision nan", "a percentage above 0"),
        ("validate a --commit abc", "40 hexadecimal digits"),
        ("init a --device none", "Choose from cpu, gpu"),
        ("init a --example [bold]x[/]", "'[bold]x[/]' is an invalid choice"),
    ],
)
def test_a_mistake_is_exit_2_and_names_its_remedy(line, words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line)) == 2
    printed = capsys.readouterr()
    assert words in printed.err
    assert printed.out == ""


@pytest.mark.parametrize("names", COMMANDS, ids=" ".join)
def test_help_explains_every_operand_and_flag(names, capsys):
    assert main([*names, "--help"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"usage: referee {' '.join(names)} ")
    for argument in arguments_of(CommandLine.read(REFEREE, names).command):
        assert f"\n  {argument.name}" in text
        assert argument.parameter.help


def test_help_gives_choices_exclusions_and_a_default_as_it_is_typed(capsys):
    main(["compare", "-h"])
    main(["profile", "-h"])
    text = " ".join(capsys.readouterr().out.split())
    assert "by more than this (default: 1)" in text
    assert "[chat, edit, long, batch, turns, deep, load]" in text
    assert "Give at most one of --out, --exec." in text


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"referee {__version__}\n"
