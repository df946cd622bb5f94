import gc
import os
import signal
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from tests import speed, support


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test works in an empty folder, on the CPU, without the settings of whoever runs it."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("LOCALFORMER_", "SLURM_", "SBATCH_", "WANDB_", "MAKE")) and name != "SLURM_CONF":
            monkeypatch.delenv(name)


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        mock.patch("localformer.training.processes.multiprocessing", speed.FROM_A_SERVER).start()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile the package again
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or torch compiles a probe for each instruction set


@pytest.fixture
def own_imports(monkeypatch):
    """For a test whose commands import a user's modules in this process."""
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # bytecode misses an edit within a second


@pytest.fixture
def in_process(monkeypatch):
    """The jobs of a sweep or a table run in this process."""
    for module in ("launch.schedule", "cli.commands"):
        monkeypatch.setattr(f"localformer.{module}.run_locally", speed.run_in_this_process)


@pytest.fixture(scope="session", autouse=True)
def run_plots():
    """A tiny run spends half its time on its plots. So this process draws them only within `run_plots()`."""
    names = ("localformer.training.progress.plot_run", "localformer.classification.reports._plot_confusion")
    patches = [mock.patch(name) for name in names]

    @contextmanager
    def drawing():
        for patch in patches:
            patch.stop()
        yield
        for patch in patches:
            patch.start()

    for patch in patches:
        patch.start()
    gc.freeze()  # or every full collection would walk through all of torch
    return drawing


@pytest.fixture(scope="session")
def trained(tmp_path_factory, run_plots):
    """The folder of a finished Localformer run on digits."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    with run_plots():
        support.train("model=localformer_nano", "dataset=digits", "train.epochs=6", f"run_dir={folder}")
    return folder


@pytest.fixture(scope="session")
def imagenet_sample(tmp_path_factory):
    return support.unpack("imagenet-sample.tar", tmp_path_factory.mktemp("data")) / "imagenet-sample"
