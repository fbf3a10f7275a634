"""A GGUF as a model's folder: what is derived from it, how it is named, and what is refused."""

import io
import json
import random
import struct

import gguf
import huggingface_hub as hf
import pytest
import sentencepiece
from huggingface_hub.hf_api import api
from tokenizers import Tokenizer

from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.named_models import fetch_checkpoint, fetch_models, link_files
from mlx_referee.errors import RunError, UsageError
from mlx_referee.models import gguf_header
from mlx_referee.models.gguf_model import gguf_file
from mlx_referee.models.sizes import model_size
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.worker.tokenizer import TokenizerHost
from support import tiny
from support.gguf_files import write_gguf
from support.hub import REPO, REVISION

TEXTS = ("It's 1234 steps, isn't it?", "  Ça va?\n\n日本語 🙂 \t", "a")


def fetch(given, **options):
    (model,) = fetch_models([str(given)], Progress(), with_code=False, **options)
    return model


def config_of(model):
    return json.loads(model.files["config.json"].read_text())


def tokenizer_of(model):
    return Tokenizer.from_file(str(model.files["tokenizer.json"]))


def setting(key, value, kind=None):
    """Make an edit that sets one of a GGUF's values."""
    return lambda writer: writer.add_key_value(
        key, value, kind or gguf.GGUFValueType.get_type(value)
    )


def renaming(words):
    """Make an edit that puts user-defined tokens in the place of those with these ids."""

    def edit(writer):
        for token, word in words.items():
            writer.kv_data[0]["tokenizer.ggml.tokens"].value[token] = word
            writer.kv_data[0]["tokenizer.ggml.token_type"].value[token] = 4

    return edit


@pytest.fixture(scope="module")
def q8(tiny_model, tmp_path_factory):
    return write_gguf(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("weights", "bits"), [("F32", 32), ("F16", 16), ("Q8_0", 8.5), ("Q4_0", 4.5)]
)
def test_a_gguf_has_the_shape_of_its_folder_and_its_own_bits(tiny_model, tmp_path, weights, bits):
    path = write_gguf(tiny_model, tmp_path / "any.gguf", weights)
    model = fetch(path)
    assert model.is_gguf
    assert not fetch(tiny_model).is_gguf
    assert model.files["model.gguf"] == path
    assert config_of(model)["gguf_type"] == weights

    shape = read_shape(link_files(model.files, tmp_path))
    assert (shape.vocabulary, shape.context) == (tiny.VOCABULARY, 1024)
    assert (shape.window, shape.has_experts, shape.has_16_bits) == (None, False, bits < 32)
    size = model_size(1000, model.files["config.json"])
    assert size.bits == pytest.approx(bits, abs=0.1)
    assert size.loaded_bytes(on_cpu=True) == 1000
    original = model_size(1000, tiny_model / "config.json")
    assert size.cache_values_per_token == original.cache_values_per_token


def test_a_window_experts_and_a_mix_of_types_are_read(tiny_model, tmp_path):
    def edit(writer):
        writer.add_sliding_window(64)
        writer.add_expert_count(8)
        writer.add_head_count_kv([0, 2])
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)

    model = fetch(write_gguf(tiny_model, tmp_path / "m.gguf", "Q4_0", edit=edit))
    shape = read_shape(link_files(model.files, tmp_path))
    assert (shape.window, shape.has_experts) == (64, True)
    assert (config_of(model)["num_key_value_heads"], config_of(model)["gguf_type"]) == (2, "Q4_K_M")


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_the_tokenizers_worker_answers_as_for_the_folder(tiny_model, tmp_path, architecture):
    edit = setting("general.architecture", architecture)
    model = fetch(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit))

    def answers(folder):
        host = TokenizerHost()
        host.load(str(folder))
        texts = list(TEXTS)
        encoded = (host.encode(texts), host.encode_quickly(texts), host.chat(texts))
        decoded = host.decode([[token] for token in range(tiny.VOCABULARY)])
        return (host.fault(), host.special_tokens(), host.stop_tokens(), encoded, decoded)

    assert answers(link_files(model.files, tmp_path)) == answers(tiny_model)


@pytest.mark.parametrize("rule", ["smollm", "llama-bpe", "qwen2", "unheard-of"])
def test_any_rule_for_splitting_gives_the_text_back(tiny_model, tmp_path, rule):
    edit = setting("tokenizer.ggml.pre", rule)
    tokenizer = tokenizer_of(fetch(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)))
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_an_added_token_decodes_as_its_own_text(tiny_model, tmp_path):
    words = {500: "<café>", 501: "<｜a▁b｜>", 502: "\n \n", 503: "(é+$"}
    tokenizer = tokenizer_of(
        fetch(write_gguf(tiny_model, tmp_path / "m.gguf", edit=renaming(words)))
    )
    assert {token: tokenizer.decode([token]) for token in words} == words


@pytest.mark.parametrize("adds_a_space", [True, False])
def test_sentencepiece_is_read_as_its_own_library_reads_it(tiny_model, tmp_path, adds_a_space):
    trained = io.BytesIO()
    prose = min((EXAMPLES / "dense/public/texts").iterdir()).read_text()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose.split(". ")),
        model_writer=trained,
        model_type="bpe",
        vocab_size=tiny.VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_a_space,
        minloglevel=2,
    )
    right = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokens = list(range(tiny.VOCABULARY))

    def edit(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(right.id_to_piece(tokens))
        writer.add_token_scores([right.get_score(token) for token in tokens])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (tiny.VOCABULARY - 259))
        writer.add_add_space_prefix(adds_a_space)
        writer.add_bos_token_id(1)

    tokenizer = tokenizer_of(fetch(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit)))
    for text in (*TEXTS, prose[:2000]):
        encoded = tokenizer.encode(text).ids
        assert encoded == [1, *right.encode(text)]
        assert tokenizer.decode(encoded) == text
    letter = right.piece_to_id("a")
    for token in tokens[3:]:
        assert tokenizer.decode([letter, token]) == right.decode([letter, token])


def test_a_split_model_is_found_from_any_part_and_needs_them_all(tiny_model, tmp_path):
    first = write_gguf(tiny_model, tmp_path / "m.gguf", "Q8_0", tensors_a_part=12)
    second = tmp_path / "m-00002-of-00002.gguf"
    model = fetch(second)
    assert model.files["model-00002-of-00002.gguf"] == second
    assert gguf_file(link_files(model.files, tmp_path)).resolve() == first
    assert config_of(model)["gguf_bits"] == pytest.approx(8.5, abs=0.1)
    second.unlink()
    with pytest.raises(UsageError, match=f"lacks the part {second.name}"):
        fetch(first)
    with pytest.raises(UsageError, match="holds part 1 of 2 where part 1 of 1"):
        fetch(first.rename(tmp_path / "renamed.gguf"))


def test_what_is_derived_is_cached_by_content_and_mended(q8, tmp_path):
    config = fetch(q8).files["config.json"]
    written = config.stat().st_mtime_ns
    blob = tmp_path / "sha256-0123"
    blob.write_bytes(q8.read_bytes())
    assert fetch(blob).files["config.json"] == config
    assert config.stat().st_mtime_ns == written
    config.write_text("{}")
    assert config_of(fetch(q8))["gguf_type"] == "Q8_0"


def with_one_value(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value + bytes(64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: b"", "is cut short"),
        (lambda whole: whole[:2000], "is cut short"),
        (lambda whole: whole[:-100], r"has [\d,]+ of its [\d,]+ bytes"),
        (lambda whole: b"<html>" + whole, "is not a GGUF file"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git LFS pointer"),
        (lambda whole: b"GGUF\0\0\0\3" + whole[8:], "is not little-endian"),
        (lambda whole: whole[:8] + b"\xff" * 8 + whole[16:], "tensors, and the limit is"),
        (lambda whole: with_one_value(struct.pack("<IIQ", 9, 0, 1 << 60)), "over the limit of"),
        (lambda whole: with_one_value(struct.pack("<IQ", 8, 1 << 60)), "is cut short"),
        (lambda whole: with_one_value(struct.pack("<IIQ", 9, 9, 1)), "of an unknown type"),
        (lambda whole: with_one_value(struct.pack("<II", 4, 1)), "has no tokenizer"),
    ],
)
def test_a_broken_file_is_refused_by_name(q8, tmp_path, change, message):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(change(q8.read_bytes()))
    with pytest.raises(UsageError, match=f"^{broken}: .*{message}"):
        fetch(broken)


def test_a_header_over_the_limit_is_refused(q8, monkeypatch):
    monkeypatch.setattr(gguf_header, "MAX_HEADER_BYTES", 5000)
    with pytest.raises(UsageError, match="its header is over the limit"):
        fetch(q8)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("tokenizer.ggml.model", "rwkv"), "of the kind 'rwkv'. Only byte-level BPE"),
        (setting("tokenizer.ggml.tokens", [1, 2]), "tokens has values of the wrong type"),
        (setting("tokenizer.ggml.token_type", [1]), "is not as long as its vocabulary"),
        (setting("llama.block_count", "two"), "block_count has a value of the wrong type"),
        (setting("general.architecture", "../x"), "names no architecture"),
        (renaming({500: "<x>", 501: "<x>"}), "has a token twice"),
    ],
)
def test_metadata_that_cannot_serve_is_refused(tiny_model, tmp_path, edit, message):
    with pytest.raises(UsageError, match=message):
        fetch(write_gguf(tiny_model, tmp_path / "m.gguf", edit=edit))


def test_no_damage_to_a_header_gives_anything_but_a_model_or_a_refusal(q8, tmp_path):
    chance = random.Random(0)
    refused = 0
    for _ in range(100):
        content = bytearray(q8.read_bytes())
        content[chance.randrange(content.index(b"output_norm.weight"))] = chance.randrange(256)
        (tmp_path / "m.gguf").write_bytes(content)
        try:
            assert tokenizer_of(fetch(tmp_path / "m.gguf")).encode("It is.").ids
        except UsageError:
            refused += 1
    assert 0 < refused < 100


def test_a_name_that_is_no_gguf_says_how_to_name_one(q8):
    with pytest.raises(UsageError, match=r"has only GGUF weights.*owner/name:Q8_0"):
        fetch(q8.parent)
    with pytest.raises(UsageError, match="has only GGUF weights"):
        fetch(q8.parent, with_weights=False)
    with pytest.raises(UsageError, match=r"^--head-model no/such.gguf: is not a file"):
        fetch_checkpoint("no/such.gguf", "--head-model", Progress(), with_code=False)
    with pytest.raises(UsageError, match="a GGUF has no miniature"):
        fetch(f"mini:{q8}")


@pytest.fixture
def local_hub(hub, tmp_path, monkeypatch):
    endpoint = hub.env["HF_ENDPOINT"]
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hf.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "library"))
    monkeypatch.setattr(api, "endpoint", endpoint)
    return hub


@pytest.fixture
def gguf_hub(local_hub, q8, tiny_model, tmp_path):
    write_gguf(tiny_model, tmp_path / "m.gguf", "F16", tensors_a_part=12)
    parts = {f"F16/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*.gguf")}
    others = ("m-BF16.gguf", "mmproj-Q8_0.gguf", "m-Q4_K_M.gguf", "m-Q4_0.gguf", "old/m.Q4_0.gguf")
    local_hub.files = {q8.name: q8.read_bytes(), **parts, **dict.fromkeys(others, b"unread")}
    return local_hub


@pytest.mark.parametrize(
    "ending",
    [":Q8_0", ":q8_0", f"@{REVISION}:Q8_0", "/tiny-Q8_0.gguf", f"@{REVISION}/tiny-Q8_0.gguf"],
)
def test_one_file_of_a_repository_is_downloaded_once(gguf_hub, q8, ending):
    model = fetch(REPO + ending)
    assert model.revision == REVISION
    assert model.files["model.gguf"].read_bytes() == q8.read_bytes()
    assert fetch(REPO + ending).files == model.files
    assert gguf_hub.downloads == [(q8.name, 0)]


@pytest.mark.parametrize("ending", [":F16", "/F16/m-00001-of-00002.gguf"])
def test_every_part_in_a_repositorys_folder_is_downloaded(gguf_hub, ending):
    files = fetch(REPO + ending).files
    for part in ("00001-of-00002.gguf", "00002-of-00002.gguf"):
        assert files[f"model-{part}"].read_bytes() == gguf_hub.files[f"F16/m-{part}"]


def test_a_download_is_held_to_its_checksum(gguf_hub):
    gguf_hub.corrupt = True
    with pytest.raises(RunError, match="could not be fetched intact"):
        fetch(f"{REPO}:Q8_0")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (REPO, "has only GGUF weights.*owner/name:Q8_0"),
        (f"{REPO}:Q4_K", "has no GGUF for Q4_K. Name one of F16/m-00001-of-00002.gguf, m-BF16"),
        (f"{REPO}:Q4_0", "more than one GGUF for Q4_0. Name one of m-Q4_0.gguf, old/m.Q4_0.gguf,"),
        (f"{REPO}/other.gguf", "has no GGUF for other.gguf"),
        ("owner/absent:Q8_0", "is not a file, and Hugging Face has no owner/absent"),
    ],
)
def test_a_name_on_the_hub_that_picks_no_one_file_is_refused(gguf_hub, given, message):
    with pytest.raises(UsageError, match=message):
        fetch(given)
    assert gguf_hub.downloads == []


def test_without_weights_only_a_ggufs_header_is_needed(gguf_hub, q8):
    gguf_hub.stop_at = 30_000
    model = fetch(f"{REPO}:Q8_0", with_weights=False)
    local = fetch(q8, with_weights=False)
    assert model.is_gguf
    assert sorted(model.files) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(local.files) == sorted(model.files)
    assert all(
        path.read_text() == local.files[name].read_text() for name, path in model.files.items()
    )
    fetch(f"{REPO}:Q8_0", with_weights=False)
    assert len(gguf_hub.downloads) == 1


def test_without_weights_a_refusal_by_the_hub_is_explained(gguf_hub):
    gguf_hub.token = "secret"
    with pytest.raises(UsageError, match="is gated"):
        fetch(f"{REPO}:Q8_0", with_weights=False)


def test_without_weights_a_checkpoint_still_has_a_shape(local_hub, tmp_path):
    model = fetch(REPO, with_weights=False)
    assert "model.safetensors" not in {*model.files, *dict(local_hub.downloads)}
    assert read_shape(link_files(model.files, tmp_path)).vocabulary == tiny.VOCABULARY
