"""The speed track: the same model on a faster runtime."""

from mlx_referee.tracks.speed import cases, golden, measure, scoring, summary


class SpeedTrack:
    required_files: tuple[str, ...] = ("runtime.py", "transform.py")

    make_golden = staticmethod(golden.make_golden)
    golden_faults = staticmethod(cases.golden_faults)
    bundle_faults = staticmethod(cases.bundle_faults)
    measure = staticmethod(measure.measure)
    score = staticmethod(scoring.assess)
    summarise = staticmethod(summary.summarise)
