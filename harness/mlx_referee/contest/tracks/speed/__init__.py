"""The speed track: the same model on a faster runtime."""

from mlx_referee.contest.tracks.speed import (
    benchmark,
    cases,
    check,
    golden,
    noise_sample,
    scoring,
    summary,
    totals,
)
from mlx_referee.contest.tracks.track import BASELINE_FILES, Traits
from mlx_referee.formats.challenge import PUBLIC_TEXTS
from mlx_referee.formats.golden import read_golden
from mlx_referee.formats.private import Bundle
from mlx_referee.formats.text import read_texts


class SpeedTrack:
    traits = Traits(
        required_files=BASELINE_FILES,
        public_texts=PUBLIC_TEXTS,
        read_texts=read_texts,
        read_golden=read_golden,
        bundle_kind=Bundle,
        timed=True,
        reviewed=False,
        par=1,
        unit="×",
        lede="How much faster than the baseline each runtime runs",
    )
    scoring = scoring.RULES
    fit_lengths = staticmethod(cases.fit_lengths)
    plan_hidden = staticmethod(cases.plan_hidden)
    record = staticmethod(golden.make_golden)
    data_faults = staticmethod(cases.data_faults)
    measure = staticmethod(benchmark.measure)
    sum_up = staticmethod(totals.sum_up)
    check = staticmethod(check.check)
    sample_noise = staticmethod(noise_sample.sample_noise)
    coverage_faults = staticmethod(cases.coverage_faults)
    describe = staticmethod(summary.describe)
    summarise = staticmethod(summary.summarise)
