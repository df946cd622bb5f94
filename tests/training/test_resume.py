import os
import resource
import signal
from pathlib import Path

import pytest
import torch

from localformer.classification.task import Classification
from tests.support import (
    DIGITS,
    FULL_AUGMENTATION,
    MIXING,
    assert_same_weights,
    checkpoint,
    metrics,
    refusal,
    result,
    started,
    train,
    wait_until,
)

RUN = (
    *DIGITS,
    *FULL_AUGMENTATION,
    *MIXING,
    "train.epochs=3",
    "train.checkpoint_every=7",
    "train.log_every=3",
)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    train(*RUN, f"run_dir={folder}")
    return folder


def assert_ends_like(uninterrupted, *more):
    assert not Path("run/result.json").exists()
    assert checkpoint("run")["step"] > 0
    train(*RUN, "run_dir=run", *more)
    assert_same_weights("run", uninterrupted)
    assert metrics("run") == metrics(uninterrupted)


def signal_at(monkeypatch, step, act):
    loss, calls = Classification.task_loss, []

    def counted(*arguments):
        calls.append(None)
        return act(loss(*arguments)) if len(calls) == step else loss(*arguments)

    monkeypatch.setattr(Classification, "task_loss", counted)


def test_sigkill_in_mid_epoch_and_a_second_start_meanwhile(uninterrupted):
    with started(*RUN, "run_dir=run") as process:
        wait_until(
            lambda: Path("run/last.pt").exists() and '"step": 9' in Path("run/metrics.jsonl").read_text()
        )
        process.send_signal(signal.SIGSTOP)
        assert "another process" in refusal(train, *RUN, "run_dir=run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert_ends_like(uninterrupted, "train.workers=2")


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGTERM, 10), (signal.SIGINT, 22), (signal.SIGUSR2, 66)]
)
def test_a_signal_saves_that_very_step(uninterrupted, monkeypatch, number, step):
    signal_at(monkeypatch, step, lambda loss: os.kill(os.getpid(), number) or loss)
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(*RUN, "run_dir=run")
    assert checkpoint("run")["step"] == step
    assert_ends_like(uninterrupted)


def test_a_full_disk_leaves_the_last_checkpoint(uninterrupted, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal_at(
        monkeypatch, 10, lambda loss: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1])) or loss
    )
    try:
        message = refusal(train, *RUN, "run_dir=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message
    assert checkpoint("run")["step"] == 7
    assert_ends_like(uninterrupted)


def test_a_loss_that_is_not_finite_names_its_step(monkeypatch):
    signal_at(monkeypatch, 10, lambda loss: loss * torch.nan)
    assert "not finite at step 10" in refusal(train, *RUN, "run_dir=run")
    assert all(weight.isfinite().all() for weight in checkpoint("run")["model"].values())


def test_a_finished_run_is_left_alone(uninterrupted, capsys):
    before = result(uninterrupted)
    train(*RUN, f"run_dir={uninterrupted}", "train.workers=1")
    assert "already done" in capsys.readouterr().out
    message = refusal(train, *RUN, f"run_dir={uninterrupted}", "seed=1", "flatten=morton")
    assert "seed: 0 there, 1 here" in message
    assert "flatten.name: hilbert there, morton here" in message
    assert result(uninterrupted) == before
