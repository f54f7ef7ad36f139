"""The README and the manual: their code runs, their links resolve, and the API is complete."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import skinfluence

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_documentation_code_blocks_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    readme_namespace = {}
    exec("".join(extract_python_blocks(PAGES[0])), readme_namespace)
    test_set = readme_namespace["X_test"], readme_namespace["y_test"]
    assert (
        readme_namespace["cleaned"].score(*test_set)
        > readme_namespace["explainer"].score(*test_set) + 0.04
    )
    assert readme_namespace["issues"]["is_issue"].sum() >= 10
    assert readme_namespace["search"].best_params_["solver__depth"] == 1000
    # Each page of the manual runs in a copy of the README's namespace.
    for page in PAGES[1:]:
        exec(
            compile("".join(extract_python_blocks(page)), page.name, "exec"), dict(readme_namespace)
        )


def test_relative_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), target


def test_index_and_readme_link_to_every_page():
    index_text = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    readme_text = (ROOT / "README.md").read_text(encoding="utf-8")
    for page in PAGES[1:]:
        if page.name != "index.md":
            assert f"]({page.name})" in index_text
            assert f"](docs/{page.name})" in readme_text


def test_reference_includes_inherited_explainer_methods():
    context = runpy.run_path(ROOT / "docs/conf.py")["autosummary_context"]
    method_names = set(context["methods_by_class"]["InfluenceExplainer"])
    assert {"fit", "explain", "label_issues", "predict_proba", "verify"} <= method_names
    assert not {"get_params", "set_fit_request", "classes_"} & method_names


def test_every_public_name_and_method_has_docstring():
    context = runpy.run_path(ROOT / "docs/conf.py")["autosummary_context"]
    for name in skinfluence.__all__:
        value = getattr(skinfluence, name)
        assert value.__doc__, name
        for method_name in context["methods_by_class"].get(name, []):
            assert inspect.getdoc(getattr(value, method_name)), f"{name}.{method_name}"
