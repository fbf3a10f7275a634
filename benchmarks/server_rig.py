"""The real servers and models for the benchmarks of servers, and a way to compare them."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.gguf_files import write_gguf

from benchmarks.bench import REFEREE, ROOT
from benchmarks.sides import copy_of_the_model
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import read_document

KEPT = ROOT / ".measurements/servers"
NEWEST_LLAMA = "9222"
_SLOWER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

/* llama_batch, which is passed by value. */
struct batch { int count; void *fields[6]; };

static double busy(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* The processor's clock leaves out a freeze. Sampling lies between two calls, and counts too. */
int llama_decode(void *context, struct batch batch) {
    static double paid;
    int (*decode)(void *, struct batch) = dlsym(RTLD_NEXT, "llama_decode");
    if (!paid) paid = busy();
    int result = decode(context, batch);
    double end = busy() + 0.05 * (busy() - paid);
    while ((paid = busy()) < end) {}
    return result;
}
"""


def program(package: str, version: str, name: str) -> str:
    """Install a build for the CPU from conda-forge, unless it is there already."""
    prefix = KEPT / f"{package}-{version}"
    if not prefix.exists():
        conda = shutil.which("micromamba") or sys.exit("Install micromamba first.")
        flags = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        spec = f"{package}={version}=cpu*"
        subprocess.run([conda, "create", *flags, "--prefix", prefix, spec], check=True)
    return str(prefix / "bin" / name)


def llama_server(build: str = NEWEST_LLAMA) -> str:
    return program("llama.cpp", build, "llama-server")


def ollama(version: str) -> str:
    return program("ollama", version, "ollama")


def model_folder() -> Path:
    """SmolLM2-135M-Instruct."""
    KEPT.mkdir(parents=True, exist_ok=True)
    folder = KEPT / "SmolLM2-135M"
    return folder if folder.exists() else copy_of_the_model(folder)


def gguf(weights: str) -> str:
    path = KEPT / f"SmolLM2-135M-{weights}.gguf"
    if not path.exists():
        write_gguf(model_folder(), path.with_suffix(".part"), weights).rename(path)
    return str(path)


def slower_engine(folder: Path) -> Path:
    """Write an engine whose llama-server takes 5% longer over all its work. It needs Linux."""
    shipped = ROOT / "harness/mlx_referee/templates/engines/llama-server.toml"
    preload = 'environment = ["LD_PRELOAD={engine}/slower.so"]\n'
    (folder / "engine.toml").write_text(shipped.read_text() + preload)
    (folder / "slower.c").write_text(_SLOWER)
    command = ["cc", "-O2", "-shared", "-fPIC", "slower.c", "-o", "slower.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


def compare(*arguments: object, shows: bool = False) -> Comparison:
    with tempfile.TemporaryDirectory() as out:
        command = [REFEREE, "compare", *map(str, arguments), "--out", out]
        done = subprocess.run(command, capture_output=not shows, text=True)
        if not Path(out, FILE_NAME).exists():
            sys.exit(done.stderr)
        return read_document(Comparison, Path(out, FILE_NAME))


def summary(comparison: Comparison) -> str:
    """Give the verdict, each notable finding, and each error beside its limit."""
    (record,) = comparison.models
    parts = [comparison.status, f"{comparison.seconds:.0f} s"]
    for finding in record.findings:
        if finding.error is not None:
            figures = f"{finding.error:.2g}/{finding.allowed_error:.2g}"
            parts.append(f"{finding.check} {finding.verdict} {figures}")
        elif finding.verdict not in ("passed", "skipped"):
            parts.append(f"{finding.check} {finding.verdict}")
    parts += [f"text of {each.name} failed" for each in record.checks if each.outcome == "failed"]
    return " | ".join([*parts, record.trouble.detail[-300:] if record.trouble else ""])
