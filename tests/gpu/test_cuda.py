"""`make test-gpu`. SGD stands in for AdamW wherever weights are compared, since Adam magnifies rounding."""

import os
import signal

import pytest
import timm
import torch

import localformer
import localformer.models
from localformer.classification.task import Classification
from localformer.training.learner import Learner
from tests.support import (
    CURVES,
    DIGITS,
    FULL_AUGMENTATION,
    MIXING,
    assert_same_weights,
    checkpoint,
    command,
    result,
    started,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICE = "cuda"
SHORT = (*DIGITS, "optimizer=sgd", "train.max_steps=8", "train.precision=fp32")


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    """Training stays in this process, and fp32 convolutions are not rounded to TF32."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("curve", CURVES)
def test_curves_agree_with_the_cpu(curve):
    grid = torch.randn(2, 7, 10)
    sequence = localformer.flatten(grid.to(DEVICE), curve)
    assert torch.equal(sequence.cpu(), localformer.flatten(grid, curve))
    assert torch.equal(localformer.fold(sequence, (7, 10), curve).cpu(), grid)


@pytest.mark.parametrize("family", ["vit", "localformer", "mixer", "fpn_mlp", "swin"])
def test_models_agree_with_the_cpu(family):
    model, images = timm.create_model(f"{family}_nano", flatten="hilbert").eval(), torch.randn(4, 3, 32, 32)
    expected = model.forward_features(images)
    found = model.to(DEVICE).forward_features(images.to(DEVICE))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


def test_training_agrees_with_the_cpu(monkeypatch):
    words = (*SHORT, "augment.padding=1", "augment.flip=true", "augment.mixup=0.8", "augment.cutmix=1")
    train(*words, "run_dir=gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with started(*words, "run_dir=cpu") as process:
        assert process.communicate(timeout=300) and process.returncode == 0
    assert_same_weights("gpu", "cpu", atol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_each_precision_learns(precision):
    train(*DIGITS, f"train.precision={precision}", "run_dir=run")
    assert result("run")["top1"] >= 90
    assert {(each.device.type, each.dtype) for each in checkpoint("run")["model"].values()} == {
        ("cpu", torch.float32)
    }


def test_compiling_breaks_no_graph_and_changes_no_weight():
    from torch._dynamo.utils import counters

    counters.clear()
    train(*SHORT, "train.compile=true", "run_dir=compiled")
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    train(*SHORT, "run_dir=eager")
    assert_same_weights("compiled", "eager", atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_stopped_run_resumes(monkeypatch, precision):
    words = (*SHORT, *FULL_AUGMENTATION, *MIXING, f"train.precision={precision}", "train.workers=2")
    train(*words, "run_dir=whole")
    loss = Classification.loss
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            Classification, "loss", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or loss(*given)
        )
        train(*words, "run_dir=cut")
    train(*words, "run_dir=cut")
    assert_same_weights("cut", "whole", atol=1e-3)
    assert checkpoint("cut")["scaler"] == checkpoint("whole")["scaler"]


@pytest.mark.parametrize("augmentation", [("augment.padding=1",), (*FULL_AUGMENTATION, *MIXING)])
def test_the_host_never_waits_inside_a_step(monkeypatch, augmentation):
    update = Learner.update

    def watched(self, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # the first steps set things up
        try:
            return update(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "update", watched)
    train(*DIGITS, *augmentation, "train.max_steps=6", "train.micro_batch_size=32", "run_dir=run")
    assert result("run")["step"] == 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_weights_of_one():
    train(*SHORT, "run_dir=one")
    with started(*SHORT, "train.devices=2", "run_dir=two") as process:
        assert process.communicate(timeout=300) and process.returncode == 0
    assert_same_weights("two", "one", atol=1e-3)


def test_segmentation_learns():
    command("train_seg", "model=localformer_nano", "dataset=digit_scenes", "run_dir=run")
    assert result("run")["miou"] > 20  # calling everything ground scores under 10
