"""Compiling by default is an attempt, which never costs the run."""

import os
import signal
import sys
import sysconfig
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch

from localformer.machine import cores
from localformer.training import compiling
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    assert_same_weights,
    checkpoint,
    command,
    metrics,
    refusal,
    result,
    table,
    train,
)

RUN = (*DIGITS, *TINY, "train.max_steps=4", "train.micro_batch_size=16")
ON_TWO = (
    *RUN,
    *("++model.extra.depth=2", "model.drop_path=0.3", "train.devices=2"),
    f"imports=[{REPO}/tests/training/broken_compiler.py]",
)
WARNING = "compiling failed, so this run trains uncompiled"


@pytest.fixture(scope="module")
def uncompiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uncompiled")
    train(*ON_TWO, "train.compile=false", f"run_dir={folder}")
    assert checkpoint(folder)["model"]["fc_norm.num_batches_tracked"] == 4 * 2
    return folder


@pytest.mark.parametrize(
    ("variable", "cause"), [("CXX", "No compiler was found"), ("FAULT", "the compiler died")]
)
def test_two_ranks_that_cannot_compile_end_with_the_weights_of_an_uncompiled_run(
    uncompiled, monkeypatch, tmp_path, variable, cause
):
    """With CXX, torch's own compiler runs as on a node without g++."""
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    train(*ON_TWO, "run_dir=run")
    [line] = [line for line in Path("run/train.log").read_text().splitlines() if WARNING in line]
    assert cause in line
    assert variable == "CXX" or int(Path("workers of rank 0").read_text()) == min(max(cores() // 2, 1), 32)
    assert result("run")["compiled"] is False
    assert_same_weights("run", uncompiled)
    assert metrics("run") == metrics(uncompiled)


@pytest.fixture
def compile_with(monkeypatch):
    """Makes the runs of this process compile by default, with the given backend."""
    monkeypatch.setattr(compiling, "COMPILED_STEPS", 1)
    monkeypatch.setattr(compiling, "COMPILED_DEVICES", ("cpu",))
    real = torch.compile

    def use(backend):
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", partial(real, backend=backend))

    return use


def broken(*_):
    raise OSError("the compiler died")


def test_seeds_of_both_kinds_pool_and_the_doctor_tells_them_apart(compile_with, capsys):
    for seed, backend in enumerate(["eager", broken]):
        compile_with(backend)
        train(*RUN, f"seed={seed}")
        capsys.readouterr()
        command("doctor", *RUN, "seed=9", "--seconds=0")
        said = " ".join(capsys.readouterr().out.split())
        assert [", compiled;", "would train uncompiled Fix: OSError: the compiler died"][seed] in said
        assert "The run should work" in said
    assert [result(run)["compiled"] for run in sorted(Path("runs/digits").iterdir())] == [True, False]
    command("compare", "runs")
    assert table("runs/comparison.csv")["digits", "localformer_nano", "top-1"]["n"] == "2"


def test_a_run_that_asks_to_be_compiled_fails_with_the_cause(compile_with):
    compile_with(broken)
    message = refusal(train, *RUN, "train.compile=true", "run_dir=run")
    assert "train.compile=true, but compiling failed. OSError: the compiler died" in message
    assert "the compiler died" in Path("run/failure.txt").read_text()


@pytest.mark.parametrize("asked", ["null", "true"])
def test_a_signal_that_ends_the_compiler_is_a_stop(compile_with, capsys, asked):
    def signalled(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        broken()

    compile_with(signalled)
    with pytest.raises(SystemExit, match="143"):
        train(*RUN, f"train.compile={asked}", "run_dir=run")
    assert WARNING not in capsys.readouterr().out
    assert not Path("run/failure.txt").exists()


def test_a_python_that_torch_refuses_trains_uncompiled(compile_with, monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("torch.compile is not supported on Python 3.99+")

    monkeypatch.setattr(torch, "compile", refuse)
    monkeypatch.setattr(torch._dynamo, "is_dynamo_supported", lambda: False)
    train(*RUN, "run_dir=run")
    assert "Use an earlier Python or a later torch" in capsys.readouterr().out
    assert result("run")["compiled"] is False


@pytest.mark.parametrize(
    ("capability", "said"), [((6, 0), "P100. Use a GPU of sm_70"), ((8, 0), "python3-dev")]
)
def test_the_cause_names_what_a_gpu_node_lacks(monkeypatch, tmp_path, capability, said):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "P100")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    assert said in compiling._missing(torch.device("cuda"))


def test_a_scan_is_compiled_by_default_unless_it_would_call_fused_kernels(compile_with, monkeypatch):
    scan = ("model=scan_nano", *RUN[1:], "train.max_steps=1")
    compile_with("eager")
    train(*scan, "run_dir=plain")
    monkeypatch.setitem(sys.modules, "mamba_ssm", ModuleType("mamba_ssm"))
    train(*scan, "run_dir=fused")  # a CPU does not call them, so it needs no causal-conv1d
    assert (result("plain")["compiled"], result("fused")["compiled"]) == (True, False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert "Install causal-conv1d, or uninstall mamba-ssm" in refusal(train, *scan, "run_dir=on a GPU")
