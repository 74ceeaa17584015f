"""How `make docs` builds the site. It needs no network, and neither does the site."""

project = "trainrig"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 4  # Links to headings are then the same as in the plain files.
default_role = "code"  # Docstrings mark code with single backticks.
autodoc_member_order = "bysource"
autodoc_typehints = "none"

html_theme = "furo"
html_title = "trainrig"
html_static_path = html_css_files = ["site.css"]
html_show_copyright = False
