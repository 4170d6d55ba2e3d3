"""Renders HTML pages from Jinja templates, with all text escaped."""

import base64
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined


def _inline(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render_page(
    package: str, filters: Mapping[str, Callable[..., Any]], name: str = "page.html", **values: Any
) -> str:
    """Renders a Jinja template of `package` with these filters and values."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"inline": _inline, **filters}
    template = environment.from_string((files(package) / name).read_text("utf-8"))
    return template.render(**values)
