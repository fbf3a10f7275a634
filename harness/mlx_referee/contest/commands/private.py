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
from mlx_referee.contest.tracks.runtimes.questions import calibrate_questions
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
from mlx_referee.formats.corpus import CONVERSATION_MARK, Corpus
from mlx_referee.formats.documents import encode, encode_checked
from mlx_referee.formats.input_warnings import left_out, warn
from mlx_referee.formats.private import AnyBundle, CorpusBundle, NamedText, Sources, stored_name
from mlx_referee.formats.question_files import read_questions
from mlx_referee.formats.questions import Question
from mlx_referee.formats.text import SUFFIXES, read_texts
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.progress import Progress
from mlx_referee.services.store import FolderStore, Store, fetch_pinned, open_store

_NO_QUESTIONS = "Without --questions, official runs skip the first-token and semantic gates."


def read_sources(
    source: Path,
    texts: Sequence[Path],
    questions: Path | None,
    encoding: str | None = None,
    answers_from: int | None = None,
) -> Sources:
    """Read the hidden material, less whatever the challenge has published."""
    traits = track_of(read_challenge_to_run(source)).traits
    if questions and not traits.timed:
        raise UsageError("--questions: the draft track asks none. Leave it out.")
    given = traits.read_texts(texts, encoding)
    asked = read_questions(questions, encoding, answers_from).cases if questions else ()
    _refuse_public_questions(source, asked)
    prose = {n: t for n, t in given.items() if traits.timed and not n.startswith(CONVERSATION_MARK)}
    talks = {name: text for name, text in given.items() if name not in prose}
    kept = _unpublished_texts(source, prose) | _unpublished_conversations(source, talks)
    named = tuple(NamedText(name=name, text=text) for name, text in kept.items())
    return Sources(texts=named, questions=asked)


def build(
    source: Path, location: str, sources: Sources, cases: int | None, progress: Progress
) -> None:
    challenge, store = read_challenge_to_run(source), reachable_store(location, source)
    track_of(challenge).traits.read_golden(source / PUBLIC_GOLDEN)
    options = track_of(challenge).plan_hidden(challenge, sources.by_name, cases)
    if not (track_of(challenge).traits.recorded or sources.questions):  # it takes no model
        progress.warn(_NO_QUESTIONS)
        bundle = CorpusBundle(corpus=Corpus.of(sources.by_name), questions=None)
        _store_and_pin(challenge, source, store, sources, bundle, progress)
        return
    with baseline_context(challenge, source, progress) as context:
        record(context, source, store, sources, options)


def record(
    context: RunContext, source: Path, store: Store, sources: Sources, options: RecordingPlan
) -> AnyBundle:
    traits = track_of(context.challenge).traits
    public = traits.read_golden(source / PUBLIC_GOLDEN)
    if traits.timed and traits.recorded:  # conversations may share a system prompt
        with open_tokenizer(context) as tokenizer:  # the golden's own texts may not have been kept
            refuse_overlap(sources.by_name, tokenizer.decode(public.passages()), PUBLIC_GOLDEN)
    bundle = _make_bundle(context, dataclasses.replace(options, public=public), sources.questions)
    _store_and_pin(context.challenge, source, store, sources, bundle, context.progress)
    return bundle


def _store_and_pin(
    challenge: Challenge,
    source: Path,
    store: Store,
    sources: Sources,
    bundle: AnyBundle,
    progress: Progress,
) -> None:
    """Pin a bundle only once it is stored, so that a failure leaves the old one in force."""
    check_bundle(challenge, bundle, track_of(challenge).traits.read_golden(source / PUBLIC_GOLDEN))
    progress.stage("Storing the bundle")
    digest = store_document(store, bundle)
    if digest == challenge.private.sha256:
        progress.warn("This is the bundle that was already pinned. To rotate it, use new material.")
    # Deferred texts stay pinned only if they are these, or `referee prepare` would undo a rotation.
    deferred = hashlib.sha256(encode(sources)).hexdigest() == challenge.private.sources
    update_settings(
        source,
        private={"sha256": digest, "sources": challenge.private.sources if deferred else None},
    )
    progress.note(f"Bundle {digest} has {contents(bundle.golden, bundle.questions)}.")
    progress.note(f"{FILE_NAME} now pins it. Commit that change.")


def _make_bundle(
    context: RunContext, options: RecordingPlan, asked: Sequence[Question]
) -> AnyBundle:
    track = track_of(context.challenge)
    golden = track.record(context, options)
    if track.traits.recorded:
        with open_tokenizer(context) as tokenizer:
            parts = {"golden": golden, "texts": tuple(tokenizer.decode(golden.passages()))}
    else:
        parts = {"corpus": golden}
    if track.traits.timed:
        parts["questions"] = calibrate_questions(context, asked) if asked else None
        if not asked:
            context.progress.warn(_NO_QUESTIONS)
    bundle: AnyBundle = track.traits.bundle_kind(**parts)
    return bundle


def defer(source: Path, location: str, sources: Sources, progress: Progress) -> None:
    """Store the texts for `referee prepare`. Its log may be public, so names become numbers."""
    read_challenge_to_run(source)
    numbered = Sources(
        texts=tuple(_numbered(text, n) for n, text in enumerate(sources.texts, 1)),
        questions=tuple(replace(q, id=f"q{n}") for n, q in enumerate(sources.questions, 1)),
    )
    update_settings(
        source, private={"sources": store_document(reachable_store(location, source), numbered)}
    )
    progress.note(f"The texts are stored. Commit {FILE_NAME}, then run the prepare workflow.")


def _numbered(text: NamedText, number: int) -> NamedText:
    mark = CONVERSATION_MARK if text.name.startswith(CONVERSATION_MARK) else ""
    return replace(text, name=f"{mark}text-{number}")


def stored_sources(challenge: Challenge, location: str) -> Sources | None:
    if (digest := challenge.private.sources) is None:
        return None
    return parse_private(Sources, fetch_pinned(open_store(location), Sources, digest))


def check(source: Path, location: str, progress: Progress) -> None:
    challenge = read_challenge_to_run(source)
    digest = pinned_digest(challenge, source)
    bundle, _ = fetch_bundle(challenge, location, digest)
    check_bundle(challenge, bundle, track_of(challenge).traits.read_golden(source / PUBLIC_GOLDEN))
    held = contents(bundle.golden, bundle.questions)
    progress.note(f"Bundle {digest} is intact, with {held}.")


def store_document(store: Store, document: AnyBundle | Sources) -> str:
    """Store a document, read it back as a run would, and return its digest."""
    content, kind = encode_checked(document), type(document)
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
    for where, public in _public_texts(source).items() if texts else ():
        texts = without_published(texts, public, where)
    return without_shared(texts)


def _unpublished_conversations(source: Path, talks: Mapping[str, str]) -> dict[str, str]:
    if not talks:
        return {}
    places = published_places(source / PUBLIC_CONVERSATIONS)
    public = {text for place in places for text in read_conversations([place]).values()}
    kept = {name: text for name, text in talks.items() if text not in public}
    if not kept:
        raise UsageError("Every one of these conversations is also public. Use unpublished ones.")
    if names := [ascii(name.removeprefix(CONVERSATION_MARK)) for name in talks if name not in kept]:
        warn(left_out("conversation", len(talks), {"The same as a public one": names}))
    said = {name: " ".join(m["content"] for m in json.loads(text)) for name, text in kept.items()}
    for where, texts in _public_texts(source).items():
        refuse_overlap(said, texts, where)
    return kept


def _refuse_public_questions(source: Path, asked: Sequence[Question]) -> None:
    if (source / PUBLIC_QUESTIONS).exists():
        public = {question.prompt for question in read_questions(source / PUBLIC_QUESTIONS).cases}
        if repeated := [question.id for question in asked if question.prompt in public]:
            raise UsageError(f"Question {repeated[0]!a} is also in {PUBLIC_QUESTIONS}. Remove it.")
