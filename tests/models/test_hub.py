import hashlib
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub as hf
import pytest
import tomlkit
from huggingface_hub.hf_api import api
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from mlx_referee.errors import RunError
from mlx_referee.models import hub_requests
from mlx_referee.models.hub import (
    NotOnHubError,
    RemoteFile,
    _meter,
    fetch,
    list_files,
    resolve_revision,
)
from mlx_referee.progress import Progress
from support.challenges import read_public, referee
from support.hub import REPO, REVISION

WEIGHTS = "model.safetensors"


@pytest.fixture
def set_up(hub, challenge, tmp_path):
    file = challenge.path / "challenge.toml"
    settings = tomlkit.parse(file.read_text())
    settings["model"] = {"id": REPO, "revision": REVISION, "sha256": settings["model"]["sha256"]}
    file.write_text(tomlkit.dumps(settings))

    def set_up(expect, **env):
        result = referee(
            "setup", challenge.path, "--work", tmp_path / "w", env=hub.env | env, expect=expect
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


def test_a_try_at_a_gated_model_without_a_token_spoils_no_later_one(hub, set_up):
    hub.token = "hf_granted"
    assert "is gated. Accept its terms" in set_up(2).stderr
    set_up(0, HF_TOKEN=hub.token)


def test_a_list_of_a_models_files_that_has_no_digest_is_fetched_again(set_up, cache):
    set_up(0)
    (listing,) = cache.glob("models/*/*.json")
    listing.write_text(re.sub(r"[0-9a-f]{64}", "*" * 64, listing.read_text()))
    listing.with_suffix(".sha256").unlink()
    set_up(0)
    assert "*" not in listing.read_text()


@pytest.fixture
def fetch_weights(hub, tmp_path, monkeypatch):
    template = hub.env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hf.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "organiser"))
    monkeypatch.setattr(hf.constants, "DOWNLOAD_CHUNK_SIZE", 10_000)
    content = hub.files[WEIGHTS]

    def fetch_weights(anonymous=True, progress=None):
        digest = hashlib.sha256(content).hexdigest()
        file = RemoteFile(
            REPO, REVISION, WEIGHTS, size=len(content), checksum=digest, anonymous=anonymous
        )
        assert fetch(file, tmp_path / "files" / WEIGHTS, progress or Progress()) == digest
        assert [path.read_bytes() for path in (tmp_path / "files").iterdir()] == [content]

    return fetch_weights


@pytest.fixture
def waits(hub, monkeypatch):
    """Waiting takes no time, and brings the end of the hub's rate limit nearer."""
    waited = []

    def sleep(seconds):
        waited.append(seconds)
        hub.limited_seconds -= int(seconds)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(api, "endpoint", hub.env["HF_ENDPOINT"])
    return waited


@pytest.mark.parametrize("states_its_limit", [True, False])
def test_a_rate_limit_of_five_minutes_is_waited_out(hub, fetch_weights, waits, states_its_limit):
    hub.states_its_limit = states_its_limit
    for request in (lambda: list_files(REPO, REVISION), fetch_weights):
        hub.limited_seconds = 300
        waits.clear()
        request()
        assert 300 <= sum(waits) < 302


def test_a_rate_limit_that_does_not_lift_is_named_after_one_wait(hub, fetch_weights, waits):
    hub.limited_seconds = 10_000
    hub.states_its_limit = False
    with pytest.raises(RunError) as raised:
        fetch_weights()
    assert re.search("rate limit.*HF_TOKEN", raised.value.detail)
    assert 300 <= sum(waits) <= 330


def test_each_wait_for_a_rate_limit_is_announced(hub, fetch_weights, waits, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        hub_requests._log, "warning", lambda text, *values: warnings.append(text % values)
    )
    hub.limited_seconds = 40
    fetch_weights()
    assert warnings == ["Waiting 41 s for Hugging Face's rate limit to lift."]


def test_a_rate_limit_that_is_stated_to_last_too_long_is_not_waited_for(hub, fetch_weights, waits):
    hub.limited_seconds = 10_000
    with pytest.raises(RunError):
        fetch_weights()
    assert waits == []


def library_state():
    session = hf.get_session()
    return {
        "session": session,
        "timeout": session.timeout,
        "hooks": {event: list(hooks) for event, hooks in session.event_hooks.items()},
        "log level": logging.getLogger("huggingface_hub").level,
    }


def test_the_librarys_global_state_is_left_as_it_was(hub, fetch_weights, waits, monkeypatch):
    statuses = []
    callers_hooks = [lambda response: statuses.append(response.status_code)]
    monkeypatch.setitem(hf.get_session().event_hooks, "response", callers_hooks)
    before = library_state()

    hub.refusal = 404
    with pytest.raises(NotOnHubError):
        fetch_weights()
    assert library_state() == before

    hub.refusal = None
    hub.limited_seconds = 10
    list_files(REPO, resolve_revision(REPO, None))
    fetch_weights()
    assert library_state() == before
    assert {200, 404, 429} <= set(statuses)


def test_another_threads_use_of_the_library_is_left_alone(hub, fetch_weights, waits):
    hub.limited_seconds = 10

    def ask_in_another_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(hf.get_session().get, hub.env["HF_ENDPOINT"]).result()

    assert hub_requests.ask_hub("anything", ask_in_another_thread).status_code == 429
    assert waits == []


@pytest.mark.parametrize("ask", [resolve_revision, list_files])
def test_a_hub_that_never_answers_is_given_up_on(fetch_weights, waits, monkeypatch, ask):
    monkeypatch.setattr(hub_requests, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(hf.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        _, port = silent.getsockname()
        monkeypatch.setattr(api, "endpoint", f"http://127.0.0.1:{port}")
        with pytest.raises(RunError) as raised:
            ask(REPO, REVISION)
    assert "ReadTimeout" in raised.value.detail


def test_a_spoiled_download_is_tried_once_more(hub, fetch_weights):
    hub.corrupt = True
    with pytest.raises(RunError):
        fetch_weights()
    assert hub.downloads == [(WEIGHTS, 0), (WEIGHTS, 0)]


class Counting(Progress):
    done = 0

    def advance(self, units):
        self.done += units


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_cut_connection_is_resumed(hub, fetch_weights, ignore_ranges):
    hub.stop_at = 100_000
    hub.cuts = 1
    hub.ignore_ranges = ignore_ranges
    progress = Counting()
    fetch_weights(progress=progress)
    assert [at for _, at in hub.downloads] == [0, 0 if ignore_ranges else 100_000]
    assert progress.done == len(hub.files[WEIGHTS])


def test_a_download_that_stays_cut_is_incomplete_and_the_next_run_fetches_it(hub, set_up, cache):
    hub.stop_at = 100_000
    result = set_up(3)
    assert result.failure["code"] == "download_failed"
    assert "Signature" not in result.stderr
    assert list(cache.rglob(f"{WEIGHTS}*")) == []
    hub.stop_at = None
    hub.downloads = []
    set_up(0)
    assert [at for name, at in hub.downloads if name == WEIGHTS] == [0]


def test_a_download_stops_at_its_listed_size(hub, fetch_weights):
    hub.padding = bytes(100_000)
    with pytest.raises(RunError) as raised:
        fetch_weights()
    assert "larger than it is listed" in raised.value.detail


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refused_file_is_the_fault_of_whoever_named_it(hub, fetch_weights, status):
    hub.refusal = status
    with pytest.raises(NotOnHubError, match=f"HTTP {status}"):
        fetch_weights()


@pytest.mark.parametrize("anonymous", [False, True])
def test_only_the_organisers_files_come_from_their_cache(hub, fetch_weights, anonymous):
    hf.hf_hub_download(REPO, WEIGHTS, revision=REVISION)
    hub.downloads.clear()
    fetch_weights(anonymous)
    assert bool(hub.downloads) == anonymous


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


def test_a_damaged_list_of_a_models_files_is_fetched_again(set_up, cache):
    set_up(0)
    (listing,) = cache.glob("models/*/*.json")
    listing.write_text(listing.read_text().replace("tokenizer.json", "tokenizeR.json"))
    set_up(0)
    assert "tokenizeR" not in listing.read_text()


def test_clean_between_a_runs_jobs_leaves_its_model(hub, set_up, cache, tmp_path):
    set_up(0)
    referee("clean", "--all", expect=0)
    assert {path.name for path in cache.glob(f"models/*/{REVISION}/*")} == set(hub.files)
    referee("clean", "--all", "--work", tmp_path / "w", expect=0)
    assert list(cache.glob("models/*")) == []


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


def test_a_download_through_xet_is_counted_once_and_in_silence(capfd):
    progress = Counting()
    file = RemoteFile(REPO, REVISION, WEIGHTS, size=100, checksum="")
    report = SimpleNamespace(
        total_bytes=100,
        total_bytes_completed=100,
        total_bytes_completion_rate=1.0,
        total_transfer_bytes_completed=120,
        total_transfer_bytes_completion_rate=1.0,
    )
    with XetDownloadProgressReporter(
        reconstruction_desc="a: reconstructing file",
        transfer_desc="a: downloading bytes",
        total=100,
        log_level=0,
        tqdm_class=_meter(file, progress),
    ) as reporter:
        reporter.update_progress(report)
    assert (progress.done, capfd.readouterr().err) == (100, "")


def in_a_new_process(hub, call):
    """The library reads its endpoint as it is imported."""
    script = (
        "from pathlib import Path\n"
        "from mlx_referee.formats.settings import Model\n"
        "from mlx_referee.models.checkpoints import files_without_weights, get_checkpoint\n"
        "from mlx_referee.progress import Progress\n"
        f"model = Model(id={REPO!r}, revision={REVISION!r})\n"
        f"print(*{call})"
    )
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | hub.env, text=True).split()


def test_a_models_own_code_is_fetched_although_it_was_first_listed_without(hub, cache):
    hub.files["own.py"] = b"pass"
    plain = "get_checkpoint(model, Path(), Progress()).files"
    trusted = "get_checkpoint(model, Path(), Progress(), with_code=True).files"
    names = in_a_new_process(hub, f"[*{plain}, '|', *{trusted}, '|', *{plain}]")
    assert ["own.py" in part for part in " ".join(names).split("|")] == [False, True, False]


def test_settings_are_fetched_without_the_weights_of_whatever_kind(hub, cache):
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    names = in_a_new_process(hub, "files_without_weights(model, Progress(), with_code=False)")
    assert set(names) == set(hub.files) - {"pytorch_model.bin"}
    assert {name for name, _ in hub.downloads} == set(names)
