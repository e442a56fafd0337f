"""Build the manual with ``sphinx-build -W --keep-going docs build/manual``."""

import re

import sklearn_blr

project = "sklearn_blr"
release = sklearn_blr.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
smartquotes_action = "D"  # Only dashes: docstrings quote values, such as "auto", that readers copy.
myst_heading_anchors = 3  # The same anchors as a git host gives.

default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": True}
# As plain lists, in which one entry may describe several names.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]


def add_contents(app, name, source):
    """Make the sidebar from the index's headings and tables, so that it stays plain Markdown."""
    if name != "index":
        return
    trees = []
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^\| \[(.+?)\]\((\w+)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in links)
        trees.append(f"```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n")
    introduction, heading, rest = source[0].partition("\n## ")
    source[0] = "\n".join([introduction, *trees, heading + rest])


def skip_member(app, what, name, member, skip, options):
    """Leave out scikit-learn's own methods, and what only the library reads."""
    is_inherited = str(getattr(member, "__module__", "")).startswith("sklearn.")
    return True if is_inherited or name == "centered_std" else None


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("autodoc-skip-member", skip_member)
