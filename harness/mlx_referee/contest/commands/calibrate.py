"""`referee calibrate`: the baseline against itself, to learn what this runner can resolve."""

from pathlib import Path
from time import monotonic

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.commands.calibration_plot import calibration_svg
from mlx_referee.contest.commands.options import CalibrateOptions
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import timed_track
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge_to_run
from mlx_referee.formats.identity import MAX_SHARDS
from mlx_referee.formats.score import Row
from mlx_referee.formats.settings import MAX_SESSIONS
from mlx_referee.measure.sample_size import Noise, TimedPart, balanced_counts
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.files import check_writable_file, write_atomically

USUAL_PRECISIONS = (0.05, 0.02, 0.01, 0.005)


def calibrate(source: Path, options: CalibrateOptions, progress: Progress) -> list[Row]:
    challenge = read_challenge_to_run(source)
    track, public = timed_track(challenge, "calibrate"), read_public_data(challenge, source).golden
    if options.sessions % 2 or not 4 <= options.sessions <= MAX_SESSIONS:
        raise UsageError(f"--sessions must be an even number from 4 to {MAX_SESSIONS}.")
    if not 1 <= options.shards <= MAX_SHARDS:
        raise UsageError(f"--shards must be from 1 to {MAX_SHARDS}.")
    check_writable_file(options.plot, "--plot")
    with (
        machine_lock(progress),
        baseline_context(challenge, source, progress) as context,
        variant(context, options.submission or source / "baseline") as twin,
    ):
        began = monotonic()
        sample = track.sample_noise(context, twin, public, options.sessions)
        seconds = (monotonic() - began) / options.sessions
    sessions, found = sample.sessions, sample.scored
    noise = Noise(found.session_scores, seconds, options.shards)
    rounds = 1 if context.device == "cpu" else challenge.gpu_rounds
    planned = max(rounds * challenge.official.sessions, 4)
    needed, (low, high) = noise.sessions_for(options.precision), found.score.ci95

    counts = range(4, max(2 * planned, min(2 * (needed or 0), 200), 12) + 1, 2)
    curve = [(count, noise.half_width(count), noise.minutes(count)) for count in counts]
    plot = calibration_svg(noise.scores, curve, planned, options.precision)
    write_atomically(options.plot, plot.encode())
    if options.write and needed is not None:
        update_settings(source, official={"sessions": needed})
        if rounds > 1:  # or a run would have that many times more than it needs
            update_settings(source, workload={"gpu_repeats": 1})
        progress.note(f"official.sessions is now {needed}. Commit challenge.toml.")
        if challenge.private.sha256 and needed > challenge.official.sessions:
            progress.warn(
                "The hidden pool may be too small for that. Run `referee private --check`."
            )
    elif options.write:
        progress.warn("No number of sessions reaches that precision, so nothing was changed.")
    sizes = balanced_counts(sample.parts)
    if options.resize and sizes != [part.count for part in sample.parts]:
        update_settings(source, **sample.resized(sizes))
        remake = (
            " Run `referee golden` and `referee private` again." if track.traits.recorded else ""
        )
        progress.note(f"The short parts are now longer.{remake} Then calibrate once more.")
    return [
        Row(
            "The submission" if options.submission else "Baseline against itself",
            f"{found.score.ratio:.3f} ({low:.3f} to {high:.3f})",
        ),
        Row("Schedule", f"{sessions[0].schedule}, frozen by {context.machine.freezer}"),
        Row("Noise", f"{noise.spread:.2%} a session, from {len(sessions)} of {seconds:.0f} s each"),
        *map(_part_row, sample.parts, sizes),
        Row(
            f"An official run of {planned} sessions"
            + (f" on {options.shards} machines" if options.shards > 1 else ""),
            f"±{noise.half_width(planned):.1%}; detects a speedup of"
            f" {noise.detectable(planned):.1%}; {noise.minutes(planned):.0f} min",
        ),
        *(_cost(noise, wanted) for wanted in sorted({*USUAL_PRECISIONS, options.precision})[::-1]),
        Row("Plot", str(options.plot)),
    ]


def _part_row(part: TimedPart, size: int) -> Row:
    text = f"{part.spread:.2%} a session, from {part.seconds:.2g} s of it"
    advice = f"; too short: raise {part.setting} to {size}" if size > part.count else ""
    return Row(f"Noise of {part.name}", text + advice)


def _cost(noise: Noise, precision: float) -> Row:
    sessions = noise.sessions_for(precision)
    cost = sessions and f"{sessions} sessions, {noise.minutes(sessions):.0f} min"
    return Row(f"For ±{100 * precision:g}%", cost or f"over {MAX_SESSIONS} sessions")
