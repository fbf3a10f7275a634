"""Reads a challenge's public data and its hidden bundle, and checks that they suit it."""

from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import AnyGolden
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


@dataclass(frozen=True)
class PublicData:
    source: Path
    golden: AnyGolden
    questions: QuestionSet | None

    def check_model(self, sha256: str, vocabulary: int | None) -> None:
        for name, document in ((PUBLIC_GOLDEN, self.golden), (PUBLIC_QUESTIONS, self.questions)):
            if document is not None and document.model_sha256 not in (sha256, None):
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
    if faults := track.data_faults(challenge, golden, None):
        if not track.traits.recorded:
            raise DocumentError(source / track.traits.public_texts, *faults)
        _refuse(source / PUBLIC_GOLDEN, faults)
    if not track.traits.timed or not path.exists():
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
    kind = track_of(challenge).traits.bundle_kind
    content = fetch_pinned(open_store(location), kind, pin)
    return parse_private(kind, content), content


def check_bundle(challenge: Challenge, bundle: AnyBundle, public: AnyGolden) -> None:
    faults = track_of(challenge).data_faults(challenge, public, bundle)
    model = public.model_sha256 or challenge.model.sha256
    made = [part.model_sha256 for part in (bundle.golden, bundle.questions) if part is not None]
    if model is not None and not {model, None}.issuperset(made):
        faults.append("model_sha256: belongs to another model than the challenge's.")
    if faults:
        raise DocumentError(
            "the private bundle",
            *(f"{fault} Remake it with `referee private`." for fault in faults),
        )


def bundles_at(location: str, challenge: Path | None) -> dict[str, AnyBundle]:
    """Read every bundle in a folder, or a bucket's pinned one, and return them by digest."""
    if is_url(location):
        if challenge is None:
            raise UsageError("--private with a URL needs --challenge, which pins the bundle.")
        pin = pinned_digest(rules := read_challenge(challenge), challenge)
        return {pin: fetch_bundle(rules, location, pin)[0]}
    path = expand_home(location)
    files = (
        [path] if path.is_file() else [p for p in path.glob("*") if BUNDLE_NAME.fullmatch(p.name)]
    )
    if not files:
        raise UsageError(f"--private {path}: holds no bundle. Name the folder that has it.")
    return {file.stem: _of_any_track(file) for file in files}


def _of_any_track(path: Path) -> AnyBundle:
    data = read_data(path, Bundle.MAX_BYTES)
    if isinstance(data, dict) and "corpus" in data:
        return to_document(CorpusBundle, data, path, quote=False)
    if isinstance(data, dict) and "questions" not in data:
        return to_document(DraftBundle, data, path, quote=False)
    return to_document(Bundle, data, path, quote=False)
