"""Each subpackage imports only from the layers below it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "skinfluence"
LAYERS = [
    "_utils",
    "_objective",
    "_linalg",
    "_budget",
    "solvers",
    "_optimize",
    "_influence",
    "_sklearn",
    "_trees",
    "_refits",
    "_transformers",
    "_analysis",
    "_engine",
    "_queries",
    "_cleaning",
    "_audit",
    "_explainer",
    "_data_audit",
    "_plot",
    "_widget",
    "__init__",
]


def iter_imported_layers(path):
    package_parts = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module_parts = [
                *package_parts[: len(package_parts) + 1 - node.level],
                *filter(None, [node.module]),
            ]
            yield from (".".join([*module_parts, name.name]).split(".")[0] for name in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "skinfluence" not in ast.unparse(node), "use relative imports"


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    allowed_layers = set(LAYERS[: LAYERS.index(layer) + 1]) - (
        {"_influence"} if layer == "_sklearn" else set()
    )
    if layer == "_plot":
        allowed_layers = {"_utils", "solvers", "_explainer", "_plot"}
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        assert set(iter_imported_layers(path)) <= allowed_layers, path


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "_explainer"])
def test_private_attributes_are_not_accessed_across_modules(layer):
    for path in PACKAGE.glob(f"{layer}/**/*.py"):
        text = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text)):
            is_private = isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr)
            if is_private and ast.unparse(node.value) != "self":
                is_defined_in_module = re.search(rf"(def |self\.){node.attr}\b", text)
                assert is_defined_in_module or node.attr in ("_replace", "_asdict"), (
                    path,
                    node.attr,
                )


def test_every_module_has_layer_and_every_package_has_tests():
    assert {
        path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")
    } == set(LAYERS)
    for layer in filter(lambda layer: (PACKAGE / layer).is_dir(), LAYERS):
        assert list((ROOT / "tests" / layer.strip("_")).glob("test_*.py")), layer
