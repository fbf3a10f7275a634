"""A closed pipe, a narrow encoding and a home that cannot be written are not the run's fault."""

import os
import re
import subprocess

import pytest

from support.challenges import REFEREE, ROOT, read_public, referee

LATIN_1 = {"PYTHONIOENCODING": "latin-1"}


def test_a_run_passes_though_its_reader_knows_only_latin_1_and_leaves_after_one_line(challenge):
    command = [*REFEREE, "run", challenge.path, "--quick"]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | LATIN_1, **pipe) as run:
        assert run.stdout.readline()
        run.stdout.close()
    assert run.returncode == 0
    assert read_public(challenge.path / "results")["score.json"]["status"] == "passed"


def test_a_character_that_the_terminal_lacks_is_a_question_mark():
    command = [*REFEREE, "comment", "--from", ROOT / "tests/formats/samples/1/quick"]
    printed = subprocess.check_output(command, env=os.environ | LATIN_1, encoding="latin-1")
    assert re.search(r"×.* \? [\d.,]+ tok/s", printed)


@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_home_that_cannot_hold_the_cache_names_the_variable_that_moves_it(tmp_path, command):
    """The home is a file, since root could write to a read-only folder."""
    home = tmp_path / "home"
    home.touch()
    env = {"HOME": str(home), "XDG_CACHE_HOME": "", "MLX_REFEREE_CACHE": ""}
    env["COLUMNS"] = "1000"  # or the length of the home's path decides where doctor's table wraps
    result = referee(command, env=env, cwd=ROOT / "fixtures/examples/dense", expect=3)
    assert "Set MLX_REFEREE_CACHE to a writable folder" in " ".join(result.text.split())
