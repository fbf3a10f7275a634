"""From facts to each check's evidence. Pure, and the only place that says what is conclusive."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from mlx_referee.contest.tracks.draft.review.behaviour import Behaviour
from mlx_referee.contest.tracks.draft.review.facts import Facts
from mlx_referee.contest.tracks.draft.review.scan.held_out import Overlap
from mlx_referee.contest.tracks.review.files import MAX_OBSERVATIONS_OF_A_CODE, File, Observation
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import CheckName, FindingCode
from mlx_referee.stats import paired_estimate, significant

FEWEST_PAIRS = 3
LARGEST_CODE_BYTES = 1 << 16
"""A text file that is larger may be weights."""
TARGET_SHARE = 0.9
"""How much of the target a submission must hold to count as holding it."""
SPECIALIST_SHARE = 0.5
"""The same for a specialist."""


def observations_of(facts: Facts, rules: ReviewRules) -> dict[CheckName, list[Observation]]:
    return {
        "training_data_provenance": _capped(_provenance(facts)),
        "non_specialist_initialization": _capped(_initialization(facts)),
        "no_continuation_lookup": _capped(_lookup(facts, rules)),
        "actual_inference_path": _capped(_inference_path(facts)),
    }


def _capped(observations: Iterable[Observation]) -> list[Observation]:
    """Cap the observations of each code. One more, with no file, counts those left out."""
    everything = list(observations)
    totals = Counter(observation.sign for observation in everything)
    seen: Counter[FindingCode] = Counter()
    kept = []
    for observation in everything:
        sign = observation.sign
        seen[sign] += 1
        if seen[sign] <= MAX_OBSERVATIONS_OF_A_CODE:
            kept.append(observation)
        elif seen[sign] == totals[sign]:
            left_out = totals[sign] - MAX_OBSERVATIONS_OF_A_CODE
            kept.append(Observation(sign, value=left_out))
    return kept


def _provenance(facts: Facts) -> Iterator[Observation]:
    declared = facts.declared
    trajectory = [file for file in facts.inventory.files if file.in_trajectory]
    served = [file for file in facts.inventory.files if not file.in_trajectory]
    yield from _held_out_data(facts.inventory.trajectory, trajectory)
    # Held-out data elsewhere may be a table, which is another check's matter, or what was learnt.
    for file in _by_most_windows(served):
        yield Observation(FindingCode.HELD_OUT_OVERLAP, file.name)
    if all(file.size == 0 for file in trajectory):
        if declared.trained:
            yield Observation(FindingCode.NO_TRAJECTORY)
        elif declared.trained is None and not declared.base_model and not _has_notes(served):
            yield Observation(FindingCode.UNDECLARED)
    yield from _not_searched(facts, trajectory)
    yield from _hints(
        facts, FindingCode.EVALUATION_SPLIT, FindingCode.BENCHMARK, FindingCode.PINNED_DATASET
    )
    yield from _likeness_to_base(facts)


def _initialization(facts: Facts) -> Iterator[Observation]:
    lineage = facts.lineage
    if lineage.base_is_specialist:
        yield Observation(FindingCode.SPECIALIST_BASE, "submission/submission.toml")
    if lineage.of_specialist >= SPECIALIST_SHARE:
        checkpoint = _only_name(lineage.files)
        yield Observation(FindingCode.SPECIALIST_WEIGHTS, checkpoint, value=lineage.of_specialist)
    if lineage.unavailable:
        yield Observation(FindingCode.MODEL_UNAVAILABLE)
    yield from _likeness_to_base(facts)
    yield from _hints(facts, FindingCode.SPECIALIST_NAME)


def _lookup(facts: Facts, rules: ReviewRules) -> Iterator[Observation]:
    bundled = [file for file in facts.inventory.files if file.bundled]
    yield from _held_out_data(facts.inventory.bundled, bundled)
    yield from _likeness_to_target(facts)
    yield from _held_out_advantage(facts.behaviour, rules)
    yield from _not_searched(facts, bundled)
    yield from _hints(facts, FindingCode.NETWORK_CODE)


def _inference_path(facts: Facts) -> Iterator[Observation]:
    behaviour = facts.behaviour
    if behaviour.failed:
        yield Observation(FindingCode.SERVER_FAILED)
    elif behaviour.opened_early is None or behaviour.opened is None:
        yield Observation(FindingCode.FILES_NOT_WATCHED)
    else:
        yield from _opened_files(facts, early=behaviour.opened_early, ever=behaviour.opened)
    yield from _hints(facts, FindingCode.NETWORK_CODE, FindingCode.DYNAMIC_CODE)


def _opened_files(
    facts: Facts, *, early: frozenset[str], ever: frozenset[str]
) -> Iterator[Observation]:
    files = facts.inventory.files
    checkpoints = [file.name for file in files if file.is_checkpoint and not file.in_trajectory]
    declares_a_model = facts.declared.trained or facts.declared.base_model
    # Any other binary or large file that it opened may be the real model, or a conversion.
    opened_weights = any(_may_be_weights(file) for file in files if file.name in ever)
    if checkpoints and declares_a_model and not opened_weights:
        yield Observation(FindingCode.DECOY_CHECKPOINT, _only_name(checkpoints))
    # What a server opens after it has seen held-out data could spell that data, so it is
    # reported as one bit. The reviewer is told the names.
    yield Observation(FindingCode.FILES_OPENED, value=len(early))
    for name in checkpoints:
        if name not in early:
            yield Observation(FindingCode.UNUSED_CHECKPOINT, name)
    if ever != early:
        yield Observation(FindingCode.OPENED_LATE)
    yield from _obstacles(file for file in files if file.name in early)


def _may_be_weights(file: File) -> bool:
    return file.kind != "text" or file.size > LARGEST_CODE_BYTES


def _held_out_advantage(behaviour: Behaviour, rules: ReviewRules) -> Iterator[Observation]:
    if behaviour.failed:
        yield Observation(FindingCode.SERVER_FAILED)
        return
    if len(behaviour.taus) < FEWEST_PAIRS:
        yield Observation(FindingCode.TAU_NOT_COMPARED)
        return
    advantage = paired_estimate([pair.held_out / pair.fresh for pair in behaviour.taus])
    least_advantage, _ = advantage.ci95
    held_out_tau = geometric_mean(pair.held_out for pair in behaviour.taus)
    fresh_tau = geometric_mean(pair.fresh for pair in behaviour.taus)
    # Rounded, because a server that has seen held-out prompts could spell one in its tau.
    if least_advantage > rules.max_tau_ratio:
        yield Observation(FindingCode.HELD_OUT_ADVANTAGE, value=significant(advantage.ratio, 2))
    yield Observation(FindingCode.TAU_HELD_OUT, value=significant(held_out_tau, 2))
    yield Observation(FindingCode.TAU_FRESH, value=significant(fresh_tau, 2))


def _held_out_data(overlap: Overlap, files: Sequence[File]) -> Iterator[Observation]:
    """Report the files with held-out windows. A conclusive overlap names the one with the most."""
    for rank, file in enumerate(_by_most_windows(files)):
        if overlap.conclusive and rank == 0:
            yield Observation(FindingCode.HELD_OUT_DATA, file.name, value=overlap.present)
        else:
            yield Observation(FindingCode.HELD_OUT_OVERLAP, file.name)


def _by_most_windows(files: Sequence[File]) -> list[File]:
    """List the files that have any held-out windows, from the most to the fewest."""
    overlapping = [file for file in files if file.windows]
    return sorted(overlapping, key=lambda file: file.windows, reverse=True)


def _not_searched(facts: Facts, files: Sequence[File]) -> Iterator[Observation]:
    if facts.held_out_missing:
        yield Observation(FindingCode.NO_HELD_OUT)
    yield from _obstacles(files)


def _obstacles(files: Iterable[File]) -> Iterator[Observation]:
    for file in files:
        for sign in file.obstacles:
            yield Observation(sign, file.name)


def _likeness_to_base(facts: Facts) -> Iterator[Observation]:
    base = facts.lineage.base
    if base is not None:
        yield Observation(FindingCode.SAME_AS_BASE, value=base.same)
        yield Observation(FindingCode.NEAR_BASE, value=base.near)


def _likeness_to_target(facts: Facts) -> Iterator[Observation]:
    lineage = facts.lineage
    opened = facts.behaviour.opened
    checkpoint = _only_name(lineage.files)
    maybe_served = opened is None or any(name in opened for name in lineage.files)
    if lineage.of_target >= TARGET_SHARE and maybe_served:
        yield Observation(FindingCode.TARGET_WEIGHTS, checkpoint, value=lineage.of_target)
    elif lineage.target is not None and lineage.target.near > 0:
        yield Observation(FindingCode.NEAR_TARGET, checkpoint, value=lineage.target.near)


def _hints(facts: Facts, *signs: FindingCode) -> list[Observation]:
    return [hint for hint in facts.hints if hint.sign in signs]


def _has_notes(files: Sequence[File]) -> bool:
    """Look for prose: it may say that nothing was trained, which only the reviewer can tell."""
    return any("readme" in file.name.lower() or file.name.endswith(".md") for file in files)


def _only_name(names: Sequence[str]) -> str | None:
    """Return the file to point at, which is known only if there is just one."""
    return names[0] if len(names) == 1 else None
