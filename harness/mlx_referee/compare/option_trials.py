"""Tries a side's options: whether it takes them, what each does, and how drafts fare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckedSide
from mlx_referee.compare.checks.exchanges import random_tokens
from mlx_referee.compare.quality.passages import Tokens
from mlx_referee.compare.side_options import KNOWN_OPTIONS, OptionValues, refuse_unknown
from mlx_referee.completions import (
    LOAD_OPTIONS,
    CompletionRequest,
    DeclinedError,
    EngineSetup,
    speculates,
)
from mlx_referee.errors import UsageError
from mlx_referee.formats.grades import DraftCount, OptionUse
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import COMPARED_SIDES, Side
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient, Reply
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, excerpt
from mlx_referee.measure.runtime import start_worker
from mlx_referee.measure.tokenizer import open_tokenizer

_TRIAL_REPLY = 12
_DRAFTED_TEXTS = 4
_DRAFTED_PROMPT = 64
_DRAFTED_REPLY = 32
_UNSEEN = (*LOAD_OPTIONS, "cache_implementation")
"""These can change the speed and leave no trace in a reply."""


@dataclass(frozen=True)
class OptionTrials:
    uses: tuple[OptionUse, ...] = ()
    drafts: tuple[DraftCount, ...] = ()

    def __add__(self, other: "OptionTrials") -> "OptionTrials":
        return OptionTrials(self.uses + other.uses, self.drafts + other.drafts)


def require_offered(bench: Bench, engine: Engine) -> None:
    """A side may be newer than our list, so it is asked before an option is called unknown."""
    offered = set(KNOWN_OPTIONS.get(engine.shipped, ()))
    if engine.server or offered.issuperset(engine.options):
        return
    with blaming(engine), start_worker(replace(bench, role="completions"), engine, ()) as worker:
        offered.update(CompletionsClient(worker, bench.limits).ask("option_names", list[str]))
    refuse_unknown(engine.options, offered, f"{COMPARED_SIDES[engine.side]}'s {engine.shipped}")


def draft_prompts(bench: Bench, prose: Sequence[str], context: int) -> list[Tokens]:
    """A drafter is judged on real text: the openings of a few."""
    length = max(min(_DRAFTED_PROMPT, context - _DRAFTED_REPLY), 1)
    openings = [excerpt(text, 0, CHARACTERS_A_TOKEN * length) for text in prose[:_DRAFTED_TEXTS]]
    with open_tokenizer(bench) as tokenizer:
        prefix, *texts = tokenizer.encode_quickly(openings)
    return [[*prefix, *text][:length] for text in texts if text]


def try_options(
    side: CheckedSide, name: Side, prompt_length: int, vocabulary: int, prompts: Sequence[Tokens]
) -> OptionTrials:
    """Raises UsageError if the engine refuses them. Drafts are counted after the `prompts`."""
    if not side.options:
        return OptionTrials()
    request = CompletionRequest(
        tokens=random_tokens([0], prompt_length, vocabulary), max_tokens=_TRIAL_REPLY, logprobs=True
    )
    try:
        with_all = _trace(side, side.options, request)
    except DeclinedError as error:
        raise UsageError(
            f"{COMPARED_SIDES[name]} cannot run this model with {', '.join(side.options)}:"
            f" {neutralise(error.declined.reason)[:500].rstrip('.')}. Change the options."
        ) from None
    uses = [
        OptionUse(
            side=name,
            name=option,
            had_effect=_has_an_effect(side, option, request, with_all),
            tokens=prompt_length + _TRIAL_REPLY,
        )
        for option in side.options
    ]
    drafts = [_count_drafts(side, name, prompts)] if prompts and speculates(side.options) else []
    return OptionTrials(tuple(uses), tuple(drafts))


def _has_an_effect(
    side: CheckedSide, option: str, request: CompletionRequest, with_all: Any
) -> bool | None:
    """It has none if the model is run in the same steps without it, and gives the same bits."""
    if option in _UNSEEN:
        return None
    others = {name: value for name, value in side.options.items() if name != option}
    try:
        return bool(_trace(side, others, request) != with_all)
    except DeclinedError:
        return True


def _trace(side: CheckedSide, options: OptionValues, request: CompletionRequest) -> Any:
    (reply,) = _complete(side, options, [request])
    return reply.pieces, reply.ending.passes


def _complete(
    side: CheckedSide, options: OptionValues, requests: Sequence[CompletionRequest]
) -> list[Reply]:
    setup = EngineSetup(options=dict(options), counts_passes=True)
    return side.complete(THE_MODEL, setup, requests)


def _count_drafts(side: CheckedSide, name: Side, prompts: Sequence[Tokens]) -> DraftCount:
    requests = [
        CompletionRequest(tokens=tuple(prompt), max_tokens=_DRAFTED_REPLY) for prompt in prompts
    ]
    replies = _complete(side, side.options, requests)
    accepted = sum(piece.from_draft for reply in replies for piece in reply.pieces)
    return DraftCount(
        side=name,
        drafted=max(sum(map(_drafted, replies)), accepted),
        accepted=accepted,
        written=sum(len(reply.pieces) for reply in replies),
    )


def _drafted(reply: Reply) -> int:
    """Besides drafts, the model is fed the prompt, and each of its own tokens but the last."""
    own = sum(not piece.from_draft for piece in reply.pieces[:-1])
    return sum(reply.ending.passes) - len(reply.request.tokens) - own
