"""Build the manual with ``sphinx-build -W --keep-going docs build/manual``."""

import inspect
import pkgutil
import re

import sklearn_blr

project = "sklearn_blr"
release = sklearn_blr.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
smartquotes_action = "D"  # Only dashes: docstrings quote values, such as "auto", that readers copy.
myst_heading_anchors = 4

default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": True}
# As plain lists, in which one entry may describe several names.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

# Only the library constructs the classes of these modules, so their signatures are left out.
RESULT_MODULES = ("checking", "effects", "mixture", "posterior", "predictive")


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


def directive(module, name):
    """Return the autodoc directive of one public name."""
    path = f"{module}.{name}"
    value = pkgutil.resolve_name(path)
    if inspect.isfunction(value):
        return f".. autofunction:: {path}\n"
    if not inspect.isclass(value):
        return f".. autodata:: {path}\n   :no-value:\n"
    if module.rpartition(".")[2] in RESULT_MODULES:
        return f".. autoclass:: {path}()\n   :exclude-members: covariances\n"
    return f".. autoclass:: {path}\n"


def add_docstrings(app, name, source):
    """End each section of the API page with the docstrings of the names in its tables."""
    if name != "api":
        return
    sections = source[0].split("\n## ")
    for position, section in enumerate(sections):
        directives = [
            directive(module, entry)
            for module, rows in re.findall(r"^\| In `([\w.]+)`.*\n((?:\|.*\n)+)", section, re.M)
            for entry in re.findall(r"^\| `(\w+)", rows, re.M)
        ]
        if directives:
            sections[position] += "\n```{eval-rst}\n" + "\n".join(directives) + "```\n"
    source[0] = "\n## ".join(sections)


def skip_member(app, what, name, member, skip, options):
    """Leave out scikit-learn's own methods, and what only the library reads."""
    is_inherited = str(getattr(member, "__module__", "")).startswith("sklearn.")
    return True if is_inherited or name == "centered_std" else None


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("source-read", add_docstrings)
    app.connect("autodoc-skip-member", skip_member)
