"""The words for a verdict, the same in a terminal and in a comment."""

from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.records import SetupRecord
from mlx_referee.formats.score import LOOSENED, Row, Score
from mlx_referee.formats.types import Mode

CHANGES = {
    "faster": "It is faster than the baseline.",
    "slower": "It is slower than the baseline.",
    "unclear": "Whether it is faster is unclear: the interval includes 1.",
    None: "",
}
HOLDS = {
    "implausible": "The score is beyond what the challenge finds plausible, so it is held.",
    "awaiting_review": "The score is held until the submission has been reviewed.",
}
_NOISY = "The machine was too noisy: an official run with so wide an interval would be incomplete."
_ABOUT_QUESTIONS = (Code.FIRST_TOKEN, Code.SEMANTIC)
_EXPLAINED_BY_THEIR_DETAILS = (Code.CRASHED, Code.WRONG_TOKEN, Code.LOGIT_DRIFT)


def about(challenge: Challenge, mode: Mode) -> list[Row]:
    """Say what a score is about, with the lengths of this mode in place of the official ones."""
    if mode == "official":
        return track_of(challenge).describe(challenge)
    return _about_plan(challenge, challenge.plan(mode))


def _about_plan(challenge: Challenge, plan: Plan) -> list[Row]:
    once = replace(challenge.workload, gpu_repeats=1)
    return track_of(challenge).describe(replace(challenge, official=plan, workload=once))


def about_folder(public: Path) -> list[Row]:
    """Say what a public folder's score is about, by the rules that it was run under."""
    path = public / f"{SetupRecord.SCHEMA}.json"
    if not path.is_file():
        return []
    setup = read_document(SetupRecord, path)
    return _about_plan(setup.challenge, setup.plan)


def score_text(score: Score) -> str:
    if score.score is None or score.score_ci95 is None:
        return "none"
    low, high = score.score_ci95
    return f"{score.score:.3f} (95% interval {low:.3f} to {high:.3f})"


def change_text(score: Score) -> str:
    match = score.head_to_head
    if match is None:
        return CHANGES[score.change]
    low, high = match.ci95
    return (
        f"Head to head, it is {match.ratio:.3f} ({low:.3f} to {high:.3f}) times submission"
        f" {match.rival[:12]}. This is a confirmation, not an entry."
    )


def remedy_text(score: Score) -> str:
    """Say what to try after a failure. On hidden data, there are no details to start from."""
    if score.failure is None:
        return ""
    code = score.failure.code
    if code is Code.BELOW_FLOOR or not score.failed_on_hidden_data:
        return code.remedy
    track = track_of(score)
    sentences = []
    if code not in _EXPLAINED_BY_THEIR_DETAILS:
        sentences.append(code.remedy)
    sentences.append(track.hidden_failure_advice)
    if code in _ABOUT_QUESTIONS:
        step = "run `referee golden --questions FILE` with questions of your own"
    else:
        step = track.steps_to_use_own_texts()
    sentences.append(
        f"Hidden data gives no details. To get some, copy the challenge, {step}, and then run"
        " `referee run` there."
    )
    return " ".join(sentences)


def notices(score: Score) -> list[str]:
    sentences = []
    if score.hold:
        sentences.append(HOLDS[score.hold])
    if score.passed and score.estimates is not None and score.estimates.too_noisy:
        sentences.append(_NOISY)
    fidelity = getattr(score.metrics, "fidelity", None)  # a drafter's metrics have none
    if fidelity and fidelity.loosened:
        sentences.append(LOOSENED)
    return sentences
