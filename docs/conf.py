"""Settings for `scripts/docs`. Sphinx reads the project's top folder, so that links work as they do in a clone."""

import re

import mmreplay

project, release = "mmreplay", mmreplay.__version__
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "docs/*.rst"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors, myst_enable_extensions = 4, ["html_image"]
default_role = "literal"  # the docstrings put code between single backticks
autodoc_member_order, autodoc_typehints, napoleon_use_ivar = "bysource", "none", True
napoleon_preprocess_types, napoleon_type_aliases = True, {"path": "``os.PathLike``"}
toc_object_entries_show_parents = "hide"
html_theme, html_title = "furo", f"mmreplay {release}"
html_copy_source = html_show_copyright = False
html_show_search_summary = False  # a browser cannot fetch those from files


def add_sidebar(app, name, source):
    """Make a part of the sidebar of each table in the README's last section."""
    if name != root_doc:
        return
    tables = re.findall(r"^(?:\|.*\n)+", source[0].partition("\n## Docs\n")[2], re.MULTILINE)
    for table in tables:
        caption, pages = table.split("|")[1].strip(), re.findall(r"\]\((docs/[\w-]+)\.md\)", table)
        if "docs/reference" in pages:
            pages.insert(pages.index("docs/reference") + 1, "docs/docstrings")
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def setup(app):
    app.connect("source-read", add_sidebar)
