import math
import re
import tomllib
from xml.etree import ElementTree

import numpy as np
import pytest

from mlx_referee.measure.sample_size import SessionNoise
from mlx_referee.stats import paired_estimate
from support.challenges import referee


@pytest.mark.parametrize(
    ("command", "name"), [("calibrate", "calibration.svg"), ("profile", "profile.json")]
)
def test_a_file_of_the_users_at_the_default_place_is_left_alone(challenge, command, name):
    (challenge.path / name).write_text("mine")
    assert "was not written by this command" in referee(command, challenge.path, expect=2).text
    assert (challenge.path / name).read_text() == "mine"


def test_calibration_reports_plots_and_fixes_the_sessions(challenge):
    result = referee(
        "calibrate", challenge.path, "--sessions", 4, "--precision", "50%", "--write", expect=0
    )
    needed = int(re.search(r"For ±50%\W+(\d+) sessions, \d+ min", result.stdout)[1])
    settings = tomllib.loads((challenge.path / "challenge.toml").read_text())
    assert settings["official"]["sessions"] == needed
    assert re.search(r"detects a speedup of \d", result.stdout)
    assert len(ElementTree.parse(challenge.path / "calibration.svg").findall(".//{*}circle")) == 4


def test_a_mistake_shows_before_any_timing(challenge):
    for flags in (["--sessions", 5], ["--precision", "0"], ["--plot", challenge.path]):
        assert flags[0] in referee("calibrate", challenge.path, *flags, expect=2).stderr


def test_the_sessions_that_it_names_reach_the_precision_and_detect_the_speedup():
    random, reached, detected = np.random.default_rng(3), 0, 0

    def run(count, speedup=0.0):
        return np.exp(random.normal(speedup, 0.02, count) + 0.02 * (-1) ** np.arange(count))

    for _ in range(400):
        noise = SessionNoise(run(8).tolist(), 60)
        sessions = noise.sessions_for(0.01)
        estimate = paired_estimate(
            run(sessions, math.log1p(noise.detectable(sessions))), orders="ab" * (sessions // 2)
        )
        reached += (estimate.ci95[1] - estimate.ci95[0]) / 2 / estimate.ratio <= 0.01
        detected += estimate.ci95[0] > 1
    assert 0.82 <= reached / 400 <= 0.95
    assert 0.65 <= detected / 400 <= 0.85
