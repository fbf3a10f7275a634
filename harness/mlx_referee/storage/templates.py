"""The package's templates. They use << >> and <% %>, since workflows are full of braces."""

from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from mlx_referee.storage.bundled import PACKAGE


def render(name: str, filters: Mapping[str, Callable[..., str]], /, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PACKAGE / "templates"),
        variable_start_string="<<",
        variable_end_string=">>",
        block_start_string="<%",
        block_end_string="%>",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(filters)
    return environment.get_template(f"{name}.jinja").render(values)
