"""`make test-gpu`. SGD stands in for AdamW wherever weights are compared, since Adam magnifies rounding."""

import os
import signal

import numpy as np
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
    REPO,
    assert_same_weights,
    checkpoint,
    command,
    image_folder,
    metrics,
    on_two_nodes,
    result,
    rows,
    script,
    started,
    train,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICE = "cuda"
SHORT = (*DIGITS, "optimizer=sgd", "train.max_steps=8", "train.precision=fp32")
SCENES = ("model=localformer_nano", "dataset=digit_scenes")


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    """Training stays in this process, which starts from torch's own choice of TF32."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


def test_fp32_is_not_rounded_to_tf32():
    train(*SHORT, "run_dir=run")
    images, kernels = torch.randn(8, 256, 16, 16).double(), torch.randn(256, 256, 3, 3).double()
    for compute in (torch.conv2d, lambda a, b: a.view(-1, 256) @ b.view(256, -1)):
        found = compute(images.float().to(DEVICE), kernels.float().to(DEVICE)).cpu()
        expected = compute(images, kernels)
        assert (found - expected).norm() / expected.norm() < 2e-5  # TF32 gives 3e-4


@pytest.mark.parametrize("curve", CURVES)
def test_curves_agree_with_the_cpu(curve):
    grid = torch.randn(2, 7, 10)
    sequence = localformer.flatten(grid.to(DEVICE), curve)
    assert torch.equal(sequence.cpu(), localformer.flatten(grid, curve))
    assert torch.equal(localformer.fold(sequence, (7, 10), curve).cpu(), grid)


@pytest.mark.parametrize("family", ["vit", "localformer", "mixer", "fpn_mlp", "swin"])
def test_models_agree_with_the_cpu(family):
    torch.backends.cudnn.allow_tf32 = False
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


@pytest.mark.parametrize(
    "words",
    [
        *(
            (f"model={family}_nano", "dataset=digits", "flatten=hilbert")
            for family in ("mixer", "fpn_mlp", "swin")
        ),
        (*DIGITS, "model.tokens=runs"),
        SCENES,
    ],
    ids=" ".join,
)
def test_a_long_run_of_each_family_is_compiled_and_learns_as_an_eager_one(monkeypatch, words):
    from torch._dynamo.utils import counters

    counters.clear()
    monkeypatch.setattr("localformer.training.compiling.COMPILED_STEPS", 8)
    entry, short = "train_seg" if words == SCENES else "train_cls", (*words, *SHORT[len(DIGITS) :])
    command(entry, *short, "train.compile=false", "run_dir=eager")
    assert counters["stats"]["unique_graphs"] == 0
    command(entry, *short, "run_dir=compiled")
    assert counters["stats"]["unique_graphs"] > 0
    assert (result("eager")["compiled"], result("compiled")["compiled"]) == (False, True)
    assert metrics("compiled")[0]["loss"] == pytest.approx(metrics("eager")[0]["loss"], rel=0.02)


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


LEARNT_ORDER = (f"imports=[{REPO}/examples/learnt_order.py]", "model=timm", "model.name=learnt_order")


@pytest.mark.parametrize("words", [("augment.padding=1",), (*FULL_AUGMENTATION, *MIXING), LEARNT_ORDER])
def test_the_host_never_waits_inside_a_step(monkeypatch, words):
    update = Learner.update

    def watched(self, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # the first steps set things up
        try:
            return update(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "update", watched)
    train(*DIGITS, *words, "train.max_steps=6", "train.micro_batch_size=32", "run_dir=run")
    assert result("run")["step"] == 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_weights_of_one():
    train(*SHORT, "run_dir=one")
    with started(*SHORT, "train.devices=2", "run_dir=two") as process:
        assert process.communicate(timeout=300) and process.returncode == 0
    assert_same_weights("two", "one", atol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_two_nodes_exchange_gradients_by_nccl(compiled):
    words = (*SHORT, *FULL_AUGMENTATION, "train.micro_batch_size=16", "train.workers=1")
    train(*words, "run_dir=one")
    on_two_nodes(*words, f"train.compile={compiled}", "run_dir=two")
    assert result("two")["hardware"]["ranks"] == 2
    assert_same_weights("two", "one", atol=1e-4)


def test_two_nodes_share_their_batch_statistics():
    """A batch norm's first running mean is that of the whole batch, and not of the leader's half."""
    words = (*SCENES, "train.max_steps=1", "train.warmup_steps=0", "train.precision=fp32", "train.workers=1")
    command("train_seg", *words, "train.micro_batch_size=8", "run_dir=one")
    on_two_nodes(*words, "run_dir=two", entry="train_seg.py")
    one, two = (
        {k: v for k, v in checkpoint(run)["model"].items() if "running_mean" in k} for run in ("one", "two")
    )
    assert one
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


def test_a_trained_model_answers_as_on_the_cpu(trained, monkeypatch):
    images = image_folder("images")

    def use(out):
        command("predict", f"checkpoint={trained}", f"images={images}", f"out={out}/labels.csv")
        command(
            "eval_extrapolation",
            f"checkpoint={trained}",
            "sizes=[12]",
            "precision=fp32",
            f"run_dir={out}/run",
        )
        script("analysis/cka.py", trained, f"--images={images}", f"--out={out}", "--against")
        script("analysis/token_similarity.py", trained, f"--images={images}", f"--out={out}")
        script("analysis/position_similarity.py", trained, f"--out={out}")
        columns = {"labels": "probability", "run/extrapolation": "top1", "figure8": "cka"}
        found = {
            key: [float(line[key]) for line in rows(f"{out}/{name}.csv")] for name, key in columns.items()
        }
        return found | dict(np.load(f"{out}/figure1.npz")) | dict(np.load(f"{out}/figure10.npz"))

    on_gpu = use("gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.testing.assert_close(on_gpu, use("cpu"), atol=5e-3, rtol=5e-3)
    assert [bool(result(f"{out}/run")["hardware"]["gpu"]) for out in ("gpu", "cpu")] == [True, False]


def test_segmentation_learns():
    command("train_seg", *SCENES, "run_dir=run")
    assert result("run")["miou"] > 20  # calling everything ground scores under 10
