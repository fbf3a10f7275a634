"""Decides whether a model is graded, and adds the grade, or why there is none, to its record."""

from msgspec import structs

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.conclusion import findings_that_are
from mlx_referee.compare.plan import Work
from mlx_referee.compare.quality.grading import decoding_seconds, grade
from mlx_referee.compare.quality.passages import (
    GRADED_TOKENS,
    Passages,
    TooLittleTextError,
    read_passages,
)
from mlx_referee.compare.quality.top_tokens import grade_by_top_tokens
from mlx_referee.compare.side_options import lossy_onset, lossy_options
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.completions import DeclinedError
from mlx_referee.errors import RunError
from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.measure.engine import Contenders

_MOST_UNASKED_SECONDS = 600
_ON_REQUEST = "--max-kl has it graded all the same"


def is_meant_to_differ(model: ModelBench, engines: Contenders) -> bool:
    """Say whether the user gave HEAD other weights than BASE, or other lossy options."""
    if engines.has_a_server:  # most of its flags leave the model alone, and the checks tell which
        return model.conversion is not None
    of_base = lossy_options(engines.baseline.options)
    return model.conversion is not None or lossy_options(engines.candidate.options) != of_base


def passages_for(model: ModelBench, engines: Contenders) -> Passages:
    bench = model.bench
    context = read_shape(bench.model_folder).context
    if not engines.are_shipped:  # a runtime.py has been promised no longer a request
        context = bench.max_tokens
    if engines.has_a_server:  # it is started with no longer a context
        context = min(context, bench.max_tokens)
    onset = lossy_onset(engines.candidate.options)
    return read_passages(bench, model.graded_texts.prose, onset, context)


def with_grade(
    record: ModelRecord,
    model: ModelBench,
    engines: Contenders,
    work: Work,
    passages: Passages | None,
) -> ModelRecord:
    """A grade that nobody asked for only adds to a verdict, so it is left out if it is costly.

    `passages` is None if they have not been read yet.
    """
    logits_differ = any(finding.graded for finding in record.findings)
    is_asked_of_a_server = engines.has_a_server and work.grading == "always"
    has_a_cause = record.graded or logits_differ or is_asked_of_a_server
    if record.trouble or work.grading == "never" or not has_a_cause:
        return record
    is_needed = record.graded or work.grading == "always"
    if not is_needed and (reason := _why_not_worth_it(record, model, work)):
        return _ungraded(record, f"{reason}; {_ON_REQUEST}")
    grader = grade_by_top_tokens if engines.has_a_server else grade
    try:
        passages = passages or passages_for(model, engines)
        return structs.replace(record, grade=grader(model, engines, passages))
    except DeclinedError as error:
        return _ungraded(record, error.declined.reason)
    except TooLittleTextError as error:
        return _ungraded(record, str(error))
    except (RunError, OSError) as error:
        trouble = trouble_of(error, "run")
        if is_needed or trouble.side == "candidate":
            return structs.replace(record, trouble=trouble)
        return _ungraded(record, trouble.detail.strip().rpartition("\n")[2])


def _why_not_worth_it(record: ModelRecord, model: ModelBench, work: Work) -> str:
    if work.checks is not None:
        return "--check leaves it out"
    if findings_that_are(record, "failed"):
        return "HEAD fails whatever its grade"
    if record.checked_by != "logits":
        return "a server needs a request for each token"
    if decoding_seconds(model, GRADED_TOKENS) > _MOST_UNASKED_SECONDS:
        return "it would take long here"
    return ""


def _ungraded(record: ModelRecord, reason: str) -> ModelRecord:
    return structs.replace(record, findings=(*record.findings, skipped(names.GRADE, reason)))
