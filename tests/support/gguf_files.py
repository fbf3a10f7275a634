"""Converts a Llama checkpoint's folder to a GGUF file that llama.cpp and Ollama can run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_HEADS_OF = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def write_gguf(
    model_folder: Path,
    out: Path,
    weights: str = "F32",
    *,
    edit: Callable[[gguf.GGUFWriter], None] | None = None,
    tensors_a_part: int = 0,
) -> Path:
    """Write `out`, with every matrix in the type that `weights` names, and return its path.

    `edit` is given the writer last, to change its metadata. With `tensors_a_part`, the model is
    split into files that are named after `out`, and the first is returned.
    """
    config = _read_json(model_folder / "config.json")
    writer = gguf.GGUFWriter(out, "llama", split_max_tensors=tensors_a_part)
    writer.add_name(model_folder.name)
    writer.add_file_type(_FILE_TYPES[weights])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_tokenizer(writer, model_folder)
    _add_weights(writer, model_folder, config, gguf.GGMLQuantizationType[weights])
    if edit is not None:
        edit(writer)
    first = writer.format_shard_names(out)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _add_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    heads = config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    settings = _read_json(folder / "tokenizer_config.json")
    ids = tokenizer["model"]["vocab"]
    types = dict.fromkeys(ids, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        ids[added["content"]] = added["id"]
        is_special = added["special"]
        types[added["content"]] = gguf.TokenType["CONTROL" if is_special else "USER_DEFINED"]
    words = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    splits_digits = "Digits" in json.dumps(tokenizer["pre_tokenizer"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if splits_digits else "gpt-2")
    writer.add_token_list(words)
    writer.add_token_types([types[word] for word in words])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(settings["bos_token"] in json.dumps(tokenizer["post_processor"]))
    template = folder / "chat_template.jinja"
    if template.exists():
        writer.add_chat_template(template.read_text())
    elif "chat_template" in settings:
        writer.add_chat_template(settings["chat_template"])


def _add_weights(
    writer: gguf.GGUFWriter, folder: Path, config: Any, matrix_type: gguf.GGMLQuantizationType
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in sorted(_float32_weights(folder).items()):
        role = name.split(".")[-2]
        ordered = values
        if role in _HEADS_OF:
            ordered = _with_rotated_pairs_adjacent(values, heads=config[_HEADS_OF[role]])
        stored_type = matrix_type if ordered.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=(".weight",))),
            gguf.quants.quantize(ordered, stored_type),
            raw_dtype=stored_type,
        )


def _float32_weights(folder: Path) -> dict[str, Any]:
    """numpy has no bfloat16, which is the upper half of a float32."""
    weights = {}
    for path in folder.glob("model*.safetensors"):
        for name, tensor in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
            if tensor["dtype"] == "BF16":
                halves = np.frombuffer(tensor["data"], np.uint16)
                values = (halves.astype(np.uint32) << 16).view(np.float32)
            else:
                stored_as = {"F32": np.float32, "F16": np.float16}[tensor["dtype"]]
                values = np.frombuffer(tensor["data"], stored_as).astype(np.float32)
            weights[name] = values.reshape(tensor["shape"])
    return weights


def _with_rotated_pairs_adjacent(matrix: Any, heads: int) -> Any:
    """transformers rotates the two halves of a head together, and llama.cpp its neighbours."""
    rows, columns = matrix.shape
    halves = matrix.reshape(heads, 2, -1, columns)
    return halves.transpose(0, 2, 1, 3).reshape(rows, columns)
