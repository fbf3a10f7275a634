"""The package as a new user has it: installed from a wheel, and run by someone who is not root."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.challenges import ROOT, commit_all, need

_USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
_AS_USER = {"user": _USER.pw_uid, "group": _USER.pw_gid, "extra_groups": []} if _USER else {}
_NOT_INHERITED = ("PYTHON", "XDG_", "VIRTUAL_ENV", "HF_HOME", "HF_HUB_CACHE", "MLX_REFEREE_")
_GIT_CONFIG = "[user]\nname = t\nemail = t@example.com\n"


def _run(*command, expect=0, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(list(map(str, command)), text=True, timeout=3600, **pipes, **options)
    assert result.returncode == expect, result.stdout
    return result.stdout


def pip(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    _run(sys.executable, "-m", "pip", "--quiet", *arguments, env=env)


def _hand_over(folder):
    if _USER:
        _run("chown", "-RP", f"{_USER.pw_uid}:{_USER.pw_gid}", folder)


def _python_for_the_user():
    """Root's own Python may lie in a home that no one else can enter."""
    for python in (sys.executable, "/usr/local/bin/python3", "/usr/bin/python3"):
        probe = ["env", python, "-c", "import tomllib, venv"]
        if subprocess.run(probe, capture_output=True, cwd="/", **_AS_USER).returncode == 0:
            return python
    return need(False, "a Python 3.11 that a user other than root can run")


def _clone_working_tree(folder):
    """Make a repository of the working tree, uncommitted changes included."""
    for name in _run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit_all(folder)


@dataclass(frozen=True)
class Installation:
    root: Path
    clone: Path
    """What the wheel was built from. If the tests run as root, the user cannot read it."""
    wheel: Path
    environment: Path
    package: Path


@contextmanager
def installed_from_a_wheel(clone):
    python = _python_for_the_user()
    _clone_working_tree(clone)
    with tempfile.TemporaryDirectory() as folder:  # only its owner may enter pytest's own folder
        root, environment = Path(folder), Path(folder, "environment")
        pip("wheel", "--no-deps", "--wheel-dir", root, clone)
        (wheel,) = root.glob("*.whl")
        _run(python, "-m", "venv", "--without-pip", environment)
        pip("--python", environment / "bin/python", "install", "--no-compile", wheel)
        (package,) = environment.glob("lib/*/site-packages/mlx_referee")
        _run(python, "-m", "compileall", "-q", package)  # a worker cannot store its bytecode
        _hand_over(root)
        yield Installation(root, clone, wheel, environment, package)


class Newcomer:
    def __init__(self, installation):
        self.home = home = Path(tempfile.mkdtemp(dir=installation.root))
        self._state = home / ".shell-state"
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)} | {
            "HOME": str(home),
            "PATH": f"{installation.environment}/bin:/usr/local/bin:/usr/bin:/bin",
            "COLUMNS": "100",
            "MLX_REFEREE_LOCK": str(home / ".timing-lock"),  # or it would wait for a real run
        }
        self._state.touch()
        (home / ".gitconfig").write_text(_GIT_CONFIG)
        _hand_over(home)

    def receive(self, folder):
        """Copy a folder into the user's home."""
        copy = Path(shutil.copytree(folder, self.home / "received" / folder.name))
        _hand_over(copy.parent)
        return copy

    def run(self, *command, expect=0):
        return _run(*command, expect=expect, cwd=self.home, env=self._env, **_AS_USER)

    def shell(self, script):
        """Run a script in the folder, and with the variables, that the last one left."""
        save = f"""{{ export -p; printf 'cd %q\\n' "$PWD"; }} > {self._state}"""
        restore = f". {self._state}; set -o allexport"
        return self.run("bash", "-euo", "pipefail", "-c", f"{restore}\n{script}\n{save}")
