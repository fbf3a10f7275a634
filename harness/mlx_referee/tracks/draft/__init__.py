"""The draft track: guess the target model's next tokens."""

from mlx_referee.formats.challenge import PUBLIC_CONVERSATIONS
from mlx_referee.formats.conversation_files import read_conversations
from mlx_referee.formats.private import DraftBundle
from mlx_referee.tracks.draft import cases, golden, measure, scoring, summary


class DraftTrack:
    required_files: tuple[str, ...] = ("serve.sh",)
    transforms = False
    reviewed = True
    public_texts = PUBLIC_CONVERSATIONS
    bundle_kind = DraftBundle

    read_texts = staticmethod(read_conversations)
    read_golden = staticmethod(cases.read_golden)
    make_golden = staticmethod(golden.make_golden)
    bundle_order = staticmethod(golden.bundle_order)
    make_bundle = staticmethod(golden.make_bundle)
    golden_faults = staticmethod(cases.golden_faults)
    bundle_faults = staticmethod(cases.bundle_faults)
    describe = staticmethod(cases.describe)
    measure = staticmethod(measure.measure)
    coverage_faults = staticmethod(cases.coverage_faults)
    score = staticmethod(scoring.assess)
    summarise = staticmethod(summary.summarise)
