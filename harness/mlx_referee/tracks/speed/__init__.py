"""The speed track: the same model on a faster runtime."""

from mlx_referee.formats import corpus
from mlx_referee.formats.challenge import PUBLIC_TEXTS
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle
from mlx_referee.tracks.speed import bundle, cases, golden, measure, scoring, summary
from mlx_referee.tracks.track import BASELINE_FILES


class SpeedTrack:
    required_files: tuple[str, ...] = BASELINE_FILES
    transforms = True
    reviewed = False
    public_texts = PUBLIC_TEXTS
    bundle_kind = Bundle

    read_texts = staticmethod(corpus.read_texts)
    read_golden = staticmethod(read_golden)
    make_golden = staticmethod(golden.make_golden)
    bundle_order = staticmethod(bundle.bundle_order)
    make_bundle = staticmethod(bundle.make_bundle)
    golden_faults = staticmethod(cases.golden_faults)
    bundle_faults = staticmethod(bundle.bundle_faults)
    describe = staticmethod(cases.describe)
    measure = staticmethod(measure.measure)
    coverage_faults = staticmethod(cases.coverage_faults)
    score = staticmethod(scoring.assess)
    summarise = staticmethod(summary.summarise)
