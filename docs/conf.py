"""Sphinx's settings. `make docs` builds the site into build/docs."""

import re
from typing import Any

from infocensor import __version__

project = "InfoCensor"
release = __version__
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = f"InfoCensor {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
exclude_patterns = ["tools"]


def _link_to_changelog(*arguments: Any) -> None:
    """Points links to CHANGELOG.md at its page in the site. The last argument holds the source."""
    source = arguments[-1]
    source[0] = re.sub(r"\((\.\./)?CHANGELOG\.md\)", "(/changelog.md)", source[0])


def setup(app: Any) -> None:
    app.connect("source-read", _link_to_changelog)
    app.connect("include-read", _link_to_changelog)
