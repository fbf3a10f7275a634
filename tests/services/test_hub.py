import hashlib
import shutil

import pytest
import tomlkit

from support.challenges import read_public, referee
from support.hub import REPO, REVISION

WEIGHTS = "model.safetensors"


@pytest.fixture
def set_up(hub, challenge, tmp_path):
    file = challenge.path / "challenge.toml"
    settings = tomlkit.parse(file.read_text())
    settings["model"] = {"id": REPO, "revision": REVISION, "sha256": settings["model"]["sha256"]}
    file.write_text(tomlkit.dumps(settings))

    def set_up(expect):
        result = referee(
            "setup", challenge.path, "--work", tmp_path / "w", env=hub.env, expect=expect
        )
        result.failure = read_public(tmp_path / "w/public")["setup.json"]["failure"]
        return result

    return set_up


def test_a_cached_model_needs_no_network(hub, set_up):
    set_up(0)
    assert sorted(name for name, _ in hub.downloads) == sorted(hub.files)
    hub.server.clear_log()
    set_up(0)
    assert hub.server.log == []


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_cut_download_is_incomplete_and_the_next_run_resumes_it(hub, set_up, ignore_ranges):
    hub.stop_at, hub.ignore_ranges = 100_000, ignore_ranges
    assert set_up(3).failure["code"] == "download_failed"
    hub.stop_at, hub.downloads = None, []
    set_up(0)
    assert [at for name, at in hub.downloads if name == WEIGHTS] == [
        0 if ignore_ranges else 100_000
    ]


def test_a_file_with_the_wrong_checksum_is_never_kept(hub, set_up, cache):
    hub.corrupt = True
    assert "does not match its checksum" in set_up(3).failure["detail"]
    assert list(cache.rglob(f"{WEIGHTS}*")) == []


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_a_damaged_cached_file_is_fetched_again(hub, set_up, cache, name):
    set_up(0)
    (cached,) = (cache / "models").rglob(name)
    cached.write_bytes(bytes(cached.stat().st_size))
    set_up(0)
    assert cached.read_bytes() == hub.files[name]


def test_an_unknown_revision_is_the_organisers_mistake(challenge, set_up):
    challenge.set(model={"revision": "d" * 40})
    assert "challenge.toml: model.id: Hugging Face has no" in set_up(2).stderr


def test_a_malformed_model_name_is_the_organisers_mistake(challenge, set_up):
    challenge.set(model={"id": "owner/my--model"})
    assert "is not a valid name" in set_up(2).stderr


def test_a_model_that_differs_from_its_pin_is_refused(hub, set_up):
    hub.files["config.json"] += b" "
    assert "challenge.toml: model.sha256" in set_up(2).stderr


def test_init_pins_the_newest_revision_of_another_model(hub, tmp_path):
    referee("init", tmp_path / "new", "--model", REPO, env=hub.env, expect=0)
    model = tomlkit.parse((tmp_path / "new/challenge.toml").read_text())["model"]
    assert (model["id"], model["revision"]) == (REPO, REVISION)


def declare(challenge, sha256, path="data/table.bin"):
    entry = {
        "path": path,
        "repo": REPO,
        "revision": REVISION,
        "filename": WEIGHTS,
        "sha256": sha256,
    }
    manifest = tomlkit.dumps({"schema_version": 1, "files": [entry]})
    (challenge.path / "submission/submission.toml").write_text(manifest)


def test_a_submissions_large_file_is_fetched_into_it(hub, challenge):
    declare(challenge, hashlib.sha256(hub.files[WEIGHTS]).hexdigest())
    size = len(hub.files[WEIGHTS])
    challenge.append(f"assert (Path(__file__).parent / 'data/table.bin').stat().st_size == {size}")
    challenge.run(expect=0, env={**hub.env, "HF_TOKEN": "the-organisers"})
    assert not any("Authorization" in request.headers for request, _ in hub.server.log)
    shutil.rmtree(challenge.path / "results")
    challenge.set(limits={"submission_mb": 0.1})
    assert "limits.submission_mb" in challenge.run(expect=1, env=hub.env).failure["detail"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("a.bin", "sha256 is wrong"), ("../a", "a relative path"), ("runtime.py/a", "already taken")],
)
def test_a_bad_large_file_is_the_submissions_failure(hub, challenge, path, message):
    declare(challenge, "0" * 64, path)
    failure = challenge.run(expect=1, env=hub.env).failure
    assert failure["code"] == "submission_invalid"
    assert message in failure["detail"]
