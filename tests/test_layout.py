"""Imports point down the layers of docs/architecture.md, never up."""

import ast
from pathlib import Path

import pytest

import osculate

ROOT = Path(osculate.__file__).parent
LAYERS = [
    *("__main__", "methods", "cli", "fitting", "reports", "formula", "torch", "api", "starts"),
    *("sensitivity", "solvers", "verdict", "curvature", "steps", "problems", "derivatives"),
    *("tape", "linalg", "arrays", "compiled"),
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}
del FILES["__init__"]


def imports(module):
    """Yield every module that this one names in an import, at any depth."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    return {name.removeprefix("osculate.") for name in imports(module)} & FILES.keys()


def layer(module):
    return LAYERS.index(module.split(".")[0])


def test_imports_point_down():
    upward = [
        (one, other) for one in FILES for other in own_imports(one) if layer(other) < layer(one)
    ]
    assert not upward


@pytest.mark.parametrize("library", ["numba", "llvmlite"])
def test_one_package_knows_the_compiler(library):
    users = {one for one in FILES if any(name.split(".")[0] == library for name in imports(one))}
    assert {module.split(".")[0] for module in users} == {"compiled"}
