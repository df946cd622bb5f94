"""A curve is added as docs/curves.md says, in a copy of the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import DIGITS, REPO, result


def test_a_new_curve_takes_one_function_and_one_file():
    for name in ("localformer", "conf"):
        shutil.copytree(REPO / name, name, symlinks=True)
    shutil.copy(REPO / "train_cls.py", ".")
    (function,) = re.findall(r"```py\n(.*?)```", (REPO / "docs/curves.md").read_text(), re.DOTALL)
    with Path("localformer/curves/orders.py").open("a") as source:
        source.write(function)

    def train():
        words = ["train_cls.py", *DIGITS, "flatten=columns", "train.max_steps=1", "run_dir=run"]
        return subprocess.run([sys.executable, *words], capture_output=True, text=True)

    shutil.copy("conf/flatten/snake.yaml", "conf/flatten/columns.yaml")
    assert "Write `name: columns`" in train().stderr
    Path("conf/flatten/columns.yaml").write_text("name: columns\n")
    assert train().returncode == 0
    assert result("run")["config"]["flatten"]["name"] == "columns"
