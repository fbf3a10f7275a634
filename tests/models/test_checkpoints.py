import json

import pytest

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import InputWarning
from mlx_referee.formats.settings import Model
from mlx_referee.models import checkpoints
from mlx_referee.models.checkpoints import (
    files_with_weights,
    files_without_weights,
    get_checkpoint,
    peek_at_model,
)
from mlx_referee.models.model_files import needs_remote_code
from mlx_referee.progress import Progress
from mlx_referee.storage.trees import folder_digest
from support.challenges import referee
from support.hub import REPO, Hub

SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = ["config.json", "tokenizer.json"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def write(folder, names, **contents):
    folder.mkdir()
    index = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})
    for name in names:
        (folder / name).write_text(contents.get(name, index if name == INDEX else "{}"))
    return folder


def checkpoint(folder):
    return get_checkpoint(Model(path=str(folder)), folder, Progress())


def test_a_stray_file_beside_indexed_shards_is_no_part_of_the_model(tmp_path):
    names = [*SETTINGS, INDEX, *SHARDS]
    with pytest.warns(InputWarning, match="left out model.safetensors, which"):
        found = checkpoint(write(tmp_path / "stray", [*names, SINGLE]))
    assert sorted(found.files) == sorted(names)
    assert found.sha256 == folder_digest(tmp_path / "stray")  # as stored challenges have it


def test_a_comparison_gets_a_folders_files_without_reading_its_weights(tmp_path, monkeypatch):
    folder = write(tmp_path / "model", [*SETTINGS, INDEX, *SHARDS])
    expected = checkpoint(folder).files
    monkeypatch.setattr(checkpoints, "known_sha256", lambda path: pytest.fail(f"It read {path}."))
    assert files_with_weights(Model(path=str(folder)), Progress(), with_code=False) == expected


def test_a_stray_file_on_the_hub_is_never_downloaded(tmp_path, httpserver, cache):
    hub = Hub(httpserver, write(tmp_path / "model", [*SETTINGS, INDEX, *SHARDS, SINGLE]))
    referee("init", tmp_path / "new", "--model", REPO, env=hub.env, expect=2)  # it has no tensors
    assert sorted(name for name, _ in hub.downloads) == sorted([*SETTINGS, INDEX, *SHARDS])


@pytest.mark.filterwarnings("error")
def test_an_index_that_was_left_behind_by_a_conversion_is_passed_over(tmp_path):
    assert SINGLE in checkpoint(write(tmp_path / "model", [*SETTINGS, INDEX, SINGLE])).files


@pytest.mark.parametrize(
    ("names", "contents", "message"),
    [
        (["config.json", "tokenizer_config.json", SINGLE], {}, "has no tokenizer. Copy"),
        (["tokenizer.json", SINGLE], {}, "has no config.json"),
        ([*SETTINGS, INDEX, SHARDS[0], SINGLE], {}, f"lacks the shard {SHARDS[1]}"),
        ([*SETTINGS, SHARDS[1]], {}, f"lacks the shard {SHARDS[0]}"),
        ([*SETTINGS, *SHARDS, SINGLE], {}, "more than one set of weights"),
        ([*SETTINGS, INDEX, *SHARDS], {INDEX: "[]"}, "no readable weight_map"),
        ([*SETTINGS, SINGLE], {SINGLE: POINTER}, "model.safetensors: is only a git LFS pointer"),
        ([*SETTINGS, SINGLE], {"tokenizer.json": POINTER}, "tokenizer.json: is only a git LFS"),
        ([*SETTINGS, "pytorch_model.bin"], {}, "only PyTorch .bin weights"),
        (["model-Q4_K_M.gguf"], {}, "only GGUF weights"),
        (["adapter_model.safetensors"], {}, "holds an adapter"),
    ],
)
def test_a_folder_that_cannot_be_loaded_is_refused_with_the_cause(
    tmp_path, names, contents, message
):
    folder = write(tmp_path / "model", names, **contents)
    with pytest.raises(UsageError, match=message):
        checkpoint(folder)
    with pytest.raises(UsageError, match=message):
        peek_at_model(Model(path=str(folder)), folder)


def test_a_models_own_code_is_part_of_it_only_if_that_is_asked_for(tmp_path):
    folder = write(tmp_path / "model", [*SETTINGS, SINGLE])
    before = checkpoint(folder)
    (folder / "own.py").write_text("")
    assert checkpoint(folder) == before
    trusted = get_checkpoint(Model(path=str(folder)), folder, Progress(), with_code=True)
    assert set(trusted.files) == {*before.files, "own.py"}


def test_a_folder_needs_only_a_config_to_be_read_without_weights(tmp_path):
    def read(name, names):
        model = Model(path=str(write(tmp_path / name, names)))
        return files_without_weights(model, Progress(), with_code=False)

    assert list(read("bare", ["config.json"])) == ["config.json"]
    assert sorted(read("whole", [*SETTINGS, INDEX, *SHARDS, "own.py"])) == SETTINGS
    with pytest.raises(UsageError, match="has no config"):
        read("none", ["tokenizer.json", SINGLE])


@pytest.mark.parametrize(
    ("config", "needed"),
    [('{"model_file": "own.py"}', True), ('{"auto_map": {}}', False), ("[", False)],
)
def test_only_a_model_file_shows_beforehand_that_code_is_needed(tmp_path, config, needed):
    (tmp_path / "config.json").write_text(config)
    assert needs_remote_code({"config.json": tmp_path / "config.json"}) is needed
