"""The package's templates. They use << >> and <% %>, since workflows are full of braces."""

from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from mlx_referee.storage.bundled import PACKAGE

Filters = Mapping[str, Callable[..., str]]


class Templates:
    """Compiles each template once. In HTML and SVG, every value is escaped."""

    def __init__(self, filters: Filters) -> None:
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(PACKAGE / "templates"),
            variable_start_string="<<",
            variable_end_string=">>",
            block_start_string="<%",
            block_end_string="%>",
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=jinja2.StrictUndefined,
            autoescape=jinja2.select_autoescape(("html.jinja", "svg.jinja")),
            auto_reload=False,
        )
        self._environment.filters.update(filters)

    def render(self, name: str, /, **values: Any) -> str:
        return self._environment.get_template(f"{name}.jinja").render(values)


def render(name: str, filters: Filters, /, **values: Any) -> str:
    return Templates(filters).render(name, **values)
