"""The one way to run git: bounded, never prompting, and with the token kept off the disk."""

import base64
import logging
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from mlx_referee.errors import RefereeError

_log = logging.getLogger(__name__)
MAX_LISTING_BYTES = 1 << 22
GIT_SECONDS = 600
_GIT = ("git", "--no-replace-objects", "--no-optional-locks", "-c", "core.fsmonitor=false")
# Inside a git hook, these would point every command at the caller's own repository.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(RefereeError):
    pass


def run_git(
    folder: Path,
    *arguments: str,
    settings: Iterable[tuple[str, str]] = (),
    env: Mapping[str, str] | None = None,
) -> str:
    """Run git with access to origin. Return its output, or raise GitError with its words."""
    _log.debug("Running git %s.", arguments[0])  # the rest may hold an address with a password
    try:
        done = subprocess.run(
            [*_GIT, "-C", str(folder), *arguments],
            env={**_environment([*settings, *_authorisation()]), **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git {arguments[0]} took over {GIT_SECONDS} s.") from None
    if done.returncode != 0:
        said = re.sub(r"//[^/\s]*@", "//", done.stderr.decode(errors="replace"))[-1000:].strip()
        raise GitError(f"git {arguments[0]} failed:\n{said}")
    return done.stdout.decode(errors="replace").strip()


def _authorisation() -> list[tuple[str, str]]:
    """Make settings that send the token only to GitHub, never to a disk or a command line."""
    token, server = os.environ.get("GITHUB_TOKEN"), os.environ.get("GITHUB_SERVER_URL")
    if not (token and server):
        return []
    login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    header = f"http.{server}/.extraheader"
    # The empty value clears a header that a checkout left, which would be sent as well.
    return [(header, ""), (header, f"Authorization: basic {login}")]


def _environment(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Build git's environment. `settings` follow the user's own, such as safe.directory."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    first = int(count) if (count := env.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    for index, (key, value) in enumerate(settings, start=first):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env | {"GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_COUNT": str(first + len(settings))}


@dataclass(frozen=True)
class Repository:
    root: Path
    prefix: str
    """The challenge's folder within the repository: empty, or ending in a slash."""
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def holding(cls, folder: Path) -> "Repository | None":
        outside = cls(folder, "")
        root, prefix = (
            outside.ask("rev-parse", flag) for flag in ("--show-toplevel", "--show-prefix")
        )
        return None if root is None or prefix is None else cls(Path(root), prefix)

    def fetching_into(self, folder: Path) -> "Repository":
        """Return this repository with new objects going to `folder`, not to the checkout."""
        folder.mkdir()
        own = self.root / str(self.ask("rev-parse", "--git-path", "objects"))
        (folder / "info").mkdir()
        (folder / "info" / "alternates").write_bytes(os.fsencode(own) + b"\n")
        return replace(self, env={"GIT_OBJECT_DIRECTORY": str(folder)})

    def ask(self, *arguments: str) -> str | None:
        """Return what git prints, up to a limit, or None if it fails."""
        try:
            with self.start(*arguments) as (process, output):
                printed = output.read(MAX_LISTING_BYTES)
                worked = len(printed) == MAX_LISTING_BYTES or process.wait() == 0
        except FileNotFoundError:
            return None
        return os.fsdecode(printed).rstrip("\n") if worked else None

    def resolve(self, ref: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def leads_to(self, commit: str, head: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", commit, head) is not None

    def fetch_pull_request(self, number: int) -> str:
        """Fetch a pull request, and return its head."""
        if (head := self.fetch(f"refs/pull/{number}/head")) is None:
            raise GitError(
                f"git could not fetch pull request {number} from origin. Check the number, the"
                " connection and the token."
            )
        return head

    def fetch(self, ref: str) -> str | None:
        flags = ("--quiet", "--no-tags", "--no-auto-gc", "--no-recurse-submodules")
        try:
            run_git(self.root, "fetch", *flags, "origin", ref, env=self.env)
        except GitError:
            return None
        return self.resolve("FETCH_HEAD")

    def clean_head(self) -> str | None:
        """Return the checked-out commit, if the challenge's folder is exactly as it has it."""
        folder = f":(literal){self.prefix}" if self.prefix else "."
        untouched = self.ask("ls-files", folder) and self.ask("status", "--porcelain", folder) == ""
        return self.resolve("HEAD") if untouched else None

    @contextmanager
    def start(self, *arguments: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        _log.debug("Running git %s.", arguments[0])
        command, pipe = [*_GIT, "-C", str(self.root), *arguments], subprocess.PIPE
        with subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env={**_environment(()), **self.env},
        ) as git:
            assert git.stdout is not None
            try:
                yield git, git.stdout
            finally:
                git.kill()
