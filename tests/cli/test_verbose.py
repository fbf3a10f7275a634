import pytest

from support import hidden
from support.challenges import referee


@pytest.mark.parametrize(
    ("before", "after", "env", "logs"),
    [
        ([], [], {}, False),
        (["--verbose"], [], {}, True),
        ([], ["--verbose"], {}, True),
        ([], [], {"RUNNER_DEBUG": "1"}, True),
    ],
)
def test_the_log_is_on_only_when_asked_for(challenge, before, after, env, logs):
    result = referee(*before, "check", challenge.path, *after, env=env, expect=0)
    assert ("Starting a submission worker" in result.stderr) == logs


def test_a_hidden_runs_log_says_nothing_of_its_data_or_of_how_far_it_got(official):
    official.on_step("print(tokens)")
    result = official.run("--private", official.store, "--verbose", quick=False, expect=0)
    assert "Starting the benchmark job" in result.stderr
    assert "worker in" not in result.stderr.partition("Starting the benchmark job")[2]
    hidden.assert_nothing_leaked(result, official.bundle)
