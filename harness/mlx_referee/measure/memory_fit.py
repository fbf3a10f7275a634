"""How many workers a machine has room for. Pure."""

from mlx_referee.formats.types import Amount

USABLE_SHARE = 0.9


def usable_memory_gb(host_gb: Amount, card_gb: Amount | None) -> float:
    """A worker has to fit both on the host and on a GPU's card, if that has memory of its own."""
    return USABLE_SHARE * min(host_gb, card_gb or host_gb)


def pairs_that_fit(worker_gb: float, usable_gb: float) -> int:
    return int(usable_gb / (2 * worker_gb))
