"""What the user asked of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlx_referee.compare.plan import Work
from mlx_referee.compare.side_options import OptionValues

DEFAULT_ENGINE = "mlx-lm"


@dataclass(frozen=True)
class CompareOptions:
    base: str | None
    head: str | None
    """Both are None if what is installed is checked against itself."""
    models: Sequence[str]
    repo: Path
    engine: str
    head_engine: str | None
    work: Work
    texts: Sequence[Path]
    max_slowdown: float
    device: Literal["auto", "cpu", "gpu"]
    bisect: bool
    encoding: str | None = None
    reference: str | None = None
    accept_change: bool = False
    trust_remote_code: bool = False
    command: str = ""
    head_models: Sequence[str] = ()
    base_options: OptionValues = field(default_factory=dict)
    head_options: OptionValues = field(default_factory=dict)
    max_kl: float | None = None
    limits_speed: bool = True

    @property
    def has_a_setup(self) -> bool:
        """Say whether a side has more than its code: a conversion, or options."""
        return bool(self.head_models or self.base_options or self.head_options)
