"""Reads a challenge's public data and its hidden bundle, and checks that they suit it."""

from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import AnyGolden
from mlx_referee.contest.tracks.track import stale_data_error
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    Challenge,
    read_challenge,
)
from mlx_referee.formats.documents import D, read_document, to_document
from mlx_referee.formats.parsing import parse_json, read_data
from mlx_referee.formats.private import BUNDLE_NAME, AnyBundle, Bundle, CorpusBundle, DraftBundle
from mlx_referee.formats.questions import QuestionSet, question_faults
from mlx_referee.services.store import fetch_pinned, is_url, open_store
from mlx_referee.storage.files import expand_home

_ANOTHER_MODEL = "model_sha256: belongs to another model than the challenge's."


@dataclass(frozen=True)
class PublicData:
    source: Path
    golden: AnyGolden
    questions: QuestionSet | None

    def check_model(self, sha256: str, vocabulary: int | None) -> None:
        documents = {PUBLIC_GOLDEN: self.golden, PUBLIC_QUESTIONS: self.questions}
        for name, document in documents.items():
            if document is not None and document.model_sha256 not in (sha256, None):
                raise stale_data_error(self.source / name, [_ANOTHER_MODEL])
        if vocabulary is None:
            return
        for number, tokens in enumerate(case.tokens for case in self.golden.cases):
            if max(tokens) >= vocabulary:
                fault = (
                    f"cases[{number}]: has a token beyond the model's vocabulary of {vocabulary}."
                )
                raise stale_data_error(self.source / PUBLIC_GOLDEN, [fault])


def read_public_data(challenge: Challenge, source: Path) -> PublicData:
    track = track_of(challenge)
    golden = track.read_golden(source / PUBLIC_GOLDEN)
    if faults := track.data_faults(challenge, golden, None):
        raise track.public_data_error(source, faults)
    questions = None
    if question_file := track.public_question_file(source):
        questions = _read_calibrated_questions(challenge, question_file)
    return PublicData(source=source, golden=golden, questions=questions)


def _read_calibrated_questions(challenge: Challenge, path: Path) -> QuestionSet:
    try:
        questions = read_document(QuestionSet, path)
    except DocumentError as error:
        raise DocumentError(path, error.faults[0], "Calibrate it with `referee golden`.") from None
    if faults := question_faults(questions, challenge.workload.question_tokens):
        raise stale_data_error(path, faults)
    return questions


def pinned_digest(challenge: Challenge, source: Path) -> str:
    if challenge.private.sha256 is None:
        raise DocumentError(
            source / FILE_NAME, "private.sha256: is missing. Make a bundle with `referee private`."
        )
    return challenge.private.sha256


def parse_private(kind: type[D], content: bytes) -> D:
    """Parse a private document. No fault quotes its content."""
    source = f"the private {kind.SCHEMA}"
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise DocumentError(source, "is not UTF-8. Make it again.") from None
    return to_document(kind, parse_json(text, source), source, quote=False)


def fetch_bundle(challenge: Challenge, location: str, pin: str) -> tuple[AnyBundle, bytes]:
    """Return the pinned bundle, and the bytes that it was read from."""
    kind = track_of(challenge).bundle_kind
    content = fetch_pinned(open_store(location), kind, pin)
    return parse_private(kind, content), content


def check_bundle(
    challenge: Challenge,
    bundle: AnyBundle,
    public: AnyGolden,
    remedy: str = "Remake it with `referee private`.",
) -> None:
    faults = track_of(challenge).data_faults(challenge, public, bundle)
    model = public.model_sha256 or challenge.model.sha256
    parts = [part for part in (bundle.golden, bundle.questions) if part is not None]
    if model is not None and any(part.model_sha256 not in (model, None) for part in parts):
        faults.append(_ANOTHER_MODEL)
    if faults:
        raise DocumentError(
            "the private bundle",
            *(f"{fault} {remedy}" for fault in faults),
        )


def bundles_at(location: str, challenge: Path | None) -> dict[str, AnyBundle]:
    """Read every bundle in a folder, or a bucket's pinned one, and return them by digest."""
    if is_url(location):
        if challenge is None:
            raise UsageError("--private with a URL needs --challenge, which pins the bundle.")
        rules = read_challenge(challenge)
        pin = pinned_digest(rules, challenge)
        bundle, _ = fetch_bundle(rules, location, pin)
        return {pin: bundle}
    path = expand_home(location)
    if path.is_file():
        files = [path]
    else:
        files = [file for file in path.glob("*") if BUNDLE_NAME.fullmatch(file.name)]
    if not files:
        raise UsageError(f"--private {path}: holds no bundle. Name the folder that has it.")
    return {file.stem: _read_any_bundle(file) for file in files}


def _read_any_bundle(path: Path) -> AnyBundle:
    """Read a bundle with no challenge at hand. Its keys show which kind it is."""
    data = read_data(path, Bundle.MAX_BYTES)
    if isinstance(data, dict) and "corpus" in data:
        return to_document(CorpusBundle, data, path, quote=False)
    if isinstance(data, dict) and "questions" not in data:
        return to_document(DraftBundle, data, path, quote=False)
    return to_document(Bundle, data, path, quote=False)
