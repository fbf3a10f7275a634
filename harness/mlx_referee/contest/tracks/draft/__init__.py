"""The draft track: guess the target model's next tokens."""

from mlx_referee.contest.tracks.draft import golden, replay, scoring, summary, totals
from mlx_referee.contest.tracks.track import Traits
from mlx_referee.formats.challenge import PUBLIC_CONVERSATIONS
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.private import DraftBundle


class DraftTrack:
    traits = Traits(
        required_files=("serve.sh",),
        public_texts=PUBLIC_CONVERSATIONS,
        read_texts=read_conversations,
        read_golden=golden.read_golden,
        bundle_kind=DraftBundle,
        timed=False,
        reviewed=True,
        par=0,
        unit="",
        lede="How well, from 0 to 1, each drafter predicts",
    )
    scoring = scoring.RULES
    fit_lengths = staticmethod(golden.fit_lengths)
    plan_hidden = staticmethod(golden.plan_hidden)
    record = staticmethod(golden.make_golden)
    data_faults = staticmethod(golden.data_faults)
    measure = staticmethod(replay.measure)
    sum_up = staticmethod(totals.sum_up)
    coverage_faults = staticmethod(golden.coverage_faults)
    describe = staticmethod(summary.describe)
    summarise = staticmethod(summary.summarise)
