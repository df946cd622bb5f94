"""Imports run one way: down the list in docs/code.md."""

import ast
import re

from tests.support import REPO


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_part_imports_only_those_below_it():
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (REPO / "docs/code.md").read_text(), re.MULTILINE)
    upward = []
    for path in REPO.glob("localformer/**/*.py"):
        own = path.relative_to(REPO / "localformer").parts[0].removesuffix(".py")
        if own not in ("__init__", "conf"):
            used = {name.split(".")[1] for name in imported(path) if name.startswith("localformer.")}
            upward += [(path, part) for part in used & set(layers[: layers.index(own)])]
    assert upward == []
