"""How many workers a machine has room for. Pure."""

from mlx_referee.formats.types import USABLE_SHARE, Amount


def usable_memory_gb(host_gb: Amount, card_gb: Amount | None) -> float:
    """A worker has to fit both on the host and in what its GPU can hold, if it has one."""
    return USABLE_SHARE * min(host_gb, card_gb or host_gb)


def pairs_that_fit(worker_gb: float, usable_gb: float) -> int:
    return int(usable_gb / (2 * worker_gb))
