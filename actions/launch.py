"""What every action runs. It needs only the standard library, because it installs the rest.

    launch.py triage NAME    writes the status `skipped` if a pull request changes only documents
    launch.py locate NAME    writes the action's paths and cache keys to its step's outputs
    launch.py install NAME   builds the private environment, unless it is already there
    launch.py run NAME ...   becomes `referee NAME ...`; each FLAG_* variable that is set is a flag
    launch.py verdict NAME   writes a validated score's status and value to the outputs

Inputs arrive in the environment and leave as separate arguments, so no shell ever reads them.
"""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ACTIONS = Path(__file__).resolve().parent
HARNESS = ACTIONS.parent / "harness"
PYTHONS = ((3, 14), (3, 13), (3, 12), (3, 11))
WITHOUT_MLX = ("judge", "validate", "merge", "comment", "compare-comment", "board", "clean")
ON_THE_RUN_FOLDER = ("setup", "transform", "benchmark", "answers", "judge", "review", "clean")
SWITCHES = ("quick", "no-timing", "trust-remote-code", "accept-change")
# The referee runs from this checkout. -I keeps the workspace's files off its path.
BOOT = "import sys; sys.path.insert(0, sys.argv.pop(1)); import mlx_referee.__main__"


def given(name: str) -> str:
    """The value of the action's input with this name, or "" if it has none."""
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def temporary() -> Path:
    """The runner empties this folder after every job, even a cancelled one."""
    return Path(os.environ["RUNNER_TEMP"]) / "mlx-referee"


def kept() -> Path:
    """This one lasts on a self-hosted runner. No submission and no private file ever enters it."""
    return Path(os.environ["RUNNER_TOOL_CACHE"]) / "mlx-referee"


def models() -> Path:
    return Path(given("models")).expanduser() if given("models") else kept() / "models"


class PinnedEnvironment(NamedTuple):
    """A virtual environment, and the file of pinned requirements that it is built from."""

    folder: Path
    pins: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def completion_mark(self) -> Path:
        return self.folder / "complete"


def pinned_environment(kind: str) -> PinnedEnvironment:
    pins = ACTIONS / f"requirements-{kind}.txt"
    python = (Path(sys.executable).resolve(), sys.version, sys.platform, platform.machine())
    folder = kept() / f"{kind}-{digest(pins.read_text(), python)}"
    return PinnedEnvironment(folder=folder, pins=pins)


def environment_for(name: str) -> PinnedEnvironment:
    """The environment in which this action runs. A full one lacks only PyTorch, which is large."""
    if "transformers" in given("engines").split():
        return pinned_environment("torch")
    full = pinned_environment("full")
    if name in WITHOUT_MLX and not full.completion_mark.exists():
        return pinned_environment("light")
    return full


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def output(**values: object) -> None:
    with Path(os.environ["GITHUB_OUTPUT"]).open("a") as file:
        for key, value in values.items():
            if "\n" in str(value):
                sys.exit(f"The output {key} would span lines. Use a path without a line break.")
            print(f"{key.replace('_', '-')}={value}", file=file)


def triage(name: str) -> None:
    sys.path.insert(0, str(HARNESS))
    from mlx_referee.compare.docs_only import changes_only_documents

    if changes_only_documents(Path(given("repo") or "."), given("base"), given("head")):
        print("Skipped: only documents have changed, so nothing is compared.")
        output(status="skipped")


def locate(name: str) -> None:
    folder = environment_for(name).folder
    hosted = os.environ.get("RUNNER_ENVIRONMENT") != "self-hosted"
    # Forks can read the shared cache, so a model that needs a token stays out of it.
    model = None if given("models") or given("gated") == "true" else pinned_model()
    output(
        environment=folder,
        environment_key=f"mlx-referee-{folder.name}" if hosted and not folder.exists() else "",
        models=models(),
        models_key=f"mlx-referee-{digest(model)}" if hosted and model else "",
    )


def pinned_model() -> object:
    import tomllib

    try:
        text = (Path(given("challenge") or ".") / "challenge.toml").read_text(encoding="utf-8-sig")
        model = tomllib.loads(text)["model"]
        return model["id"], model["revision"]
    except (OSError, ValueError, KeyError, TypeError):
        return None  # a local model needs no cache, and the referee itself explains a bad file


def install(name: str) -> None:
    environment = environment_for(name)
    kept().mkdir(parents=True, exist_ok=True)
    with (kept() / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not environment.completion_mark.exists():
            build(environment)
    disposable = os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"
    if name not in WITHOUT_MLX and disposable and sys.platform == "linux":
        enable_bubblewrap()
        delegate_cgroup()


def build(environment: PinnedEnvironment) -> None:
    subprocess.run([sys.executable, "-I", "-m", "venv", "--clear", environment.folder], check=True)
    pip_install = [str(environment.python), "-I", "-m", "pip", "install"]
    only_the_pins = ["--no-deps", "--only-binary=:all:", "--requirement", str(environment.pins)]
    subprocess.run([*pip_install, "--quiet", *only_the_pins], check=True)
    environment.completion_mark.touch()


def enable_bubblewrap() -> None:
    """Only on GitHub's own runners: a self-hosted machine's settings are its owner's business."""
    if shutil.which("bwrap") is None:
        subprocess.run(["sudo", "apt-get", "update", "-qq"], check=False)
        subprocess.run(["sudo", "apt-get", "install", "-y", "-qq", "bubblewrap"], check=True)
    subprocess.run(
        ["sudo", "sysctl", "kernel.apparmor_restrict_unprivileged_userns=0"], check=False
    )


def delegate_cgroup() -> None:
    """Lets the referee make groups under the job's own, whose freezer no worker can undo."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if line.startswith("0::/"):
            group = Path("/sys/fs/cgroup", line.removeprefix("0::/"))
            owner = str(os.getuid())
            subprocess.run(["sudo", "chown", owner, group, group / "cgroup.procs"], check=False)


def flags() -> dict[str, str]:
    """FLAG_RUN_ID stands for --run-id. An empty one is left out."""
    return {
        flag_of(name): value.strip()
        for name, value in sorted(os.environ.items())
        if name.startswith("FLAG_") and value.strip()
    }


def listed_flags() -> list[str]:
    """LIST_MODEL stands for a --model with each of its words."""
    return [
        f"{flag_of(name)}={word}"
        for name in ("LIST_MODEL", "LIST_HEAD_MODEL", "LIST_SCENARIO", "LIST_RATE", "LIST_SWEEP")
        for word in os.environ.get(name, "").replace(",", " ").split()
    ]


def line_flags() -> list[str]:
    """LINES_OPTION stands for an --option with each of its lines, which may have spaces."""
    return [
        f"{flag_of(name)}={line.strip()}"
        for name in ("LINES_OPTION", "LINES_BASE_OPTION", "LINES_HEAD_OPTION", "LINES_TEXTS")
        for line in os.environ.get(name, "").splitlines()
        if line.strip()
    ]


def flag_of(variable: str) -> str:
    return f"--{variable.partition('_')[2].lower().replace('_', '-')}"


def arguments(name: str) -> list[str]:
    """The command line of `referee NAME`. Operands follow a `--`, so none is read as a flag."""
    work = temporary() / "run"
    chosen = flags()
    operand = given("challenge")
    if name in ON_THE_RUN_FOLDER:
        chosen["--work"] = str(work)
    if name == "validate":
        operand = str(public())
        # A job that was killed has left the private half, and has not scanned for it.
        if any((work / "private").glob("[0-9a-f]" * 64 + ".json")):
            chosen.setdefault("--private", str(work / "private"))
    if name == "merge":
        chosen["--out"] = str(public())
        operand = given("shards")
        Path(operand).mkdir(parents=True, exist_ok=True)  # a download of nothing makes no folder
    words = [name, *sys.argv[3:]]
    words += [f"{flag}={value}" for flag, value in chosen.items()]
    words += listed_flags() + line_flags()
    words += [f"--{switch}" for switch in SWITCHES if given(switch).lower() == "true"]
    if name == "compare" and (given("base") or given("head")):
        words += ["--", given("base"), given("head")]
    elif operand:
        words += ["--", operand]
    return words


def public() -> Path:
    return Path(given("path")) if given("path") else temporary() / "run" / "public"


def run(name: str) -> None:
    environment = environment_for(name)
    if name == "clean" and not environment.completion_mark.exists():
        return  # nothing was installed, so nothing has run
    output(public=public())
    os.environ["MLX_REFEREE_CACHE"] = str(temporary() / "cache")
    os.environ["MLX_REFEREE_MODELS"] = str(models())
    python = str(environment.python)
    # exec, so that the runner's signals reach the referee when a job is cancelled
    os.execv(python, [python, "-I", "-c", BOOT, str(HARNESS), *arguments(name)])


def verdict(name: str) -> None:
    score = json.loads((public() / "score.json").read_bytes())
    output(status=score["status"], score="" if score["score"] is None else score["score"])


def suitable_python() -> str:
    """A runner's default Python can be too old, or newer than the pinned wheels."""
    for major, minor in PYTHONS:
        if on_path := shutil.which(f"python{major}.{minor}"):
            return on_path
        in_tool_cache = kept().parent.glob(f"Python/{major}.{minor}.*/*64/bin/python3")
        if cached := next(in_tool_cache, None):
            return str(cached)
    sys.exit("mlx-referee needs a Python from 3.11 to 3.14. Put one on the runner's PATH.")


if __name__ == "__main__":
    if sys.version_info[:2] not in PYTHONS:
        other = suitable_python()
        os.execv(other, [other, "-I", *sys.argv])
    verbs = {"triage": triage, "locate": locate, "install": install, "run": run, "verdict": verdict}
    verb = verbs[sys.argv[1]]
    try:
        verb(sys.argv[2])
    except subprocess.CalledProcessError:
        sys.exit("The referee could not be installed; the cause is above. It needs venv and pip.")
