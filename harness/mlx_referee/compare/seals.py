"""Tells whether a report's page is as a referee wrote it, and of which comparison.

Releases word their pages differently, so a page cannot be checked by writing it again. Its last
line is a seal: a comment with the digests of its comparison and of its own text.
"""

import hashlib
import re

from mlx_referee.formats.comparison import Comparison
from mlx_referee.formats.documents import document_digest

_START = "<!-- mlx-referee report "
_DIGEST = "[0-9a-f]{64}"
_SEAL = re.compile(
    rf"(?P<covered>{_START}comparison=(?P<comparison>{_DIGEST}) )"
    rf"sha256=(?P<sha256>{_DIGEST}) -->\n?\Z"
)


def sealed(text: str, comparison: Comparison) -> str:
    covered = f"{text}{_START}comparison={document_digest(comparison)} "
    return f"{covered}sha256={_sha256(covered)} -->\n"


def has_seal(text: str) -> bool:
    """Say whether a page was sealed, even if it has been edited since."""
    return _START in text


def sealed_digest(text: str) -> str | None:
    """Return the digest of a page's comparison, unless it has no seal or has been edited."""
    seal = _SEAL.search(text)
    if seal is None:
        return None
    covered = text[: seal.end("covered")]
    if _sha256(covered) != seal["sha256"]:
        return None
    return seal["comparison"]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
