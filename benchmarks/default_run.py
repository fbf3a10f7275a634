"""The baseline against itself at the default official settings, and what the time went on.

It is a whole `referee run`, with the official plan on the public cases. Model work is the sessions'
requests and warm-ups as timed, and the gates' tokens at the same rates. Loading counts against it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

from msgspec.structs import asdict

from benchmarks.bench import DENSE, REFEREE, at_most
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS, read_challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.questions import QuestionSet


def main() -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(DENSE, Path(temporary, "dense")))
        update_settings(folder, preview=asdict(read_challenge(folder).official))
        began = monotonic()
        subprocess.run([REFEREE, "run", folder], check=True)
        seconds, records = monotonic() - began, read_records(folder / "results")
        score = json.loads((folder / "results" / SCORE_FILE).read_text())
    runs = [run for session in records.sessions for run in (session.baseline, session.candidate)]
    model = sum(run.warm_up_seconds for run in runs)
    model += sum(r.prefill_seconds + (r.decode_seconds or 0) for run in runs for r in run.requests)
    assert records.benchmark is not None
    assert records.benchmark.public_gate is not None
    gate, questions = (
        records.benchmark.public_gate,
        read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS),
    )
    rules = records.setup.challenge
    # Both sides take the gate. The other lengths are counted as only the longest of them.
    prefilled = 2 * (gate.case_count * rules.workload.prompt_tokens + rules.max_tokens)
    prefilled += sum(len(question.prompt_tokens) for question in questions.cases)
    model += prefilled * score["metrics"]["prefill_seconds_per_token"]
    model += (
        2 * (gate.checked_steps - gate.case_count) * score["metrics"]["decode_seconds_per_token"]
    )
    low, high = score["score_ci95"]
    print(f"{seconds:.0f} s in all, {model:.0f} s of model work; {score['score']:.4f}")
    return all(
        [
            at_most("Distance from 1", abs(score["score"] - 1), 0.01),
            at_most("Half-width", (high - low) / 2 / score["score"], 0.01),
            at_most("Share that is not model work", 1 - model / seconds, 0.15),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
