"""How a worker starts or reaches a server, and what it finds that the server can do.

The referee and a worker share these types. They cross the pipe as JSON.
"""

from typing import Literal

from msgspec import Struct

ApiName = Literal["llama-server", "mlx-lm-server", "ollama", "openai"]

STREAMS = 8
"""How many requests a server that we start is set up to do at once."""
PYTHON = "python"
"""As a program, it stands for the referee's Python with the side's own packages."""
SERVED_NAME = "model"
"""The option that names the model on a server that is running."""

OLLAMA_VARIABLES = (
    "flash_attention",
    "gpu_overhead",
    "kv_cache_type",
    "llm_library",
    "multiuser_cache",
    "new_engine",
    "num_parallel",
    "sched_spread",
)
"""Ollama has no flags. These options are its environment's, in capitals after OLLAMA_."""
OLLAMA_REQUEST_OPTIONS = ("main_gpu", "num_batch", "num_gpu", "num_thread", "use_mmap")
OLLAMA_TEMPLATE = "template"


class Server(Struct, frozen=True, kw_only=True):
    """It has a `command`, which a worker runs in `folder`, or else the `url` of one that runs."""

    api: ApiName
    url: str = ""
    command: tuple[str, ...] = ()
    folder: str = ""
    environment: tuple[tuple[str, str], ...] = ()
    health: str = "/health"
    start_seconds: float
    stall_seconds: float
