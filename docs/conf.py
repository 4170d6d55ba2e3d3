"""Sphinx's settings. `make docs` builds the site into build/docs."""

from infocensor import __version__

project = "InfoCensor"
release = __version__
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = f"InfoCensor {release}"
html_show_copyright = False
html_copy_source = False
exclude_patterns = ["tools"]
