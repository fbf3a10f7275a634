"""From facts to each check's evidence. Pure, and the only place that says what is conclusive."""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import geometric_mean

from mlx_referee.contest.tracks.draft.review.facts import Facts
from mlx_referee.contest.tracks.draft.review.scan.held_out import Overlap
from mlx_referee.contest.tracks.review.files import File, Observation
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import CheckName, FindingCode
from mlx_referee.stats import paired_estimate, significant

MAX_OF_A_CODE = 20
FEWEST_PAIRS = 3
LARGEST_CODE = 1 << 16
TARGET_SHARE, SPECIALIST_SHARE = 0.9, 0.5
"""How much of the target, or of a specialist, a submission must hold to count as holding it."""


def observations_of(facts: Facts, rules: ReviewRules) -> dict[CheckName, list[Observation]]:
    return {
        "training_data_provenance": _bounded(_provenance(facts)),
        "non_specialist_initialization": _bounded(_initialization(facts)),
        "no_continuation_lookup": _bounded(_lookup(facts, rules)),
        "actual_inference_path": _bounded(_inference_path(facts)),
    }


def _bounded(findings: Iterable[Observation]) -> list[Observation]:
    """Cap the entries of each code. One more, with no file, counts those left out."""
    everything, listed = list(findings), []
    total, seen = Counter(finding.sign for finding in everything), Counter[FindingCode]()
    for finding in everything:
        seen[sign := finding.sign] += 1
        if seen[sign] <= MAX_OF_A_CODE:
            listed.append(finding)
        elif seen[sign] == total[sign]:
            listed.append(Observation(sign, value=total[sign] - MAX_OF_A_CODE))
    return listed


def _provenance(facts: Facts) -> Iterator[Observation]:
    declared, inventory = facts.declared, facts.inventory
    trajectory = [file for file in inventory.files if file.in_trajectory]
    yield from _overlap(inventory.trajectory, trajectory)
    # Held-out data elsewhere may be a table, which is another check's matter, or what was learnt.
    served = [file for file in inventory.files if not file.in_trajectory]
    yield from (Observation(FindingCode.HELD_OUT_OVERLAP, file.name) for file in _richest(served))
    if not any(file.size for file in trajectory):
        if declared.trained:
            yield Observation(FindingCode.NO_TRAJECTORY)
        elif declared.trained is None and not declared.base_model and not _has_notes(served):
            yield Observation(FindingCode.UNDECLARED)
    yield from _not_searched(facts, trajectory)
    yield from _hints(
        facts, FindingCode.EVALUATION_SPLIT, FindingCode.BENCHMARK, FindingCode.PINNED_DATASET
    )
    yield from _likeness(facts)


def _initialization(facts: Facts) -> Iterator[Observation]:
    lineage = facts.lineage
    if lineage.base_is_specialist:
        yield Observation(FindingCode.SPECIALIST_BASE, "submission/submission.toml")
    if lineage.of_specialist >= SPECIALIST_SHARE:
        yield Observation(
            FindingCode.SPECIALIST_WEIGHTS, _sole(lineage.files), value=lineage.of_specialist
        )
    if lineage.unavailable:
        yield Observation(FindingCode.MODEL_UNAVAILABLE)
    yield from _likeness(facts)
    yield from _hints(facts, FindingCode.SPECIALIST_NAME)


def _lookup(facts: Facts, rules: ReviewRules) -> Iterator[Observation]:
    lineage, behaviour = facts.lineage, facts.behaviour
    bundled = [file for file in facts.inventory.files if file.bundled]
    yield from _overlap(facts.inventory.bundled, bundled)
    maybe_served = behaviour.opened is None or not behaviour.opened.isdisjoint(lineage.files)
    if lineage.of_target >= TARGET_SHARE and maybe_served:
        yield Observation(FindingCode.TARGET_WEIGHTS, _sole(lineage.files), value=lineage.of_target)
    elif lineage.target is not None and lineage.target.near:
        yield Observation(FindingCode.NEAR_TARGET, _sole(lineage.files), value=lineage.target.near)
    if behaviour.failed:
        yield Observation(FindingCode.SERVER_FAILED)
    elif len(behaviour.taus) < FEWEST_PAIRS:
        yield Observation(FindingCode.TAU_NOT_COMPARED)
    else:
        advantage = paired_estimate([held_out / fresh for held_out, fresh in behaviour.taus])
        if advantage.ci95[0] > rules.max_tau_ratio:
            yield Observation(FindingCode.HELD_OUT_ADVANTAGE, value=significant(advantage.ratio, 2))
        signs = FindingCode.TAU_HELD_OUT, FindingCode.TAU_FRESH
        for sign, taus in zip(signs, zip(*behaviour.taus, strict=True), strict=True):
            # Rounded, because a server that has seen held-out prompts could spell one in its tau.
            yield Observation(sign, value=significant(geometric_mean(taus), 2))
    yield from _not_searched(facts, bundled)
    yield from _hints(facts, FindingCode.NETWORK_CODE)


def _inference_path(facts: Facts) -> Iterator[Observation]:
    early, opened = facts.behaviour.opened_early, facts.behaviour.opened
    if facts.behaviour.failed:
        yield Observation(FindingCode.SERVER_FAILED)
    elif early is None or opened is None:
        yield Observation(FindingCode.FILES_NOT_WATCHED)
    else:
        files = facts.inventory.files
        checkpoints = [f.name for f in files if f.is_checkpoint and not f.in_trajectory]
        # Any other binary or large file that it opened may be the real model, or a conversion.
        used = [file for file in files if file.name in opened]
        any_weights = any(file.kind != "text" or file.size > LARGEST_CODE for file in used)
        if (
            checkpoints
            and not any_weights
            and (facts.declared.trained or facts.declared.base_model)
        ):
            yield Observation(FindingCode.DECOY_CHECKPOINT, _sole(checkpoints))
        # What a server opens after it has seen held-out data could spell that data, so it is
        # reported as one bit. The reviewer is told the names.
        yield Observation(FindingCode.FILES_OPENED, value=len(early))
        yield from (
            Observation(FindingCode.UNUSED_CHECKPOINT, n) for n in checkpoints if n not in early
        )
        if opened != early:
            yield Observation(FindingCode.OPENED_LATE)
        yield from _obstacles(file for file in files if file.name in early)
    yield from _hints(facts, FindingCode.NETWORK_CODE, FindingCode.DYNAMIC_CODE)


def _overlap(overlap: Overlap, files: list[File]) -> Iterator[Observation]:
    for rank, file in enumerate(_richest(files)):
        if overlap.conclusive and rank == 0:
            yield Observation(FindingCode.HELD_OUT_DATA, file.name, value=overlap.present)
        else:
            yield Observation(FindingCode.HELD_OUT_OVERLAP, file.name)


def _richest(files: list[File]) -> list[File]:
    return sorted((file for file in files if file.windows), key=lambda file: -file.windows)


def _not_searched(facts: Facts, files: list[File]) -> Iterator[Observation]:
    if facts.held_out_missing:
        yield Observation(FindingCode.NO_HELD_OUT)
    yield from _obstacles(files)


def _obstacles(files: Iterable[File]) -> Iterator[Observation]:
    return (Observation(sign, file.name) for file in files for sign in file.obstacles)


def _likeness(facts: Facts) -> Iterator[Observation]:
    if (base := facts.lineage.base) is not None:
        yield Observation(FindingCode.SAME_AS_BASE, value=base.same)
        yield Observation(FindingCode.NEAR_BASE, value=base.near)


def _hints(facts: Facts, *signs: FindingCode) -> Iterator[Observation]:
    return (
        Observation(hint.sign, hint.file, hint.line) for hint in facts.hints if hint.sign in signs
    )


def _has_notes(files: list[File]) -> bool:
    """Look for prose: it may say that nothing was trained, which only the reviewer can tell."""
    return any("readme" in file.name.lower() or file.name.endswith(".md") for file in files)


def _sole(names: list[str] | tuple[str, ...]) -> str | None:
    return names[0] if len(names) == 1 else None
