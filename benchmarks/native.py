"""How much faster than the dense example's baseline the entry in C is, on the CPU.

It is a whole `referee run --quick`, so the entry is built in the sandbox and passes the gates.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import DENSE, REFEREE, ROOT, at_least
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import SCORE_FILE
from mlx_referee.formats.score import Score

ENTRY = ROOT / "fixtures/submissions/native-c"


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        challenge = Path(shutil.copytree(DENSE, Path(folder, "dense")))
        update_settings(challenge, worker={"device": "cpu", "toolchains": ["cc"]})
        subprocess.run([REFEREE, "run", challenge, "--quick", "--submission", ENTRY])
        score = read_document(Score, challenge / "results" / SCORE_FILE)
    if score.score_ci95 is None:
        return False
    low, _ = score.score_ci95
    return at_least("The low end of the score's interval", low, 1)


if __name__ == "__main__":
    sys.exit(not main())
