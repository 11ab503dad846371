"""The manual as a site: `make docs`. Nothing in the build or in its pages needs the network."""

import re

from sphinx.ext.napoleon import Config, GoogleDocstring

project = html_title = "torchmc"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"
smartquotes_action = "D"  # Dashes alone: a quoted string must stay as it is typed.
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"


def read_docstring(app, what, name, obj, options, lines):
    """Docstrings are plain text, with `code`, indented equations and Google's sections.

    Napoleon is called here, since as an extension it takes a property's first clause for a type.
    """
    paragraphs = [
        f"::\n\n{text}" if text.startswith("    ") else _escaped(text)
        for text in "\n".join(lines).split("\n\n")
        if not text.startswith("Alias for field number")  # A named tuple's own filler.
    ]
    config = Config(napoleon_use_ivar=True)
    lines[:] = GoogleDocstring("\n\n".join(paragraphs), config, what="function").lines()


def _escaped(text):
    """So that |x| and [batch, *shape] are not markup."""
    return re.sub(r"(`[^`]*`)|[*|]", lambda found: found[1] or "\\" + found[0], text)


def setup(app):
    app.connect("autodoc-process-docstring", read_docstring)
