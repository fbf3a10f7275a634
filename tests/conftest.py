import gc
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.isolation.selftest import candidates, self_test
from mlx_referee.worker.blas import load_tuned_blas
from support import crowding, findings, hidden, tiny, transformers_index, warm
from support.challenges import ChallengeFolder, need, referee
from support.claude import running_claude
from support.github import running_github
from support.hub import Hub
from support.s3 import running_s3

UNTIMED = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow], database=None)
settings.register_profile("seeded", UNTIMED, derandomize=True, max_examples=60)
settings.register_profile("long", UNTIMED, max_examples=5000)
settings.load_profile(os.environ.get("FUZZ", "seeded"))


COSTLY_FIXTURES = {
    "initialised",
    "_drafting",
    "generate_example",
    "tiny_model",
    "s3",
    "browser",
    "runner_home",
}


def pytest_configure():
    crowding.share_the_cores()
    warm.leave_out_the_compiler()
    load_tuned_blas()  # for tests that run MLX in this process


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lasts to the end, so no search for garbage need visit it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test is `quick` unless it is `slow` or needs a costly fixture. It may also say so itself.

    The longest tests go first, so that none is left running alone at the end.
    """
    for item in items:
        if item.path.name == "test_releases.py" and item.name.startswith("test_a_release_that"):
            item.add_marker("slow")
        if not item.get_closest_marker("slow") and COSTLY_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("quick")
    items.sort(key=lambda item: item.get_closest_marker("real_model") is None)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Returns the folder `name`, which `fill` fills once for all workers. Copy it to change it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def once(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return once


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory, once):
    """No test may use the developer's cache, keys or services."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "R2_", "MLXFAST_", "GITHUB_", "GH_")):
            del os.environ[name]
    os.environ["MLX_REFEREE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MLX_REFEREE_LOCK"] = str(tmp_path_factory.mktemp("lock") / "timing")
    findings.remember_tokens(found := once("findings", lambda folder: None))
    index = once("transformers-index", transformers_index.write_index)
    transformers_index.give_workers_the_index(index)
    # macOS's system libraries are not safe to use in a fork.
    with warm.serving(found, index) if sys.platform == "linux" else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _no_blocked_imports():
    """The tokenizer's worker blocks torch for good. Left in this process, that breaks scipy."""
    yield
    for name in ("torch", "torchvision"):
        if name in sys.modules and sys.modules[name] is None:
            del sys.modules[name]


@pytest.fixture
def compiler(monkeypatch):
    """Lets mx.compile run g++ in workers, as it does for a user."""
    monkeypatch.delenv(warm.NO_COMPILER)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for a test that looks inside it."""
    monkeypatch.setenv("MLX_REFEREE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny_model(once):
    return once("tiny", lambda root: tiny.write_model(root / "model")) / "model"


@pytest.fixture(scope="session")
def initialised(once, tiny_model):
    """What `referee init --model` writes for the tiny model, untouched."""

    def fill(root):
        referee("init", root / "contest", "--model", tiny_model, expect=0)

    return ChallengeFolder(once("initialised", fill) / "contest")


@pytest.fixture(scope="session")
def small(once, initialised):
    """Short requests, and a baseline that starts quickly because it does not import mlx-lm.

    It has no floors and no ceiling, so that no verdict depends on how busy the machine is.
    """
    root = once("small", lambda root: _make_small(initialised.copy(root / "contest")))
    return ChallengeFolder(root / "contest")


def _make_small(folder):
    folder.use("faster", "baseline")
    folder.use("faster")
    folder.set(
        worker={"threads": 1, "device": "cpu"},
        workload={
            "prompt_tokens": 40,
            "chunk_tokens": 16,
            "question_tokens": 200,  # every gate has a request of this length
            "schedule": "interleaved",
        },
        official={"sessions": 2, "decode_tokens": 24, "prefills": 2},
        preview={"sessions": 3, "decode_tokens": 16, "prefills": 2},
        quick={"sessions": 2, "decode_tokens": 8},
        score={
            "decode_floor": 0,
            "prefill_floor": 0,
            "max_half_width": 1e18,
            "plausible_up_to": 1e6,
        },
    )
    (folder.path / "public/questions.json").unlink()
    referee("golden", folder.path, expect=0)


@pytest.fixture(scope="session")
def _official(once, small):
    root = once("official", lambda root: _make_official(root, small))
    return ChallengeFolder(root / "contest"), root / "store"


def _make_official(root, small):
    need(any(not self_test(s).fault(official=True) for s in candidates()), "an official sandbox")
    folder, store = small.copy(root / "contest"), root / "store"
    texts, questions = hidden.write_material(root / "material")
    referee(
        "private",
        folder.path,
        "--private",
        store,
        "--texts",
        texts,
        "--questions",
        questions,
        expect=0,
    )


@pytest.fixture
def official(_official, tmp_path):
    """A challenge with a pinned bundle, which is in the folder `store`."""
    return _with_its_store(*_official, tmp_path)


@pytest.fixture(scope="session")
def _drafting(once, tiny_model):
    root = once("drafting", lambda root: _make_drafting(root, tiny_model))
    return ChallengeFolder(root / "contest"), root / "store"


def _make_drafting(root, tiny_model):
    need(any(not self_test(s).fault(official=True) for s in candidates()), "an official sandbox")
    folder, store = ChallengeFolder(root / "contest"), root / "store"
    referee("init", folder.path, "--example", "draft", "--model", tiny_model, "--defer", expect=0)
    folder.use("faster", "baseline")
    folder.set(worker={"threads": 1, "device": "cpu"}, draft={"continuation_tokens": 48})
    referee("golden", folder.path, expect=0)
    held_out = hidden.write_conversations(root / "held-out.jsonl")
    referee("private", folder.path, "--private", store, "--texts", held_out, expect=0)


@pytest.fixture
def drafting(_drafting, tmp_path):
    """A draft challenge on the tiny model, with a pinned bundle in the folder `store`."""
    return _with_its_store(*_drafting, tmp_path)


@pytest.fixture(scope="session")
def generate_example(once, tiny_model):
    """What `referee init --example generate` writes for the tiny model, with no questions."""

    def fill(root):
        referee(
            "init",
            root / "contest",
            "--example",
            "generate",
            "--model",
            tiny_model,
            "--defer",
            expect=0,
        )
        (root / "contest/public/questions.json").unlink()

    return ChallengeFolder(once("generate_example", fill) / "contest")


@pytest.fixture(scope="session")
def _generating(once, generate_example):
    root = once("generating", lambda root: _make_generating(root, generate_example))
    return ChallengeFolder(root / "contest"), root / "store"


def _make_generating(root, generate_example):
    """Both sides have only begin and step, so they start quickly. There are no floors."""
    need(any(not self_test(s).fault(official=True) for s in candidates()), "an official sandbox")
    folder = generate_example.copy(root / "contest")
    folder.use("faster", "baseline")
    folder.use("faster")
    folder.set(
        worker={"threads": 1, "device": "cpu"},
        workload={"schedule": "interleaved"},
        official={"sessions": 2},
        score={"max_half_width": 1e18, "plausible_up_to": 1e6},
    )
    update_settings(folder.path, scenario=[{"floor": 0, "output_tokens": [6, 10]}] * 5)
    texts, questions = hidden.write_material(root / "material", words=1500)
    material = ("--texts", texts, "--questions", questions)
    referee("private", folder.path, "--private", root / "store", *material, expect=0)


@pytest.fixture
def generating(_generating, tmp_path):
    """A generate challenge on the tiny model, with a pinned bundle in the folder `store`."""
    return _with_its_store(*_generating, tmp_path)


def _with_its_store(original, store, target):
    folder = original.copy(target / "contest")
    folder.store = Path(shutil.copytree(store, target / "store"))
    (folder.bundle,) = folder.store.iterdir()
    return folder


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # slow to import, and few tests need it

    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    need(found, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def github():
    with running_github() as server:
        yield server


@pytest.fixture
def claude():
    with running_claude() as server:
        yield server


@pytest.fixture
def challenge(small, tmp_path):
    return small.copy(tmp_path / "contest")


@pytest.fixture(scope="session", params=candidates(), ids=lambda sandbox: sandbox.name)
def sandbox(request):
    error = self_test(request.param).error
    need(error is None, f"{request.param.name} ({error})")
    return request.param


@pytest.fixture
def hub(httpserver, tiny_model, cache):
    return Hub(httpserver, tiny_model)
