"""Gets the pinned private bundle, and checks that it can serve the challenge."""

from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import FILE_NAME, Challenge, read_challenge
from mlx_referee.formats.documents import D, DocumentError, parse_json, read_document, to_document
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.private import BUNDLE_NAME, Bundle
from mlx_referee.services.store import fetch_pinned, is_url, open_store
from mlx_referee.tracks import track_of


def pinned_digest(challenge: Challenge, source: Path) -> str:
    if challenge.private.sha256 is None:
        raise DocumentError(
            source / FILE_NAME, "private.sha256: is missing. Make a bundle with `referee private`."
        )
    return challenge.private.sha256


def parse_private(kind: type[D], content: bytes) -> D:
    """No fault quotes the content."""
    source = f"the private {kind.SCHEMA}"
    return to_document(
        kind, parse_json(content.decode(errors="replace"), source), source, quote=False
    )


def check_bundle(challenge: Challenge, bundle: Bundle, public: Golden) -> None:
    faults = track_of(challenge).bundle_faults(challenge, bundle)
    if bundle.golden.model_sha256 != public.model_sha256:
        faults.append("model_sha256: belongs to another model than the challenge's.")
    published = {case.prompt_tokens for case in public.cases}
    if any(case.prompt_tokens in published for case in bundle.golden.cases):
        faults.append("cases: a hidden prompt is also in the public golden.")
    if faults:
        raise DocumentError(
            "the private bundle",
            *(f"{fault} Remake it with `referee private`." for fault in faults),
        )


def bundles_at(location: str, challenge: Path | None) -> dict[str, Bundle]:
    """By file name without its suffix: every bundle in a folder, or a bucket's pinned one."""
    if is_url(location):
        if challenge is None:
            raise UsageError("--private with a URL needs --challenge, which pins the bundle.")
        pin = pinned_digest(read_challenge(challenge), challenge)
        return {pin: parse_private(Bundle, fetch_pinned(open_store(location), Bundle, pin))}
    path = Path(location).expanduser()
    files = (
        [path] if path.is_file() else [p for p in path.glob("*") if BUNDLE_NAME.fullmatch(p.name)]
    )
    if not files:
        raise UsageError(f"--private {path}: holds no bundle. Name the folder that has it.")
    return {file.stem: read_document(Bundle, file) for file in files}
