"""The docstring of every public call has an example and cross-references."""

import inspect
from operator import attrgetter

import pytest

import skinfluence


def list_public_calls():
    """Return the exported names, the explainer's methods, and `from_*` and `to_html` methods."""
    names = []
    for name in skinfluence.__all__:
        names.append(name)
        for method_name, method in inspect.getmembers(
            getattr(skinfluence, name), inspect.isroutine
        ):
            # scikit-learn generates the set_*_request methods and their docstrings.
            if method_name.startswith(("_", "set_")) or method.__module__.startswith("sklearn."):
                continue
            if name == "InfluenceExplainer" or method_name.startswith(("from_", "to_html")):
                names.append(f"{name}.{method_name}")
    return names


@pytest.mark.parametrize("name", list_public_calls())
def test_docstring_has_see_also_and_examples(name):
    docstring = inspect.cleandoc(attrgetter(name)(skinfluence).__doc__)
    assert "\nSee Also\n--------\n" in docstring
    assert ">>> " in docstring.partition("\nExamples\n--------\n")[2]
