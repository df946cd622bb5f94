"""The package as users get it, installed outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPO, result, table


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source):
    """Into ./site. Returns the environment that finds it, and the commit that it should record."""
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
    return os.environ | {"PYTHONPATH": str(Path("site").resolve())}, commit


def test_an_install_from_git_knows_its_commit():
    environment, commit = install("git")
    code = "from localformer.provenance.software import software; print(software()['commit'])"
    assert run(sys.executable, "-c", code, env=environment).strip() == commit


def test_from_a_wheel_a_users_file_is_swept_and_compared():
    environment, _ = install("wheel")
    shutil.copy(REPO / "examples/my_ideas.py", ".")
    own = ("imports=[my_ideas]", "model=timm", "model.name=scan_gru", "flatten=zigzag,outwards")
    run(
        "site/bin/localformer-train-cls",
        "-m",
        *own,
        "dataset=digits",
        "seed=0,1",
        "train.max_steps=20",
        env=environment,
    )
    run("site/bin/localformer-compare", "runs", "--baseline=zigzag", env=environment)
    top1 = {
        curve: sum(result(run)["top1"] for run in Path("runs").glob(f"*/*-{curve}-*")) / 2
        for curve in ("zigzag", "outwards")
    }
    difference = table("runs/comparison.csv")["digits", "outwards", "difference"]
    assert (float(difference["value"]), difference["n"]) == (
        pytest.approx(top1["outwards"] - top1["zigzag"], abs=1e-5),
        "2",
    )
    assert top1["outwards"] != top1["zigzag"]
