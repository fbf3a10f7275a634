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
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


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
    environment = _environment([*settings, *_authorisation()])
    environment.update(env or {})
    try:
        done = subprocess.run(
            [*_GIT, "-C", str(folder), *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git {arguments[0]} took over {GIT_SECONDS} s.") from None
    if done.returncode != 0:
        said = _without_logins(done.stderr.decode(errors="replace"))
        raise GitError(f"git {arguments[0]} failed:\n{said[-1000:].strip()}")
    return done.stdout.decode(errors="replace").strip()


def _without_logins(text: str) -> str:
    """Remove the name and the password from every address."""
    return re.sub(r"//[^/\s]*@", "//", text)


def _authorisation() -> list[tuple[str, str]]:
    """Make settings that send the token only to GitHub, never to a disk or a command line."""
    token = os.environ.get("GITHUB_TOKEN")
    server = os.environ.get("GITHUB_SERVER_URL")
    if not (token and server):
        return []
    login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    header = f"http.{server}/.extraheader"
    # The empty value clears a header that a checkout left, which would be sent as well.
    return [(header, ""), (header, f"Authorization: basic {login}")]


def _environment(settings: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Build git's environment. `settings` follow the user's own, such as safe.directory."""
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    count = env.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    for index, (key, value) in enumerate(settings, start=first):
        env[f"GIT_CONFIG_KEY_{index}"] = key
        env[f"GIT_CONFIG_VALUE_{index}"] = value
    env["GIT_CONFIG_COUNT"] = str(first + len(settings))
    env["GIT_TERMINAL_PROMPT"] = "0"
    return env


@dataclass(frozen=True)
class Repository:
    root: Path
    prefix: str
    """The challenge's folder within the repository: empty, or ending in a slash."""
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def holding(cls, folder: Path) -> "Repository | None":
        """Find the repository that `folder` is in, if there is one."""
        here = cls(folder, prefix="")
        root = here.ask("rev-parse", "--show-toplevel")
        prefix = here.ask("rev-parse", "--show-prefix")
        if root is None or prefix is None:
            return None
        return cls(Path(root), prefix)

    def fetching_into(self, folder: Path) -> "Repository":
        """Return this repository with new objects going to `folder`, not to the checkout."""
        folder.mkdir()
        own = self.root / str(self.ask("rev-parse", "--git-path", "objects"))
        (folder / "info").mkdir()
        (folder / "info" / "alternates").write_bytes(os.fsencode(own) + b"\n")
        return replace(self, env={"GIT_OBJECT_DIRECTORY": str(folder)})

    def ask(self, *arguments: str) -> str | None:
        """Return what git prints, as text, up to a limit. Return None if it fails."""
        printed = self.ask_bytes(*arguments)
        return None if printed is None else os.fsdecode(printed).rstrip("\n")

    def ask_bytes(self, *arguments: str) -> bytes | None:
        """Return what git prints, cut off at MAX_LISTING_BYTES, or None if it fails."""
        try:
            with self.start(*arguments) as (process, output):
                printed = output.read(MAX_LISTING_BYTES)
                worked = len(printed) == MAX_LISTING_BYTES or process.wait() == 0
        except FileNotFoundError:
            return None
        return printed if worked else None

    def resolve(self, ref: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def leads_to(self, commit: str, head: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", commit, head) is not None

    def fetch_pull_request(self, number: int) -> str:
        """Fetch a pull request, and return its head."""
        head = self.fetch(f"refs/pull/{number}/head")
        if head is None:
            raise GitError(
                f"git could not fetch pull request {number} from origin. Check the number, the"
                " connection and the token."
            )
        return head

    def fetch(self, ref: str) -> str | None:
        """Fetch a ref from origin. Return its commit, or None if that fails."""
        command = ("fetch", "--quiet", "--no-tags", "--no-auto-gc", "--no-recurse-submodules")
        try:
            run_git(self.root, *command, "origin", ref, env=self.env)
        except GitError:
            return None
        return self.resolve("FETCH_HEAD")

    def clean_head(self) -> str | None:
        """Return the checked-out commit, if the challenge's folder is exactly as it has it."""
        folder = f":(literal){self.prefix}" if self.prefix else "."
        if not self.ask("ls-files", folder):
            return None
        if self.ask("status", "--porcelain", folder) != "":
            return None
        return self.resolve("HEAD")

    @contextmanager
    def start(self, *arguments: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        """Start git with no token. Yield the process and its output, and kill it afterwards."""
        _log.debug("Running git %s.", arguments[0])
        with subprocess.Popen(
            [*_GIT, "-C", str(self.root), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_environment(()), **self.env},
        ) as git:
            assert git.stdout is not None
            try:
                yield git, git.stdout
            finally:
                git.kill()
