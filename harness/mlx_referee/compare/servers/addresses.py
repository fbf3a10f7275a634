"""Reads the URL of a server that is running. No message repeats a URL that may hold a secret."""

import re
from urllib.parse import urlsplit

from mlx_referee.errors import UsageError

_MOST_CHARACTERS = 250
_ENDPOINT = re.compile(r"(/v1(/(chat/)?completions|/models)?|/api/(generate|chat))?/*$")
_HOST_AND_PORT = re.compile(r"(localhost|[0-9]+(\.[0-9]+){3}|\[[0-9a-f:]+\]):[0-9]+(/.*)?")


def is_url(given: str) -> bool:
    return "://" in given or bool(_HOST_AND_PORT.fullmatch(given))


def read_url(given: str, name: str) -> str:
    """Return the address under which /v1 lies. `name` is BASE or HEAD."""
    if "://" not in given:
        raise UsageError(f"{name}: a server's URL begins with http:// or https://. Add that.")
    if re.search(r"[@?#]", given):
        raise UsageError(
            f"{name}: a URL is shown in the report, so it may have no user name, password or query."
            " Give the server's key in MLX_REFEREE_API_KEY."
        )
    try:
        address = urlsplit(given.strip())
        is_whole = address.hostname and address.port != 0 and re.fullmatch("[!-~]+", given.strip())
    except ValueError:
        is_whole = False
    if not is_whole or address.scheme not in ("http", "https") or len(given) > _MOST_CHARACTERS:
        raise UsageError(
            f"{name}: is no server's URL. Write one such as http://localhost:8080, in at most"
            f" {_MOST_CHARACTERS} characters. For a git repository, clone it and name a ref."
        )
    return f"{address.scheme}://{address.netloc}{_ENDPOINT.sub('', address.path, count=1)}"
