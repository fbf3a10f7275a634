import subprocess

from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock
from support.challenges import REFEREE


def test_a_second_timed_run_waits_for_the_first(challenge):
    command = [*REFEREE, "run", challenge.path, "--quick"]
    with machine_lock(Progress()):
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("Waiting for another timed run" in line for line in process.stderr)
        assert process.poll() is None
    assert "Checking against the public golden" in process.communicate()[1]
    assert process.returncode == 0
