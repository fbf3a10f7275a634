"""The generate track: the same model, generating freely, timed from request to last token."""

from mlx_referee.contest.tracks.generate import (
    benchmark,
    check,
    corpus,
    noise_sample,
    scoring,
    summary,
    totals,
)
from mlx_referee.contest.tracks.track import BASELINE_FILES, Traits
from mlx_referee.formats.challenge import PUBLIC_TEXTS
from mlx_referee.formats.corpus import read_material
from mlx_referee.formats.private import CorpusBundle


class GenerateTrack:
    traits = Traits(
        required_files=BASELINE_FILES,
        public_texts=PUBLIC_TEXTS,
        read_texts=read_material,
        read_golden=corpus.read_corpus,
        bundle_kind=CorpusBundle,
        timed=True,
        recorded=False,
        reviewed=False,
        par=1,
        unit="×",
        lede="How much faster than the baseline each runtime generates with",
    )
    scoring = scoring.RULES
    fit_lengths = staticmethod(corpus.fit_lengths)
    plan_hidden = staticmethod(corpus.plan_hidden)
    record = staticmethod(corpus.record)
    data_faults = staticmethod(corpus.data_faults)
    measure = staticmethod(benchmark.measure)
    sum_up = staticmethod(totals.sum_up)
    check = staticmethod(check.check)
    sample_noise = staticmethod(noise_sample.sample_noise)
    coverage_faults = staticmethod(corpus.coverage_faults)
    summarise = staticmethod(summary.summarise)
    describe = staticmethod(summary.describe)
