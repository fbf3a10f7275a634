import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlx_referee import Context
from mlx_referee.contest.commands import doctor
from mlx_referee.contest.jobs.toolchains import admit_toolchain, admit_toolchains
from mlx_referee.errors import Code, DocumentError, RunError
from mlx_referee.formats.challenge import read_challenge_to_run
from mlx_referee.formats.settings import WorkerSettings
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.seatbelt import Seatbelt
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.isolation.toolchains import find_toolchain, python_headers
from support.challenges import SUBMISSIONS, need, referee, tool

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Linux's compilers and sandboxes")
pytestmark = pytest.mark.usefixtures("_system_compiler")

EXTENSION = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", 42);
    return module;
}
"""


@pytest.fixture
def _system_compiler():
    need(shutil.which("cc"), "a C compiler")


@pytest.fixture(scope="module")
def launcher():
    return Launcher(choose_sandbox(official=False))


def install(program, script='exec cc "$@"'):
    """A compiler in a folder of its own, which hands its work to the system's."""
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


def refusal(entry, launcher, places=None):
    with pytest.raises(RunError) as raised:
        admit_toolchain(str(entry), launcher, places or {})
    assert raised.value.code is Code.ENVIRONMENT_BROKEN
    return raised.value.detail


def test_the_entry_in_c_passes_and_the_result_names_its_compiler(challenge):
    challenge.use("native-c")
    challenge.set(worker={"toolchains": ["cc"]})
    result = challenge.run(expect=0)
    [toolchain] = result.score["toolchains"]
    assert toolchain["name"] == "cc"
    assert toolchain["version"] in subprocess.check_output(["cc", "--version"], text=True)
    assert result.files["setup.json"]["toolchains"] == [toolchain]


def test_the_entry_in_c_loses_nothing_by_keeping_bfloat16(tiny_model, tmp_path):
    import mlx.core as mx

    def module(name):
        spec = importlib.util.spec_from_file_location(name, SUBMISSIONS / f"native-c/{name}.py")
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded

    stored = mx.load(str(tiny_model / "model.safetensors"))
    context = Context(memory_bytes=10**9, max_tokens=32, chunk_tokens=16, scratch=tmp_path)
    logits = []
    sizes = []
    for kind in (mx.bfloat16, mx.float32):
        reference = shutil.copytree(tiny_model, tmp_path / str(kind))
        rounded = {name: array.astype(mx.bfloat16).astype(kind) for name, array in stored.items()}
        mx.save_safetensors(str(reference / "model.safetensors"), rounded)
        out = reference / "out"
        out.mkdir()
        module("transform").transform(reference, out, context)
        runtime = module("runtime").load(out, context)
        logits.append([runtime.begin(list(range(11))), runtime.step([7])])
        sizes.append((out / "model.bin").stat().st_size)
    assert sizes[0] < 0.51 * sizes[1]
    assert np.std(logits[0]) > 1
    np.testing.assert_allclose(logits[0], logits[1], atol=1e-4)


@linux_only
def test_the_entry_in_rust_builds_a_program_that_the_runtime_starts(challenge, sandbox):
    challenge.use("native-rust")
    challenge.set(worker={"toolchains": [tool("rustc")]})
    result = referee("check", challenge.path, expect=0, env={"MLX_REFEREE_SANDBOX": sandbox.name})
    assert "Toolchain rustc: rustc 1." in result.text


@linux_only
def test_only_the_transform_gets_a_toolchain_and_it_cannot_change_it(challenge, sandbox, tmp_path):
    need(python_headers(), "Python.h")
    compiler = install(tmp_path / "toolchain/bin/own-cc")
    challenge.set(worker={"toolchains": [str(compiler)]})
    (challenge.path / "submission/native.c").write_text(EXTENSION)
    challenge.append(
        f"""
        def transform(reference, out, context, honest=transform):
            import subprocess, sysconfig
            honest(reference, out, context)
            flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include")]
            source = Path(__file__).with_name("native.c")
            subprocess.run(["own-cc", *flags, source, "-o", out / "native.so"], check=True)
            assert subprocess.run(["sh", "-c", "echo >> {compiler}"]).returncode
        """,
        "submission/transform.py",
    )
    challenge.append(f"""
        def load(weights, context, honest=load):
            import shutil, subprocess
            sys.path.append(str(weights))
            import native
            assert native.answer == 42
            assert shutil.which("own-cc") is None
            assert subprocess.run(["cat", "{compiler}"]).returncode
            return honest(weights, context)
    """)
    referee("check", challenge.path, expect=0, env={"MLX_REFEREE_SANDBOX": sandbox.name})


def test_a_build_is_cached_until_a_toolchains_file_changes(challenge, tmp_path):
    def cached():
        work = tmp_path / "work"
        referee("setup", challenge.path, "--quick", "--work", work, expect=0)
        referee("transform", challenge.path, "--work", work, expect=0)
        return '"cached": false' not in (work / "public/transform.json").read_text()

    compiler = install(tmp_path / "toolchain/bin/own-cc", "echo own-cc 1.0")
    challenge.set(worker={"toolchains": [str(compiler)]})
    assert [cached(), cached()] == [False, True]
    (tmp_path / "toolchain/header.h").touch()
    assert not cached()


def test_an_output_that_holds_its_own_path_works_in_a_second_run(challenge):
    challenge.append(
        """
        def transform(reference, out, context, honest=transform):
            honest(reference, out, context)
            (out / "place").write_text(str(out))
        """,
        "submission/transform.py",
    )
    challenge.append("""
        def load(weights, context, honest=load):
            return honest(type(weights)((weights / "place").read_text()), context)
    """)
    for _ in range(2):
        referee("check", challenge.path, expect=0)


@linux_only
def test_a_transform_finds_a_folder_by_the_link_that_named_it(challenge, tmp_path):
    (tmp_path / "headers-1.0/include").mkdir(parents=True)
    (tmp_path / "headers").symlink_to("headers-1.0")
    header = tmp_path / "headers/include/own.h"
    header.touch()
    challenge.set(worker={"toolchains": [str(header.parent)]})
    challenge.append(f"open({str(header)!r}).close()", "submission/transform.py")
    referee("check", challenge.path, expect=0)


def test_a_system_program_brings_its_own_files_from_share_and_no_others(tmp_path):
    cmake = install(tmp_path / "usr/bin/cmake")
    for name in ("cmake-3.25", "cmakelint", "secrets"):
        (tmp_path / "usr/share" / name).mkdir(parents=True)
    found = find_toolchain(str(cmake), system_paths=[cmake.parent])
    assert found.mounts == [tmp_path / "usr/share/cmake-3.25"]


def test_check_shows_a_compilers_errors_even_if_the_transform_captured_them(challenge):
    challenge.use("native-c")
    challenge.set(worker={"toolchains": ["cc"]})
    transform = challenge.path / "submission/transform.py"
    transform.write_text(transform.read_text().replace("check=", "capture_output=True, check="))
    source = challenge.path / "submission/llama.c"
    source.write_text(f"int broken = undeclared_name;\n{source.read_text()}")
    text = referee("check", challenge.path, expect=1).text
    errors = [line for line in text.splitlines() if "llama.c:1:14: error" in line]
    assert errors
    assert all(" submission/llama.c" in line and "undeclared_name" in line for line in errors)


@linux_only
@pytest.mark.parametrize("place", ["the challenge", "the store", "the run folder"])
def test_a_run_refuses_a_toolchain_that_holds_one_of_its_folders(official, tmp_path, place):
    toolchain = tmp_path / "toolchain"
    official.set(worker={"toolchains": [str(install(toolchain / "bin/own-cc"))]})
    folders = {
        "the challenge": official.path,
        "the store": official.store,
        "the run folder": tmp_path / "work",
    }
    folders["the run folder"].mkdir()
    folders[place] = folders[place].rename(toolchain / "inside")
    source, store, work = folders.values()
    result = referee("setup", source, "--private", store, "--work", work, expect=3)
    assert f"holds {place}" in " ".join(result.text.split())


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("home/bin/own-cc", "holds the home folder"),
        ("own-cc", "holds the home folder"),
        ("home/.cargo/bin/own-cc", "holds a place for credentials"),
        ("home/.local/bin/own-cc", "holds a place for credentials"),
        ("runner/bin/own-cc", "holds a place for credentials"),
        ("disk/bin/own-cc", "holds the cache"),
        ("disk/cache/transforms/bin/own-cc", "lies in the cache"),
        ("contest/public/own-cc", "lies in the challenge"),
    ],
)
def test_a_toolchain_is_refused_for_where_it_is(launcher, tmp_path, monkeypatch, program, fault):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path / "runner/temp"))
    monkeypatch.setenv("MLX_REFEREE_CACHE", str(tmp_path / "disk/cache"))
    link = tmp_path / "innocent/bin/own-cc"
    link.parent.mkdir(parents=True)
    link.symlink_to(install(tmp_path / program))
    assert fault in refusal(link, launcher, {"the challenge": tmp_path / "contest"})


@pytest.mark.parametrize(
    ("name", "make", "fault"),
    [
        (".netrc", Path.touch, "credentials"),
        ("credentials.toml", Path.touch, "credentials"),
        (".ssh", Path.mkdir, "credentials"),
        (".git", Path.mkdir, "credentials"),
        (f"{'a' * 64}.json", Path.touch, "a store's hidden data"),
        (f"sources-{'a' * 64}.json", Path.touch, "a store's hidden data"),
        ("pipe", os.mkfifo, "a socket, a pipe or a device"),
    ],
)
def test_a_toolchain_is_refused_for_what_it_holds(launcher, tmp_path, name, make, fault):
    compiler = install(tmp_path / "toolchain/bin/own-cc")
    (tmp_path / "toolchain/deep/down").mkdir(parents=True)
    make(tmp_path / "toolchain/deep/down" / name)
    for entry in (compiler, tmp_path / "toolchain"):
        assert f"holds {fault}" in refusal(entry, launcher)


def test_a_toolchain_that_is_missing_or_only_a_shim_says_what_to_do(launcher, tmp_path):
    assert "is not on PATH" in refusal("no-such-compiler", launcher)
    assert "Install it there" in refusal(tmp_path / "nothing", launcher)
    real = install(tmp_path / "real/bin/own-cc")
    shim = install(tmp_path / "shims/own-cc", f'exec {real} "$@"')
    assert "give that one's full path" in refusal(shim, launcher)


def test_rustups_proxy_stands_for_its_toolchain_and_not_for_cargos_folder(tmp_path):
    real = install(tmp_path / "rustup/stable/bin/rustc")
    rustup = install(tmp_path / "cargo/bin/rustup", f'echo {real.parent}/"$2"')
    rustup.with_name("rustc").symlink_to("rustup")
    found = find_toolchain(str(rustup.with_name("rustc")), system_paths=[])
    assert (found.program, found.mounts) == (real, [tmp_path / "rustup/stable"])


def test_a_folders_version_is_of_its_contents_and_not_of_its_times(launcher, tmp_path):
    def version(text):
        (tmp_path / "header.h").write_text(text)
        return admit_toolchain(str(tmp_path), launcher, {}).version

    assert version("a") == version("a") != version("b")


def test_macos_builds_nothing_in_an_official_run():
    launcher = Launcher(Seatbelt(), WorkerSettings(toolchains=("cc",)))
    with pytest.raises(RunError) as raised:
        admit_toolchains(launcher, {}, official=True)
    assert "could outlive it" in raised.value.detail
    assert admit_toolchains(Launcher(Seatbelt()), {}, official=True) == []


@linux_only
def test_doctor_builds_with_each_toolchain_and_runs_the_program_without_it(
    challenge, tmp_path, monkeypatch
):
    monkeypatch.setattr(doctor, "_worker_findings", lambda _: [])  # test_doctor.py has those
    version = "case $1 in --version) echo 1.0; exit;; esac\n"
    library = tmp_path / "c/libown.so"
    entries = [
        install(tmp_path / "a/bin/good-cc"),
        install(tmp_path / "b/bin/broken-cc", f"{version}echo no linker; exit 1"),
        install(
            tmp_path / "c/bin/shared-cc", f'{version}exec cc "$@" -Wl,--no-as-needed {library}'
        ),
        "no-such-compiler",
    ]
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", library], check=True)
    challenge.set(worker={"toolchains": list(map(str, entries))})
    found = {each.name: each for each in doctor.examine(challenge.path)}
    for name, state, text in [
        ("good-cc", "ok", "It built a program, which ran."),
        ("broken-cc", "failed", "no linker"),
        ("shared-cc", "failed", "runs without it"),
        ("no-such-compiler", "failed", "is not on PATH"),
    ]:
        finding = found[f"Toolchain: {name}"]
        assert (finding.state, text in finding.text) == (state, True), finding


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        (["tools/cc"], "a path that starts with / or ~/"),
        (["cc -O3"], "a program's name"),
        (["cc", "/opt/other/cc"], "has two that are called 'cc'"),
    ],
)
def test_a_mistaken_entry_is_named(challenge, entries, fault):
    challenge.set(worker={"toolchains": entries})
    with pytest.raises(DocumentError, match=fault):
        read_challenge_to_run(challenge.path)
