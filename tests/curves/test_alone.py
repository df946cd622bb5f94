"""`localformer/curves/` is also the distribution `localformer-curves`, which needs nothing but torch."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib

from localformer import order
from tests.support import REPO

FOLDER = REPO / "localformer" / "curves"


def test_the_curves_import_nothing_of_ours():
    imported = set()
    for path in FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or "").partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "numpy"}  # numpy only for its own arrays


def test_both_distributions_have_one_version():
    ours, theirs = (
        tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in (REPO, FOLDER)
    )
    assert ours["version"] == theirs["version"]


def test_the_installed_curves_work_alone_and_beside_the_package(tmp_path):
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path, FOLDER]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    [documented] = {
        re.search(r'^python -c "(.*)"$', (REPO / page).read_text(), re.MULTILINE)[1]
        for page in ("README.md", "docs/curves.md")
    }
    program = f"""
{documented}
import sys, torch, localformer_curves as alone
print(alone.flatten(torch.arange(15).view(3, 5), "hilbert").tolist(), "localformer" in sys.modules)
import localformer
print(localformer.flatten(torch.arange(15).view(3, 5), "hilbert").tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    expected = order("hilbert", 3, 5).tolist()
    assert printed.splitlines() == [str(order("hilbert", 4, 4)), f"{expected} False", str(expected)]


def test_the_operators_need_no_schema_from_their_annotations(tmp_path):
    """torch 2.4 to 2.6 cannot infer one from `collections.abc.Sequence`. To try those, run the script under them."""
    shutil.copytree(FOLDER, tmp_path / "localformer_curves")
    program = f"""
import runpy, torch._dynamo, torch._functorch.aot_autograd
from unittest import mock
with mock.patch("torch.library.infer_schema", side_effect=ValueError("unsupported type")):
    import localformer_curves
runpy.run_path({str(REPO / "tests/curves/under_any_torch.py")!r})
"""
    assert "The curves work" in subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True
    )
