"""Sphinx settings. `nox -s docs` builds the manual from the repository's root."""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

import ferrax

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "Ferrax"
release = ferrax.__version__
extensions = ["myst_parser", "reference"]

root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*.md",
    "docs/**/*.md",
    "ferrax/data/DIGITS.md",
]
exclude_patterns = [".*", "build"]
nitpicky = True

myst_heading_anchors = 4
myst_enable_extensions = ["colon_fence"]
smartquotes = False  # they would turn an option's two hyphens into a dash

add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = html_copy_source = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Make the sidebar from the index's tables, as a git host would show a toctree as code."""
    if name == root_doc:
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^\| \[(.+?)\]\((\S+\.md)\)", section, re.MULTILINE)
            entries = "".join(f"{title} <{path}>\n" for title, path in pages)
            caption = section.partition("\n")[0]
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"
    elif name == "ferrax/data/DIGITS":
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
