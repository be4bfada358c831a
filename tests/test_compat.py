"""JAX's private and experimental APIs are used through one module, and only on first use."""

import ast

from tests.helpers import ROOT

UNSTABLE = ("jax._src", "jax.experimental", "jax.interpreters", "jaxlib")
COMPAT = ROOT / "eqxrl" / "_compat.py"


def unstable_imports(nodes):
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith(UNSTABLE)]


def test_no_other_module_imports_one():
    files = (ROOT / "eqxrl").rglob("*.py")
    importers = [x for x in files if unstable_imports(ast.walk(ast.parse(x.read_text())))]
    assert importers == [COMPAT]


def test_importing_eqxrl_needs_none():
    assert not unstable_imports(ast.parse(COMPAT.read_text()).body)
