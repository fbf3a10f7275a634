"""`referee calibrate`: the baseline against itself, to learn what this runner can resolve."""

from pathlib import Path
from time import monotonic

from mlx_referee.contest.commands.baseline import baseline_context, variant
from mlx_referee.contest.commands.calibration_plot import calibration_svg
from mlx_referee.contest.commands.options import CalibrateOptions
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.tracks import timed_track
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge_to_run
from mlx_referee.formats.identity import MAX_SHARDS
from mlx_referee.formats.score import Row
from mlx_referee.formats.settings import MAX_SESSIONS
from mlx_referee.measure.sample_size import SessionNoise, TimedPart, balanced_counts
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock
from mlx_referee.storage.files import check_writable_file, write_atomically

USUAL_PRECISIONS = (0.05, 0.02, 0.01, 0.005)


def calibrate(source: Path, options: CalibrateOptions, progress: Progress) -> list[Row]:
    challenge = read_challenge_to_run(source)
    track = timed_track(challenge, "calibrate")
    public = read_public_data(challenge, source).golden
    track.require_current(challenge, public)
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
    noise = SessionNoise(sample.overall.by_session, seconds, options.shards)
    rounds = challenge.gpu_rounds if context.on_gpu else 1
    planned = max(rounds * challenge.official.sessions, 4)
    needed = noise.sessions_for(options.precision)

    _write_plot(options, noise, planned, needed)
    if options.write:
        _write_sessions(source, context, needed)
    sizes = balanced_counts(sample.parts)
    if options.resize and sizes != [part.count for part in sample.parts]:
        update_settings(source, **sample.resized(sizes))
        steps = " ".join([*track.steps_after_resizing, "Then calibrate once more."])
        progress.note(f"The short parts are now longer. {steps}")

    estimate = sample.overall.estimate
    low, high = estimate.ci95
    timed = "The submission" if options.submission else "Baseline against itself"
    precisions = sorted({*USUAL_PRECISIONS, options.precision}, reverse=True)
    return [
        Row(timed, f"{estimate.ratio:.3f} ({low:.3f} to {high:.3f})"),
        Row("Schedule", f"{sample.sessions[0].schedule}, frozen by {context.machine.freezer}"),
        Row(
            "Noise",
            f"{noise.spread:.2%} a session, from {options.sessions} of {seconds:.0f} s each",
        ),
        *(_part_row(part, size) for part, size in zip(sample.parts, sizes, strict=True)),
        _official_run_row(noise, planned),
        *(_cost_row(noise, precision) for precision in precisions),
        Row("Plot", str(options.plot)),
    ]


def _write_plot(
    options: CalibrateOptions, noise: SessionNoise, planned: int, needed: int | None
) -> None:
    most = max(2 * planned, min(2 * (needed or 0), 200), 12)
    counts = range(4, most + 1, 2)
    curve = [(count, noise.half_width(count), noise.minutes(count)) for count in counts]
    plot = calibration_svg(noise.scores, curve, planned, options.precision)
    write_atomically(options.plot, plot.encode())


def _write_sessions(source: Path, context: RunContext, needed: int | None) -> None:
    challenge = context.challenge
    progress = context.progress
    if needed is None:
        progress.warn("No number of sessions reaches that precision, so nothing was changed.")
        return
    update_settings(source, official={"sessions": needed})
    if context.on_gpu and challenge.gpu_rounds > 1:  # or a run would have that many times too many
        update_settings(source, workload={"gpu_repeats": 1})
    progress.note(f"official.sessions is now {needed}. Commit challenge.toml.")
    warning = timed_track(challenge, "calibrate").more_sessions_warning(challenge)
    if warning and needed > challenge.official.sessions:
        progress.warn(warning)


def _part_row(part: TimedPart, size: int) -> Row:
    text = f"{part.spread:.2%} a session, from {part.seconds:.2g} s of it"
    advice = f"; too short: raise {part.setting} to {size}" if size > part.count else ""
    return Row(f"Noise of {part.name}", text + advice)


def _official_run_row(noise: SessionNoise, sessions: int) -> Row:
    machines = f" on {noise.shards} machines" if noise.shards > 1 else ""
    return Row(
        f"An official run of {sessions} sessions{machines}",
        f"±{noise.half_width(sessions):.1%}; detects a speedup of"
        f" {noise.detectable(sessions):.1%}; {noise.minutes(sessions):.0f} min",
    )


def _cost_row(noise: SessionNoise, precision: float) -> Row:
    label = f"For ±{100 * precision:g}%"
    sessions = noise.sessions_for(precision)
    if sessions is None:
        return Row(label, f"over {MAX_SESSIONS} sessions")
    return Row(label, f"{sessions} sessions, {noise.minutes(sessions):.0f} min")
