"""Sphinx configuration of the manual. The README gives the build command.

The source directory is the repository's root, so that a relative link in a Markdown page has the
same target in the repository and in the built manual.
"""

import re
from pathlib import Path

from sklearn.base import BaseEstimator

import skinfluence

REPOSITORY_ROOT = Path(__file__).parents[1]
# Pages that exist only in the built manual, by the section of index.md that they are added to.
GENERATED_PAGES = {
    "Reference": [("API reference", "generated/reference/index")],
    "Get started": [("Examples", "generated/examples/index")],
}
# The scripts that the gallery runs. The others are slow, download data or start a cluster.
EXECUTED_EXAMPLES = [
    "quick_start",
    "crowd_votes",
    "data_sources",
    "group_gap",
    "mnist_lissa",
    "robust_coefficient",
]

project = "skinfluence"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/_templates"]
# Absolute, because autosummary resolves a relative path against the source directory.
templates_path = [str(REPOSITORY_ROOT / "docs/_templates")]
smartquotes = False  # quotes in docstrings delimit Python strings
default_role = "literal"
highlight_language = "python"
myst_heading_anchors = 4

toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"
numpydoc_show_class_members = False  # _templates/class.rst lists the methods

sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "docs/generated/examples",
    "filename_pattern": rf"({'|'.join(EXECUTED_EXAMPLES)})\.py$",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
    "show_signature": False,
}

html_title = "skinfluence"
html_theme = "pydata_sphinx_theme"
html_theme_options = {
    "show_toc_level": 2,
    "navbar_center": [],
    "footer_start": [],
    "footer_end": [],
}
html_sidebars = {"**": ["contents.html"]}
html_show_sourcelink = False
html_copy_source = False


def list_documented_methods(public_class):
    """Return a public class's methods, own or inherited, except scikit-learn's generic ones."""
    return [
        name
        for name in dir(public_class)
        if not name.startswith(("_", "set_"))
        and not hasattr(BaseEstimator, name)
        and callable(getattr(public_class, name))
    ]


autosummary_context = {
    "methods_by_class": {
        name: list_documented_methods(value)
        for name, value in vars(skinfluence).items()
        if isinstance(value, type)
    }
}


def write_reference_index(app, config):
    """Write the autosummary tables of `skinfluence.__all__`, from which Sphinx generates pages."""
    names_by_title = {"Classes": [], "Functions": [], "Displays": []}
    for name in skinfluence.__all__:
        if name.endswith("Display"):
            names_by_title["Displays"].append(name)
        elif isinstance(getattr(skinfluence, name), type):
            names_by_title["Classes"].append(name)
        else:
            names_by_title["Functions"].append(name)

    lines = ["API reference", "=============", "", ".. currentmodule:: skinfluence", ""]
    lines += ["The :doc:`conventions </docs/api>` apply to every call.", ""]
    for title, names in names_by_title.items():
        template = "function.rst" if title == "Functions" else "class.rst"
        lines += [title, "-" * len(title), "", ".. autosummary::", "   :toctree:"]
        lines += ["   :nosignatures:", f"   :template: {template}", ""]
        lines += [*(f"   {name}" for name in names), ""]

    index_path = REPOSITORY_ROOT / "docs/generated/reference/index.rst"
    index_path.parent.mkdir(parents=True, exist_ok=True)
    for stale_page in index_path.parent.glob("*.rst"):
        stale_page.unlink()
    index_path.write_text("\n".join(lines), encoding="utf-8")


def add_toctrees(app, document_name, source):
    """Derive one hidden toctree from the list of links in each section of index.md."""
    if document_name != root_doc:
        return
    introduction, *sections = source[0].split("\n## ")
    toctrees = []
    for index, section in enumerate(sections):
        caption = section.partition("\n")[0]
        entries = re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        for title, target in GENERATED_PAGES.get(caption, []):
            section += f"- [{title}]({target}.rst)\n"
            entries.append((title, target))
        sections[index] = section
        lines = [f"{title} <{target}>" for title, target in entries]
        toctrees += ["```{toctree}", ":hidden:", f":caption: {caption}", *lines, "```"]
    source[0] = "\n## ".join(["\n".join([introduction, *toctrees, ""]), *sections])


def link_examples_to_gallery(app, document_name, source):
    """Replace each Markdown link to an example script by a link to its gallery page."""
    source[0] = re.sub(
        r"\]\((?:\.\./)?examples/(\w+)\.py\)", r"](/docs/generated/examples/\1.rst)", source[0]
    )


def escape_shape_underscores(app, object_type, name, value, options, lines):
    """Escape the trailing underscore in ``shape (n_features_in_,)``, which is reST link syntax."""
    for index, line in enumerate(lines):
        lines[index] = re.sub(r"(shape \([\w, ]*\w)_(?=[,.)])", r"\1\\_", line)


def setup(app):
    app.connect("autodoc-process-docstring", escape_shape_underscores, priority=900)
    app.connect("config-inited", write_reference_index)
    app.connect("source-read", add_toctrees)
    app.connect("source-read", link_examples_to_gallery)
