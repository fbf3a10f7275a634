"""Says what ended a model's sessions, and where its time went. Pure."""

from mlx_referee.compare.rounding import duration, exact_percent
from mlx_referee.compare.row_names import with_model
from mlx_referee.formats.comparison import MAX_SESSIONS, Comparison, ModelRecord


def stop_sentences(record: ModelRecord, comparison: Comparison) -> str:
    """It is empty for a model with no sessions."""
    if not record.sessions:
        return ""
    sentences = [_reason(record, comparison)]
    if record.seconds:
        timed = sum(session.timed_seconds for session in record.sessions)
        share = min(timed / record.seconds, 1)
        sentences.append(f"It took {duration(record.seconds)}, of which {share:.0%} was timed.")
    return " ".join(sentences)


def _reason(record: ModelRecord, comparison: Comparison) -> str:
    sessions = f"{len(record.sessions)} sessions"
    precision = comparison.precision
    time_limit = comparison.time_limit_seconds
    match record.stopped_by:
        case "precision":
            wanted = "" if precision is None else f" of {exact_percent(precision)}"
            return f"Stopped on reaching the precision{wanted}, after {sessions}."
        case "time":
            allowed = "" if time_limit is None else f" of {duration(time_limit)}"
            return f"Stopped by the time limit{allowed}, after {sessions}."
        case "count" if precision is None:
            return f"Stopped at the fixed count of {sessions}."
        case "count" if record.load and len(record.sessions) < MAX_SESSIONS:
            return f"Stopped with as many requests as a report holds, after {sessions}."
        case "count":
            return f"Stopped at {sessions}, the most that a model can have."
        case "interrupt":
            return f"Stopped by an interrupt, after {sessions}."
    return f"It had {sessions}."


def interrupt_sentence(comparison: Comparison) -> str:
    """Count the sessions of the model that was cut short, or else those of all models."""
    opening = "the comparison was interrupted"
    for record in comparison.models:
        if record.stopped_by == "interrupt" and record.sessions:
            where = with_model(record.model, comparison)
            return f"{opening} after {len(record.sessions)} sessions{where}."
    if total := sum(len(record.sessions) for record in comparison.models):
        return f"{opening} after {total} sessions in all."
    return f"{opening} before it had the two sessions that an interval needs."
