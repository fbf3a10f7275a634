"""What the sides' options did, in words. Pure."""

from mlx_referee.compare.conclusion import has_a_graded_difference
from mlx_referee.compare.finding_wording import joined
from mlx_referee.compare.side_options import KNOWN_OPTIONS
from mlx_referee.completions import ADAPTER
from mlx_referee.formats.comparison import Comparison, ModelRecord
from mlx_referee.formats.grades import DraftCount, OptionUse
from mlx_referee.formats.types import COMPARED_SIDES, SIDES

_WHEN_IT_COUNTS = {
    "kv_bits": (
        "mlx-lm quantises a cache only from the position quantized_kv_start on, which may be in the"
        " thousands. Add quantized_kv_start=0."
    ),
    "kv_group_size": "It needs a quantised cache.",
    "quantized_kv_start": "It needs kv_bits, and a longer request.",
    "num_draft_tokens": "It needs draft_model, and another value than the default.",
    "max_kv_size": "It needs a longer request, and a model that does not make its own cache.",
}


def option_lines(record: ModelRecord) -> list[str]:
    lines = [_draft_line(count) for count in record.drafts]
    for use in _idle(record):
        where = f"on a request of {use.tokens:,} tokens"
        if use.name == ADAPTER:
            where = "on the graded texts"
        line = f"{COMPARED_SIDES[use.side]}'s {_own_name(use)} had no effect {where}."
        lines.append(f"{line} {_WHEN_IT_COUNTS.get(use.name, '')}".rstrip())
    return lines


def option_remarks(comparison: Comparison) -> list[str]:
    """For the headline. An option that did something with any model is not named."""
    sentences = []
    for side in SIDES:
        uses = [use for model in comparison.models for use in model.option_uses if use.side == side]
        idle = [use for model in comparison.models for use in _idle(model)]
        active = {use.name for use in uses if use not in idle}
        if names := dict.fromkeys(_own_name(use) for use in uses if use.name not in active):
            sentences.append(
                f"{COMPARED_SIDES[side]}'s {joined(list(names))} had no effect on what was checked."
            )
    counts = [each for model in comparison.models for each in model.drafts]
    of_head = [count for count in counts if count.side == "candidate" and count.drafted]
    if len(of_head) == 1:
        sentences.append(f"Its acceptance rate is {of_head[0].accepted / of_head[0].drafted:.0%}.")
    return sentences


def _idle(record: ModelRecord) -> list[OptionUse]:
    """An adapter leaves no trace in a trial. But only HEAD's can make the grade differ."""
    is_the_same = record.grade is not None and not has_a_graded_difference(record)
    adapters = [use for use in record.option_uses if use.name == ADAPTER]
    idle = [use for use in record.option_uses if use.had_effect is False]
    return idle + (adapters if is_the_same and len(adapters) == 1 else [])


def _own_name(use: OptionUse) -> str:
    """A headline is not quoted, so it has only names of our own."""
    is_known = any(use.name in known for known in KNOWN_OPTIONS.values())
    return use.name if is_known else "new option"


def _draft_line(count: DraftCount) -> str:
    side = COMPARED_SIDES[count.side]
    if not count.drafted:
        return f"{side} drafted nothing in {count.written:,} greedy tokens."
    return (
        f"{side}'s acceptance rate is {count.accepted / count.drafted:.0%}: it kept"
        f" {count.accepted:,} of {count.drafted:,} drafted tokens, writing {count.written:,}."
    )
