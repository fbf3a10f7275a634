"""A challenge that is prepared on this machine, and the candidate that a run judges on it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Digests, Machine, Shard
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Bench, Engine

G = TypeVar("G", Golden, DraftGolden, Corpus)
AnyGolden = Golden | DraftGolden | Corpus


@dataclass(frozen=True, kw_only=True)
class RunContext(Bench):
    """A bench with a challenge prepared on it: its rules, its model and its baseline."""

    challenge: Challenge
    machine: Machine
    model_sha256: str
    baseline: Engine

    @property
    def stint_seconds(self) -> float:
        """A CUDA host's speed jumps quickly, so it gets short stints.

        They would cost too much on Metal, whose watch is slow, or if they cut into a pipeline.
        """
        if (given := self.challenge.workload.stint_seconds) != "auto":
            return given
        return 0.05 if self.device == "cuda" and self.challenge.track == "speed" else 0.15


@dataclass(frozen=True)
class Entry(Generic[G]):
    """A candidate, and what it is judged on."""

    candidate: Engine
    rival: Engine | None
    """Another submission, which is timed in the baseline's place."""
    mode: Mode
    plan: Plan
    shard: Shard | None
    digests: Digests
    public: G
    pool: G | None
    """The hidden cases. With these, the questions are hidden too."""
    questions: QuestionSet | None
