"""A challenge that is prepared on this machine, and the candidate that a run judges on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Digests, Machine, Shard
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.types import Mode
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.pairing import Cores

if TYPE_CHECKING:  # validating has no need of the sandboxes
    from mlx_referee.isolation.toolchains import AdmittedToolchain

G = TypeVar("G", Golden, DraftGolden, Corpus)
AnyGolden = Golden | DraftGolden | Corpus


@dataclass(frozen=True, kw_only=True)
class RunContext(Bench):
    """A bench with a challenge prepared on it: its rules, its model and its trusted engines."""

    is_contest = True

    challenge: Challenge
    machine: Machine
    model_sha256: str
    baseline: Engine
    reference: Engine
    stint_seconds: float
    toolchains: Sequence["AdmittedToolchain"] = ()
    spare_cores: Sequence[Cores] = ()
    """Where later sessions' workers may load ahead of time."""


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

    @property
    def hidden(self) -> bool:
        return self.pool is not None
