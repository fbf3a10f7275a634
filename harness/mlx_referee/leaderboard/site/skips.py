"""Why a gate was skipped, as far as a score tells."""

from mlx_referee.formats.score import Row, RuntimeMetrics, Score

_QUESTION_GATES = ("First token", "Short answers", "Semantic")
_SAYS_WHY_ITSELF = ("Other lengths", "Decode floor", "Prefill floor")


def skip_reason(row: Row, score: Score) -> str:
    """Return a sentence for a skipped row. A row that gives its own reason needs none."""
    if row.outcome != "skipped":
        return ""
    if row.name in _SAYS_WHY_ITSELF and (score.estimates or row.name == "Other lengths"):
        return ""
    if score.failure:
        return "The run ended before this was decided."
    if row.name == "Review":
        return "No review has decided it for this run."
    if row.name in _QUESTION_GATES:
        return _why_unasked_or_unjudged(score)
    if score.head_to_head:
        return "No floor applies against a rival."
    return "This result does not record it."


def _why_unasked_or_unjudged(score: Score) -> str:
    if score.gates.short_answers != "passed":
        if score.gates.first_token == "skipped":
            return "This run asked no questions."
        return "This run collected no answers."
    assert isinstance(score.metrics, RuntimeMetrics)
    if score.metrics.semantic_gpqa_case_count:
        return "Too few answers got a verdict to decide it."
    return "The judge had no API key, or gave no verdict."
