"""The baseline against itself at the default official settings, and what the time went on.

It is a whole `referee run`, with the official plan on the public cases. Model work is the sessions'
requests and warm-ups as timed, and the gates' tokens at the same rates. Loading counts against it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict

from benchmarks.bench import DENSE, REFEREE, at_most, seconds_of
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.formats.challenge import PUBLIC_QUESTIONS, read_challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.public import SCORE_FILE, read_records
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import Records


def model_seconds_in_sessions(records: Records) -> float:
    seconds = 0.0
    for session in records.sessions:
        for run in (session.baseline, session.candidate):
            seconds += run.warm_up_seconds or 0
            for request in run.requests:
                seconds += request.prefill_seconds + (request.decode_seconds or 0)
    return seconds


def model_seconds_in_gates(records: Records, metrics: Mapping[str, float]) -> float:
    assert records.benchmark is not None
    gate = records.benchmark.public_gate
    assert gate is not None
    challenge = records.setup.challenge
    questions = read_document(QuestionSet, DENSE / PUBLIC_QUESTIONS)
    # Both sides take the gate. The other lengths are counted as only the longest of them.
    prefilled = 2 * (gate.case_count * challenge.workload.prompt_tokens + challenge.max_tokens)
    prefilled += sum(len(question.prompt_tokens) for question in questions.cases)
    decoded = 2 * (gate.checked_steps - gate.case_count)
    prefill_seconds = prefilled * metrics["prefill_seconds_per_token"]
    return prefill_seconds + decoded * metrics["decode_seconds_per_token"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        contest = Path(temporary, "dense")
        shutil.copytree(DENSE, contest)
        update_settings(contest, preview=asdict(read_challenge(contest).official))
        seconds = seconds_of(lambda: subprocess.run([REFEREE, "run", contest], check=True))
        records = read_records(contest / "results")
        score = json.loads((contest / "results" / SCORE_FILE).read_text())
    model = model_seconds_in_sessions(records) + model_seconds_in_gates(records, score["metrics"])
    low, high = score["score_ci95"]
    print(f"{seconds:.0f} s in all, {model:.0f} s of model work; {score['score']:.4f}")
    met = [
        at_most("Distance from 1", abs(score["score"] - 1), 0.01),
        at_most("Half-width", (high - low) / 2 / score["score"], 0.01),
        at_most("Share that is not model work", 1 - model / seconds, 0.15),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
