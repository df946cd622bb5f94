"""The package as users get it, installed outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DIGITS, REPO, result


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains(source):
    copy = Path("copy").resolve()
    for folder in ("localformer", "conf"):
        shutil.copytree(
            REPO / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(REPO / file, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", copy)  # by way of an sdist
        package, commit = next(Path("dist").glob("*.whl")), None
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *words)
        package, commit = f"git+{copy.as_uri()}", run(*git, "rev-parse", "HEAD").strip()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target=site", package)
    shutil.rmtree(copy)
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    run("site/bin/localformer-train-cls", *DIGITS, "train.max_steps=2", "run_dir=run", env=environment)
    assert (result("run")["num_images"], result("run")["commit"]) == (360, commit)
