"""The grades in words: for the headline, and as one table for all the models. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_referee.compare.conclusion import fails_its_grade, has_a_graded_difference, is_at_fault
from mlx_referee.compare.quality.figures import is_estimated_over
from mlx_referee.compare.rounding import figure, ratio_with_interval
from mlx_referee.formats.comparison import Comparison, ModelRecord, Quality, Result
from mlx_referee.formats.grades import Grade

_HOW_TO_PASS = "If that is close enough, set a limit with `--max-kl`."


@dataclass(frozen=True, kw_only=True)
class GradedModel:
    record: ModelRecord
    grade: Grade
    quality: Quality
    name: str
    """The shortest that tells it from the others. A stranger may have chosen it."""
    speed: Result | None


class QualityRow(NamedTuple):
    cells: list[str]
    fails: bool


@dataclass(frozen=True, kw_only=True)
class QualityTable:
    columns: Sequence[str]
    rows: Sequence[QualityRow]
    legend: str


def graded_models(comparison: Comparison) -> list[GradedModel]:
    qualities = {quality.head_model: quality for quality in comparison.quality}
    endings = [_last_part(name) for name in qualities]
    are_distinct = len(set(endings)) == len(endings)
    return [
        GradedModel(
            record=record,
            grade=record.grade,
            quality=qualities[record.model],
            name=_last_part(record.model) if are_distinct else record.model,
            speed=_speed_of(record, comparison),
        )
        for record in comparison.models
        if record.grade
    ]


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].removesuffix(".gguf") or name


def _speed_of(record: ModelRecord, comparison: Comparison) -> Result | None:
    """Take `overall`, or else the only scenario."""
    rows = (*comparison.overall, *comparison.results)
    return next((row for row in rows if row.model == record.model and row.speedup), None)


def quality_table(comparison: Comparison) -> QualityTable | None:
    models = graded_models(comparison)
    if not models:
        return None
    is_timed = any(model.speed for model in models)
    rows = []
    for model in models:
        quality = model.quality
        fails = is_at_fault(model.record, comparison.accept_change, comparison.max_kl)
        cells = [
            model.name,
            size_text(model.grade.head_bytes),
            _kl_with_interval(quality),
            f"{quality.kl_p99:.3g}",
            f"{quality.top1_agreement:.1%}",
            f"{quality.perplexity_ratio:#.4g}",
        ]
        if is_timed:
            cells.append(_speedup_cell(model.speed))
        rows.append(QualityRow([*cells, _verdict_cell(model, comparison)], fails))
    speedup = ["Speedup"] if is_timed else []
    kl = "KL" if top_tokens_of(models) is None else "Estimated KL"
    columns = ["Model", "Size", f"{kl} (95%)", "KL p99", "Top-1", "PPL ratio", *speedup, "Verdict"]
    return QualityTable(columns=columns, rows=rows, legend=_legend(models))


def top_tokens_of(models: Sequence[GradedModel]) -> int | None:
    """Return the fewest from which a grade was estimated, or None if all are exact."""
    return min(filter(None, (model.grade.top_tokens for model in models)), default=None)


def _speedup_cell(speed: Result | None) -> str:
    if speed is None or speed.speedup is None or speed.ci95 is None:
        return "not timed"
    return ratio_with_interval(speed.speedup, speed.ci95)


def _verdict_cell(model: GradedModel, comparison: Comparison) -> str:
    record = model.record
    if fails_its_grade(record, comparison.accept_change, comparison.max_kl):
        return "differs" if comparison.max_kl is None else "over the limit"
    if is_at_fault(record, comparison.accept_change, comparison.max_kl):
        return "fails a check"
    if not (has_a_graded_difference(record) or is_estimated_over(record, comparison.max_kl)):
        return "same"
    return "close enough" if model.quality.under_limit else "change accepted"


def _legend(models: Sequence[GradedModel]) -> str:
    tokens = min(model.quality.tokens for model in models)
    texts = min(len(model.grade.texts) for model in models)
    sizes = {model.grade.base_bytes for model in models}
    size = f" ({size_text(min(sizes))})" if len(sizes) == 1 else ""
    how = " in float32."
    if top_tokens := top_tokens_of(models):
        how = f". This grade is an estimate from each side's top {top_tokens} tokens alone."
    return (
        f"HEAD decoded {tokens:,} tokens of {texts} texts, and is held to BASE's model{size}{how}"
        " KL is the mean divergence for a token, in nats, with its interval over the"
        " texts, and p99 its 99th percentile. Top-1 is how often both put the same token first. PPL"
        " ratio is HEAD's perplexity over BASE's."
    )


def size_text(size: int) -> str:
    return f"{figure(size / 1e9)} GB" if size >= 1e9 else f"{figure(size / 1e6)} MB"


def _kl_with_interval(quality: Quality) -> str:
    low, high = quality.kl_ci95
    return f"{quality.kl:.3g} ({low:.3g} to {high:.3g})"


def position_line(record: ModelRecord) -> str:
    if record.grade is None or not has_a_graded_difference(record):
        return ""
    ranges = [f"{each.kl:.2g} from {each.first:,}" for each in record.grade.by_position]
    last = record.grade.by_position[-1].last
    return f"KL by position: {', '.join(ranges)} to {last:,}."


def grade_remarks(comparison: Comparison) -> list[str]:
    """Give the grade of a HEAD that differs, for the headline."""
    models = graded_models(comparison)
    differing = [
        model
        for model in models
        if has_a_graded_difference(model.record)
        or is_estimated_over(model.record, comparison.max_kl)
    ]
    if not differing:
        return []
    worst = max((model.quality for model in differing), key=lambda quality: quality.kl_ci95[1])
    whose = "Its" if len(comparison.models) == 1 else "The largest"
    top_tokens = top_tokens_of(differing)
    source = f", estimated from the top {top_tokens} tokens," if top_tokens else ""
    grade = f"{whose} KL divergence{source} is {_kl_with_interval(worst)}"
    if comparison.max_kl is None:
        return [f"{grade}.", *([_HOW_TO_PASS] if _a_limit_could_pass(comparison) else [])]
    sentences = [f"{grade}, and the limit is {comparison.max_kl:g}."]
    if len(models) > 1 and not worst.under_limit:
        under = sum(bool(model.quality.under_limit) for model in models)
        sentences.append(f"Of the {len(models)} that were graded, {under} came under it.")
    return sentences


def _a_limit_could_pass(comparison: Comparison) -> bool:
    accepts = comparison.accept_change
    at_fault = any(is_at_fault(model, accepts, float("inf")) for model in comparison.models)
    return not (accepts or at_fault)
