"""What a verdict on servers rests on, and what it cannot rule out. Pure."""

from mlx_referee.compare.servers.addresses import is_url
from mlx_referee.formats.comparison import CheckDepth, Comparison

_DEPTHS: dict[CheckDepth, str] = {
    "top tokens": "The checks went by the best tokens' log-probabilities.",
    "text": (
        "A side gives no log-probabilities, so the checks went by greedy text, which shows only"
        " large faults."
    ),
}
_AT_A_URL = (
    "A server at a URL is never restarted or frozen, so other work on it, or a lucky start, is not"
    " ruled out."
)


def server_remarks(comparison: Comparison) -> list[str]:
    depths = {model.checked_by for model in comparison.models}
    remarks = [sentence for depth, sentence in _DEPTHS.items() if depth in depths]
    has_a_url = is_url(comparison.base.given) or is_url(comparison.head.given)
    if has_a_url and any(model.sessions for model in comparison.models):
        remarks.append(_AT_A_URL)
    return remarks
