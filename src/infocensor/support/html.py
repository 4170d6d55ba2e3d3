"""Filling a package's page.html, with all text escaped and all pictures inside the page."""

import base64
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined


def _inline(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render_page(package: str, filters: Mapping[str, Callable[..., Any]], **values: Any) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"inline": _inline, **filters}
    template = environment.from_string((files(package) / "page.html").read_text("utf-8"))
    return template.render(**values)
