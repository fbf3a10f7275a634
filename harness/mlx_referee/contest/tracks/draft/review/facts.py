"""Gathers the facts about one submission, for the run folder's private half. Needs no secret."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.draft.review.behaviour import Behaviour, Pair, make_pairs, observe
from mlx_referee.contest.tracks.draft.review.hints import Hint, find_hints
from mlx_referee.contest.tracks.draft.review.inventory import Inventory, take_inventory
from mlx_referee.contest.tracks.draft.review.lineage import Lineage
from mlx_referee.contest.tracks.draft.review.scan.held_out import Exchange, HeldOut, Passage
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
    hints: tuple[Hint, ...]
    lineage: Lineage
    behaviour: Behaviour
    held_out_missing: bool


@dataclass(frozen=True)
class Probe:
    """What a submission is searched for and tried on. None of it depends on the submission."""

    held_out: HeldOut
    public: Sequence[Conversation]
    pairs: Sequence[Pair]


def make_probe(
    context: RunContext, hidden: Sequence[Conversation], public: Sequence[Conversation]
) -> Probe:
    if not hidden:
        return Probe(HeldOut([], []), public, [])
    context.progress.stage("Indexing the held-out conversations")
    with open_tokenizer(context) as tokenizer:
        held_out = HeldOut(_spell(hidden, tokenizer), _spell(public, tokenizer))
        stop = tokenizer.stop_tokens()
    return Probe(held_out, public, make_pairs(context, hidden, public, stop))


def _spell(cases: Sequence[Conversation], tokenizer: Tokenizer) -> list[Exchange]:
    exchanges = []
    for case in cases:
        sides = case.prompt_tokens, case.continuation_tokens
        exchanges.append(Exchange(*map(Passage, sides, tokenizer.decode(sides))))
    return exchanges


def read_declaration(code: Path) -> Submission:
    path = code / FILE_NAME
    return read_document(Submission, path) if path.exists() else Submission()


def gather_facts(
    context: RunContext,
    candidate: Engine,
    paths: Mapping[str, Path],
    declared: Submission,
    lineage: Lineage,
    probe: Probe,
) -> Facts:
    challenge = context.challenge
    inventory = take_inventory(paths, probe.held_out, challenge.review, context.progress)
    bundled = {file.name: paths[file.name] for file in inventory.files if file.bundled}
    return Facts(
        declared=declared,
        inventory=inventory,
        hints=find_hints(inventory.files, paths, challenge.review.dataset),
        lineage=lineage,
        behaviour=observe(context, candidate, bundled, probe.public, probe.pairs),
        held_out_missing=not probe.held_out.count and challenge.private.sha256 is not None,
    )
