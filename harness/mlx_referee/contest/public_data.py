"""A challenge's public golden and questions, checked against its rules and its model."""

from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.track import AnyGolden
from mlx_referee.errors import DocumentError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_QUESTIONS, Challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.questions import QuestionSet, question_faults


@dataclass(frozen=True)
class PublicData:
    source: Path
    golden: AnyGolden
    questions: QuestionSet | None

    def check_model(self, sha256: str, vocabulary: int | None) -> None:
        for name, document in ((PUBLIC_GOLDEN, self.golden), (PUBLIC_QUESTIONS, self.questions)):
            if document is not None and document.model_sha256 != sha256:
                fault = "model_sha256: belongs to another model than the challenge's."
                _refuse(self.source / name, [fault])
        for number, largest in enumerate(max(case.tokens) for case in self.golden.cases):
            if vocabulary is not None and largest >= vocabulary:
                fault = (
                    f"cases[{number}]: has a token beyond the model's vocabulary of {vocabulary}."
                )
                _refuse(self.source / PUBLIC_GOLDEN, [fault])


def read_public_data(challenge: Challenge, source: Path) -> PublicData:
    track, path = track_of(challenge), source / PUBLIC_QUESTIONS
    golden = track.traits.read_golden(source / PUBLIC_GOLDEN)
    _refuse(source / PUBLIC_GOLDEN, track.data_faults(challenge, golden, None))
    if not track_of(challenge).traits.timed or not path.exists():
        return PublicData(source, golden, None)
    try:
        questions = read_document(QuestionSet, path)
    except DocumentError as error:
        raise DocumentError(path, error.faults[0], "Calibrate it with `referee golden`.") from None
    _refuse(path, question_faults(questions, challenge.workload.question_tokens))
    return PublicData(source, golden, questions)


def _refuse(path: Path, faults: list[str]) -> None:
    if faults:
        raise DocumentError(
            path, *(f"{fault} Remake it with `referee golden`." for fault in faults)
        )
