"""What a record is of: the machine, the toolchains, the digests of the inputs, and the shard."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.settings import MAX_TOOLCHAINS
from mlx_referee.formats.types import USABLE_SHARE, Amount, Count, Device, Label, Name, Part, Sha256

MAX_SHARDS = 256


class Versions(Part, frozen=True, kw_only=True):
    referee: Label
    python: Label
    mlx: Label | None
    mlx_lm: Label | None
    numpy: Label

    @property
    def summary(self) -> str:
        named = {"referee": self.referee, "mlx": self.mlx, "mlx-lm": self.mlx_lm}
        return ", ".join(f"{name} {version}" for name, version in named.items() if version)


class Machine(Part, frozen=True, kw_only=True):
    """What the workers ran on. `compile` is false where no C++ compiler backs mx.compile."""

    system: Label
    processor: Label
    cores: Count
    memory_gb: Amount
    device: Device
    device_name: Label
    card_memory_gb: Amount | None = None
    """What the GPU can hold: a card's own memory, or the working set that Metal recommends."""
    blas: Label
    blas_tuned: bool
    threads: Count
    compile: bool
    sandbox: Name
    freezer: Literal["cgroup", "signals"]
    versions: Versions

    @property
    def backend(self) -> str:
        """What does the arithmetic, in words."""
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return self.device_name or f"{self.blas}, {threads}"

    @property
    def hardware(self) -> str:
        """What its kernels are compiled for."""
        return self.device_name or self.processor

    @property
    def memory_cap_gb(self) -> float:
        """The most that one worker may take. Past Metal's working set it is slow, but it runs."""
        if self.device == "metal" or not self.card_memory_gb:
            return USABLE_SHARE * self.memory_gb
        return USABLE_SHARE * min(self.memory_gb, self.card_memory_gb)


class ToolchainVersion(Part, frozen=True, kw_only=True):
    """What a compiler says that its version is. For a folder, a digest of its files."""

    name: Label
    version: Label


ToolchainVersions = Annotated[tuple[ToolchainVersion, ...], Meta(max_length=MAX_TOOLCHAINS)]


def describe_toolchains(toolchains: ToolchainVersions) -> str:
    return "; ".join(f"{each.name}: {each.version}" for each in toolchains)


class Digests(Part, frozen=True, kw_only=True):
    """What exactly was judged, by what, and against what. A `rival` takes the baseline's side."""

    challenge: Sha256
    harness: Sha256
    model: Sha256
    golden: Sha256
    questions: Sha256 | None
    bundle: Sha256 | None
    baseline: Sha256
    submission: Sha256
    rival: Sha256 | None = None


ShardNumber = Annotated[int, Meta(ge=1, le=MAX_SHARDS)]


class Shard(Part, frozen=True, kw_only=True):
    """One machine's share of a run. `run_id` and `run_attempt` are the workflow's, if any."""

    index: ShardNumber
    count: ShardNumber
    run_id: Label = ""
    run_attempt: Count = 1


def shard_of(session: int, count: int) -> int:
    return session % count + 1
