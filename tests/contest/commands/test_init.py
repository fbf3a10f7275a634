import filecmp
import json

import pytest
import yaml

from mlx_referee.contest.commands import init, model_fit
from mlx_referee.contest.commands.workflows import Hosting
from mlx_referee.formats.challenge import read_challenge, read_challenge_to_run
from mlx_referee.formats.golden import read_golden
from mlx_referee.models import hub
from mlx_referee.progress import Progress
from support import tiny
from support.challenges import git, referee
from support.hub import REPO


def test_init_writes_a_whole_challenge_named_after_its_folder(tmp_path):
    referee("init", folder := tmp_path / "My contest!", expect=0)
    assert read_challenge(folder).name == "My-contest"
    assert len(read_golden(folder / "public/golden.json").cases) == 4
    assert "## Rules" in (folder / "README.md").read_text()
    files = ["runtime.py", "transform.py"]
    assert filecmp.cmpfiles(folder / "baseline", folder / "submission", files)[0] == files


def test_init_never_overwrites(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "README.md exists" in referee("init", tmp_path, expect=0).stderr
    assert (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "submission/runtime.py").write_text("mine")
    assert "never overwrites" in referee("init", tmp_path, expect=2).stderr
    assert (tmp_path / "submission/runtime.py").read_text() == "mine"


@pytest.mark.slow
def test_a_local_model_is_pinned_and_its_context_sets_the_lengths(tmp_path):
    tiny.write_model(tmp_path / "model", context=96)
    result = referee("init", tmp_path, "--model", tmp_path / "model", expect=0)
    assert "An official run should take about" in result.stdout
    challenge, golden = read_challenge(tmp_path), read_golden(tmp_path / "public/golden.json")
    assert (challenge.model.path, challenge.model.sha256) == ("model", golden.model_sha256)
    assert (challenge.workload.prompt_tokens, challenge.max_tokens) == (64, 96)
    assert not (tmp_path / "public/questions.json").exists()


@pytest.mark.slow
def test_a_model_that_mlx_lm_cannot_load_leaves_nothing_behind(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    (config := model / "config.json").write_text(config.read_text().replace("llama", "unheard_of"))
    assert "unheard_of" in referee("init", tmp_path / "new", "--model", model, expect=2).stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--revision", "abc"], "--revision needs --model"),
        (["--model", "./no/such/folder"], "neither a folder nor"),
        (["--model", "."], "has no config.json"),
    ],
)
def test_bad_model_options_are_explained(tmp_path, flags, message):
    assert message in referee("init", "new", *flags, expect=2, cwd=tmp_path).stderr


def test_init_warns_where_github_would_not_see_the_workflows(tmp_path):
    git(tmp_path, "init", "--quiet")
    assert "--repository" in referee("init", tmp_path / "sub", expect=0).stderr
    assert referee("init", tmp_path, expect=0).stderr == ""


class Warnings(Progress):
    text = ""

    def warn(self, text):
        self.text += text


def deferred(tmp_path, monkeypatch, gigabytes, config, runner="ubuntu-24.04", **options):
    """Init for a model of which only the size and config.json exist."""
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(model_fit, "peek_at_model", lambda *_: (int(gigabytes * 1e9), file))
    monkeypatch.setattr(hub, "resolve_revision", lambda *_: "c" * 40)
    hosting, progress = Hosting("./referee", "ubuntu-24.04", runner), Warnings()
    init.init(
        init.InitOptions(tmp_path / "c", hosting, model="a/b", defer=True, **options), progress
    )
    return read_challenge(tmp_path / "c"), progress.text


FOUR_BITS = {"quantization": {"bits": 4, "group_size": 64}}


def test_a_large_quantised_model_gets_a_gpus_limits_and_workflows_that_outlast_them(
    tmp_path, monkeypatch
):
    challenge, warnings = deferred(tmp_path, monkeypatch, 17, FOUR_BITS, "self-hosted,macOS")
    limits = challenge.limits
    assert 19 <= limits.memory_gb <= 24
    assert limits.request_seconds < 900
    assert "Previews cannot work on ubuntu-24.04" in warnings
    assert "Official runs cannot" not in warnings
    for kind in ("official", "prepare"):
        jobs = yaml.safe_load((tmp_path / f"c/.github/workflows/c-{kind}.yml").read_text())["jobs"]
        assert jobs[kind]["timeout-minutes"] * 60 > 2 * (
            limits.run_seconds + limits.transform_seconds
        )


@pytest.mark.parametrize(
    ("config", "device", "memory_gb", "warned"),
    [
        (FOUR_BITS, None, 7, False),
        ({}, None, 4, False),
        ({"dtype": "float32"}, None, 3, False),
        (FOUR_BITS, "gpu", 3, True),
    ],
)
def test_a_small_models_cap_follows_its_type_and_device(
    tmp_path, monkeypatch, config, device, memory_gb, warned
):
    challenge, warnings = deferred(tmp_path, monkeypatch, 0.5, config, device=device)
    assert (challenge.limits.memory_gb, "it has no GPU" in warnings) == (memory_gb, warned)


def test_the_lengths_can_be_given_for_any_track(tmp_path, monkeypatch):
    lengths = {"prompt_tokens": 300, "decode_tokens": 64}
    speed, _ = deferred(tmp_path, monkeypatch, 0.1, {}, **lengths)
    plans = [plan.decode_tokens for plan in (speed.official, speed.preview, speed.quick)]
    assert (speed.workload.prompt_tokens, plans) == (300, [64, 64, 32])
    (other := tmp_path / "other").mkdir()
    draft = deferred(other, monkeypatch, 0.1, {}, example="draft", **lengths)[0].draft
    assert (draft.prompt_tokens, draft.continuation_tokens) == (300, 64)


def test_a_deferred_model_is_fitted_to_its_context_from_config_json_alone(hub, tmp_path):
    hub.files["config.json"] = hub.files["config.json"].replace(b"1024", b"96")
    flags = ("--model", REPO, "--defer")
    refused = referee("init", tmp_path / "a", *flags, "--prompt-tokens", 90, env=hub.env, expect=2)
    assert "context of 96 tokens cannot hold" in refused.stderr
    referee("init", tmp_path / "a", *flags, env=hub.env, expect=0)
    assert read_challenge(tmp_path / "a").max_tokens == 96
    assert hub.downloads == [("config.json", 0)]


def test_a_gated_model_can_be_deferred_without_access(hub, tmp_path):
    hub.refusal = 403
    result = referee("init", tmp_path / "a", "--model", REPO, "--defer", env=hub.env, expect=0)
    assert "needs HF_TOKEN" in result.stderr
    referee("init", tmp_path / "b", "--model", REPO, env=hub.env, expect=2)
    assert not (tmp_path / "b").exists()


def test_a_stopped_init_keeps_the_challenge_and_says_how_to_finish(
    tmp_path, tiny_model, monkeypatch
):
    def stopped(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(init, "record_all", stopped)
    options = init.InitOptions(tmp_path, Hosting("./referee", "a", "a"), model=str(tiny_model))
    with pytest.raises(KeyboardInterrupt):
        init.init(options, progress := Warnings())
    assert read_challenge(tmp_path).model.path == str(tiny_model)
    assert f"referee prepare {tmp_path}" in progress.text


@pytest.mark.parametrize("example", ["dense", "moe", "generate", "draft"])
def test_fitting_to_a_short_context_writes_only_keys_that_the_track_reads(tmp_path, example):
    model = tiny.write_model(tmp_path / "model", context=80)
    referee("init", tmp_path / "new", "--example", example, "--model", model, "--defer", expect=0)
    assert read_challenge_to_run(tmp_path / "new").max_tokens <= 80
