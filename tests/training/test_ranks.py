import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support import (
    DIGITS,
    FULL_AUGMENTATION,
    TINY,
    assert_same_weights,
    checkpoint,
    image_folder,
    metrics,
    refusal,
    result,
    started,
    train,
    two_nodes,
    wait_until,
)

# SGD, since Adam turns the rounding of a zero gradient into a whole step. The batch is odd on purpose.
RUN = (
    *DIGITS,
    *FULL_AUGMENTATION,
    "optimizer=sgd",
    "train.precision=fp32",
    "train.max_steps=30",
    "train.batch_size=31",
    "train.ema=0.9",
)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    train(*RUN, "train.devices=2", f"run_dir={folder}")
    return folder


@pytest.mark.parametrize("micro_batch", [31, 7])
def test_two_ranks_give_the_weights_of_one(two_ranks, micro_batch):
    train(*RUN, f"train.micro_batch_size={micro_batch}", "run_dir=one")
    assert result(two_ranks)["hardware"]["ranks"] == 2
    assert_same_weights("one", two_ranks, atol=1e-5)
    assert metrics("one")[0] == pytest.approx(metrics(two_ranks)[0], abs=1e-5)
    assert metrics("one")[-1] == metrics(two_ranks)[-1]


def test_two_ranks_with_windows_give_the_weights_of_one():
    windows = (*RUN, "train.max_steps=5", "model.patch_size=1", "model.window=8", "model.pool=4")
    train(*windows, "train.devices=2", "train.activation_checkpointing=true", "run_dir=two")
    train(*windows, "run_dir=one")
    assert_same_weights("one", "two", atol=1e-5)


def test_two_compiled_ranks_that_accumulate_give_the_weights_of_one(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    run = (*DIGITS, *TINY, "optimizer=sgd", "train.precision=fp32", "train.max_steps=4")
    train(*run, "train.devices=2", "train.micro_batch_size=16", "train.compile=true", "run_dir=two")
    train(*run, "run_dir=one")
    assert (result("two")["compiled"], result("one")["compiled"]) == (True, False)
    assert list(Path("inductor").rglob("*.so"))
    assert_same_weights("two", "one", atol=1e-5)


def test_two_torchrun_nodes_give_the_weights_of_two_local_ranks(two_ranks, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Settings that cannot change a result may differ, even those that decide when the ranks meet.
    own = ("train.workers=1", "train.log_every=7", "train.eval_every=11", "data_dir=elsewhere")
    statuses, outputs = two_nodes([*RUN, "run_dir=run"], [*RUN, "run_dir=run", *own])
    assert statuses == [0, 0], outputs
    assert result("run")["hardware"]["ranks"] == 2
    assert_same_weights("run", two_ranks, atol=1e-6)


def test_two_stopped_ranks_resume_as_one(two_ranks):
    slow = ("train.devices=2", "train.micro_batch_size=2", "train.workers=1", "train.checkpoint_every=2")
    with started(*RUN, *slow, "run_dir=run") as process:
        wait_until(Path("run/last.pt").exists)
        os.killpg(process.pid, signal.SIGTERM)
        assert "Stopped and saved" in process.communicate(timeout=60)[0]
        assert process.returncode == 128 + signal.SIGTERM
    assert checkpoint("run")["step"] < 30
    train(*RUN, "run_dir=run")
    assert_same_weights("run", two_ranks, atol=1e-5)
    torch.testing.assert_close(checkpoint("run")["ema"], checkpoint(two_ranks)["ema"], atol=1e-5, rtol=0)


def test_more_ranks_than_validation_images_and_a_set_smaller_than_a_batch():
    image_folder("root/train", 3)
    image_folder("root/val", 2, {"red": (200, 30, 30)})
    settings = (
        "dataset=folder",
        "dataset.root=root",
        "dataset.image_size=8",
        "train.epochs=2",
        "augment.mixup=1",
    )
    train("model=vit_nano", *settings, "train.devices=3", "run_dir=run")
    assert (result("run")["num_images"], result("run")["step"]) == (2, 2)


def test_divergence_stops_all_ranks_with_one_message():
    wild = ("optimizer.lr=1e30", "optimizer.clip_norm=null", "train.checkpoint_every=1", "train.devices=2")
    assert "not finite" in refusal(train, *RUN, *wild, "run_dir=run")
    assert all(weight.isfinite().all() for weight in checkpoint("run")["model"].values())
