"""`referee private`: build, check and store the hidden bundle, then pin it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from mlx_referee.contest.commands.baseline import baseline_context
from mlx_referee.contest.commands.golden import contents
from mlx_referee.contest.commands.public_texts import (
    published_places,
    refuse_overlap,
    without_published,
    without_shared,
)
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import check_bundle, fetch_bundle, parse_private, pinned_digest
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.track import RecordingPlan
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_CONVERSATIONS,
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    PUBLIC_TEXTS,
    Challenge,
    read_challenge_to_run,
)
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.corpus import CONVERSATION_MARK
from mlx_referee.formats.documents import encode, encode_checked
from mlx_referee.formats.input_warnings import left_out, warn
from mlx_referee.formats.private import AnyBundle, NamedText, Sources, stored_name
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question
from mlx_referee.formats.text import SUFFIXES, read_texts
from mlx_referee.progress import Progress
from mlx_referee.services.store import FolderStore, Store, fetch_pinned, open_store


def read_sources(
    source: Path,
    texts: Sequence[Path],
    questions: Path | None,
    encoding: str | None = None,
    answers_from: int | None = None,
) -> Sources:
    """Read the hidden material, less whatever the challenge has published."""
    track = track_of(read_challenge_to_run(source))
    track.check_flags("private", {"--questions": questions is not None})
    given = track.split_texts(track.read_texts(texts, encoding))
    asked = read_questions(questions, encoding, answers_from).cases if questions else ()
    _refuse_public_questions(source, asked)
    kept = _unpublished_texts(source, given.prose)
    kept |= _unpublished_conversations(source, given.conversations)
    named = tuple(NamedText(name=name, text=text) for name, text in kept.items())
    return Sources(texts=named, questions=asked)


def build(
    source: Path, location: str, sources: Sources, cases: int | None, progress: Progress
) -> None:
    challenge = read_challenge_to_run(source)
    track = track_of(challenge)
    store = reachable_store(location, source)
    track.read_golden(source / PUBLIC_GOLDEN)  # so that a fault in it shows before the model loads
    plan = track.plan_hidden(challenge, sources.by_name, cases)
    bundle = track.bundle_without_model(plan, sources.questions, progress)
    if bundle is not None:
        _store_and_pin(challenge, source, store, sources=sources, bundle=bundle, progress=progress)
        return
    with baseline_context(challenge, source, progress) as context:
        record(context, source, store, sources=sources, plan=plan)


def record(
    context: RunContext, source: Path, store: Store, *, sources: Sources, plan: RecordingPlan
) -> AnyBundle:
    """Record the bundle on the baseline, store it and pin it."""
    track = track_of(context.challenge)
    public = track.read_golden(source / PUBLIC_GOLDEN)
    refuse_overlap(sources.by_name, track.published_passages(context, public), PUBLIC_GOLDEN)
    plan = dataclasses.replace(plan, public=public)
    bundle: AnyBundle = track.make_bundle(context, plan, sources.questions)
    _store_and_pin(
        context.challenge, source, store, sources=sources, bundle=bundle, progress=context.progress
    )
    return bundle


def _store_and_pin(
    challenge: Challenge,
    source: Path,
    store: Store,
    *,
    sources: Sources,
    bundle: AnyBundle,
    progress: Progress,
) -> None:
    """Pin a bundle only once it is stored, so that a failure leaves the old one in force."""
    public = track_of(challenge).read_golden(source / PUBLIC_GOLDEN)
    check_bundle(
        challenge, bundle, public, remedy="Nothing was stored. Change that, and try again."
    )
    progress.stage("Storing the bundle")
    digest = store_document(store, bundle)
    if digest == challenge.private.sha256:
        progress.warn("This is the bundle that was already pinned. To rotate it, use new material.")
    # Deferred texts stay pinned only if they are these, or `referee prepare` would undo a rotation.
    sources_pin = challenge.private.sources
    if sources_pin != hashlib.sha256(encode(sources)).hexdigest():
        sources_pin = None
    update_settings(source, private={"sha256": digest, "sources": sources_pin})
    progress.note(f"Bundle {digest} has {contents(bundle.golden, bundle.questions)}.")
    progress.note(f"{FILE_NAME} now pins it. Commit that change.")


def defer(source: Path, location: str, sources: Sources, progress: Progress) -> None:
    """Store the texts for `referee prepare`. Its log may be public, so names become numbers."""
    challenge = read_challenge_to_run(source)
    track_of(challenge).plan_hidden(challenge, sources.by_name, None)  # so that a fault shows now
    store = reachable_store(location, source)
    digest = store_document(store, _numbered(sources))
    update_settings(source, private={"sources": digest})
    progress.note(f"The texts are stored. Commit {FILE_NAME}, then run the prepare workflow.")


def _numbered(sources: Sources) -> Sources:
    texts = []
    for number, text in enumerate(sources.texts, start=1):
        mark = CONVERSATION_MARK if text.name.startswith(CONVERSATION_MARK) else ""
        texts.append(replace(text, name=f"{mark}text-{number}"))
    questions = [
        replace(question, id=f"q{number}")
        for number, question in enumerate(sources.questions, start=1)
    ]
    return Sources(texts=tuple(texts), questions=tuple(questions))


def stored_sources(challenge: Challenge, location: str) -> Sources | None:
    """Fetch the texts that `referee private --defer` stored, if it stored any."""
    digest = challenge.private.sources
    if digest is None:
        return None
    content = fetch_pinned(open_store(location), Sources, digest)
    return parse_private(Sources, content)


def check(source: Path, location: str, progress: Progress) -> None:
    challenge = read_challenge_to_run(source)
    digest = pinned_digest(challenge, source)
    bundle, _ = fetch_bundle(challenge, location, digest)
    public = track_of(challenge).read_golden(source / PUBLIC_GOLDEN)
    check_bundle(challenge, bundle, public)
    held = contents(bundle.golden, bundle.questions)
    progress.note(f"Bundle {digest} is intact, with {held}.")


def store_document(store: Store, document: AnyBundle | Sources) -> str:
    """Store a document, read it back as a run would, and return its digest."""
    kind = type(document)
    content = encode_checked(document)
    digest = hashlib.sha256(content).hexdigest()
    store.put(stored_name(kind, digest), content)
    parse_private(kind, fetch_pinned(store, kind, digest))
    return digest


def reachable_store(location: str, source: Path) -> Store:
    """Open the store and try it, so that it fails now and not after minutes of recording."""
    store = open_store(location)
    if isinstance(store, FolderStore) and store.folder.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"{location}: is inside the challenge, which is public. Name another.")
    store.reach()
    return store


def _public_texts(source: Path) -> dict[str, list[str]]:
    """Return the texts that are public or once were, by their folder."""
    return {
        f"public/{place.name}": list(read_texts(_text_files(place)).values())
        for place in published_places(source / PUBLIC_TEXTS)
    }


def _text_files(folder: Path) -> list[Path]:
    return [
        path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file()
    ]


def _unpublished_texts(source: Path, texts: Mapping[str, str]) -> dict[str, str]:
    if not texts:
        return {}
    for where, public in _public_texts(source).items():
        texts = without_published(texts, public, where)
    return without_shared(texts)


def _unpublished_conversations(source: Path, conversations: Mapping[str, str]) -> dict[str, str]:
    if not conversations:
        return {}
    public: set[str] = set()
    for place in published_places(source / PUBLIC_CONVERSATIONS):
        public.update(read_conversations([place]).values())
    kept = {name: text for name, text in conversations.items() if text not in public}
    if not kept:
        raise UsageError("Every one of these conversations is also public. Use unpublished ones.")
    if repeated := [name for name in conversations if name not in kept]:
        names = [ascii(name.removeprefix(CONVERSATION_MARK)) for name in repeated]
        warn(left_out("conversation", len(conversations), {"The same as a public one": names}))
    as_prose = {name: _joined_messages(text) for name, text in kept.items()}
    for where, texts in _public_texts(source).items():
        refuse_overlap(as_prose, texts, where)
    return kept


def _joined_messages(conversation: str) -> str:
    return " ".join(message["content"] for message in json.loads(conversation))


def _refuse_public_questions(source: Path, asked: Sequence[Question]) -> None:
    path = source / PUBLIC_QUESTIONS
    if not path.exists():
        return
    public = {question.prompt for question in read_questions(path).cases}
    for question in asked:
        if question.prompt in public:
            raise UsageError(f"Question {question.id!a} is also in {PUBLIC_QUESTIONS}. Remove it.")
