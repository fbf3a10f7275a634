"""Models and engines for the tests of servers."""

import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from support import stand_in_server, tiny
from support.gguf_files import write_gguf

ENGINE = """
schema_version = 1
api = "openai"
program = "python"
arguments = "{script} --port {{port}}"
"""


def write_plain_writer(root):
    """Write the tiny model as `folder` and `f32.gguf`, with no liking for bytes that are no text."""
    folder = tiny.write_model(root / "folder")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    for token in range(tiny.VOCABULARY):
        text = tokenizer.decode([token])
        if not (text.isascii() and text.isprintable() and text.strip()):
            weights["lm_head.weight"][token] = 0
    save_file(weights, folder / "model.safetensors")
    write_gguf(folder, root / "f32.gguf")


def write_stand_in_engine(folder, more="", script="{engine}/serve.py"):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(stand_in_server.__file__), folder / "serve.py")
    (folder / "engine.toml").write_text(ENGINE.format(script=script) + more)
    return folder
