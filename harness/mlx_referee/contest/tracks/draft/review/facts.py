"""Gathers the facts about one submission, for the run folder's private half. Needs no secret."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.review.behaviour import (
    Behaviour,
    ConversationPair,
    make_pairs,
    observe,
)
from mlx_referee.contest.tracks.draft.review.hints import find_hints
from mlx_referee.contest.tracks.draft.review.inventory import Inventory, take_inventory
from mlx_referee.contest.tracks.draft.review.lineage import Lineage
from mlx_referee.contest.tracks.draft.review.scan.held_out import (
    DecodedConversation,
    HeldOut,
    Passage,
)
from mlx_referee.contest.tracks.review.files import Observation
from mlx_referee.formats.conversations import Conversation
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.submission import FILE_NAME, Submission
from mlx_referee.formats.types import Part
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer


class Facts(Part, frozen=True, kw_only=True):
    """`held_out_missing` is true if the challenge pins a held-out set that was not given."""

    declared: Submission
    inventory: Inventory
    hints: tuple[Observation, ...]
    lineage: Lineage
    behaviour: Behaviour
    held_out_missing: bool


@dataclass(frozen=True)
class Probe:
    """What a submission is searched for and tried on. None of it depends on the submission."""

    held_out: HeldOut
    public: Sequence[Conversation]
    pairs: Sequence[ConversationPair]


def make_probe(
    context: RunContext, hidden: Sequence[Conversation], public: Sequence[Conversation]
) -> Probe:
    if not hidden:
        return Probe(held_out=HeldOut(hidden=[], public=[]), public=public, pairs=[])
    context.progress.stage("Indexing the held-out conversations")
    with open_tokenizer(context) as tokenizer:
        held_out = HeldOut(
            hidden=[_decode(case, tokenizer) for case in hidden],
            public=[_decode(case, tokenizer) for case in public],
        )
        stop = tokenizer.stop_tokens()
    pairs = make_pairs(context, hidden=hidden, public=public, stop=stop)
    return Probe(held_out=held_out, public=public, pairs=pairs)


def _decode(case: Conversation, tokenizer: Tokenizer) -> DecodedConversation:
    prompt, continuation = tokenizer.decode([case.prompt_tokens, case.continuation_tokens])
    return DecodedConversation(
        prompt=Passage(case.prompt_tokens, prompt),
        continuation=Passage(case.continuation_tokens, continuation),
    )


def read_declaration(code: Path) -> Submission:
    path = code / FILE_NAME
    if not path.exists():
        return Submission()
    return read_document(Submission, path)


def gather_facts(
    context: RunContext,
    candidate: Engine,
    paths: Mapping[str, Path],
    *,
    declared: Submission,
    lineage: Lineage,
    probe: Probe,
) -> Facts:
    challenge = context.challenge
    inventory = take_inventory(paths, probe.held_out, challenge.review, context.progress)
    hints = find_hints(inventory.files, paths, challenge.review.dataset)
    bundled = {file.name: paths[file.name] for file in inventory.files if file.bundled}
    behaviour = observe(context, candidate, bundled, public=probe.public, pairs=probe.pairs)
    return Facts(
        declared=declared,
        inventory=inventory,
        hints=hints,
        lineage=lineage,
        behaviour=behaviour,
        held_out_missing=probe.held_out.count == 0 and challenge.private.sha256 is not None,
    )
