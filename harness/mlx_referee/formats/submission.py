"""submission.toml: files too large for git, which setup fetches into the submission."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Commit, Document, Part, RepoId, Sha256

FILE_NAME = "submission.toml"
RelativePath = Annotated[
    str,
    Meta(
        pattern="^[A-Za-z0-9_][A-Za-z0-9._-]{0,99}(/[A-Za-z0-9_][A-Za-z0-9._-]{0,99}){0,7}$",
        description="a relative path of plain names, none starting with a dot",
    ),
]


class LargeFile(Part, frozen=True, kw_only=True):
    """`filename` in `repo` at `revision` appears at `path` in the submission."""

    path: RelativePath
    repo: RepoId
    revision: Commit
    filename: RelativePath
    sha256: Sha256


class Submission(Document, frozen=True, kw_only=True):
    """What a submission declares in its optional submission.toml.

    A drafter names the model that it started from, or says `trained = false`.
    """

    SCHEMA = "submission"
    TYPED = True

    base_model: RepoId | None = None
    base_revision: Commit | None = None
    trained: bool | None = None
    files: Annotated[tuple[LargeFile, ...], Meta(max_length=100)] = ()
