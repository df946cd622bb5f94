"""A setting does what it says, or is refused. One seed gives one result."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from timm.optim import create_optimizer_v2

import localformer
from localformer.cli.settings import compose
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from localformer.training import compiling
from localformer.training.optimizer import build_optimizer, treatments
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    assert_same_weights,
    checkpoint,
    command,
    refusal,
    result,
    rows,
    stop_at,
    tables,
    train,
    write_result,
)

UNUSUAL = (
    f"imports=[{REPO}/tests/training/drawing_models.py]",
    "model=timm",
    "model.name=unusual",
    "dataset=digits",
)
LEARNT = (
    f"imports=[{REPO}/examples/learnt_order.py]",
    "model=timm",
    "model.name=learnt_order",
    "dataset=digits",
)
WITH_REGISTERS = (*DIGITS, *TINY, "+model.extra.reg_tokens=2", "train.max_steps=4")


@pytest.mark.parametrize(
    "name",
    [
        *("swinv2_tiny_window8_256", "vit_small_patch14_reg4_dinov2", "deit_tiny_distilled_patch16_224"),
        *(
            "beit_base_patch16_224",
            "cait_xxs24_224",
            "crossvit_tiny_240",
            "levit_128s",
            "coatnet_nano_rw_224",
        ),
        *("pvt_v2_b0", "twins_pcpvt_small", "resnet18", "localformer_nano", "scan_nano", "swin_nano"),
    ],
)
def test_weight_decay_reaches_the_parameters_that_timms_factory_gives_it(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    ours = treatments(model, compose("train_cls", []).optimizer)
    groups = create_optimizer_v2(model, "adamw", 1e-3, 0.05).param_groups
    theirs = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
    assert {key: each.weight_decay for key, each in ours.items()} == {
        key: theirs[id(parameter)] for key, parameter in model.named_parameters()
    }


def test_an_earlier_run_resumes_with_its_own_groups_and_is_not_pooled_with_new_seeds(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("localformer.training.optimizer._without_decay", lambda *_: {})
        train(*WITH_REGISTERS, "run_dir=whole")
        stop_at(2, *WITH_REGISTERS)
    [run] = Path("runs/digits").iterdir()
    stored = {
        key: value for key, value in checkpoint(run).items() if key not in ("groups_ask_model", "rules")
    }
    torch.save(stored | {"format_version": 6}, run / "last.pt")
    train(*WITH_REGISTERS)
    assert_same_weights(run, "whole")
    train(*WITH_REGISTERS, "seed=1")
    command("compare", "runs")
    assert [line["n"] for line in rows("runs/comparison.csv") if line["column"] == "top-1"] == ["1", "1"]


def test_recomputing_counts_each_batch_once_and_earlier_seeds_are_kept_apart():
    words = (
        "model=timm",
        "model.name=resnet10t",
        "dataset=digits",
        "train.max_steps=2",
        "+model.extra.channels=[8,8,8,8]",
    )
    train(*words, "run_dir=plain")
    train(*words, "train.activation_checkpointing=true", "run_dir=runs/recomputed")
    assert_same_weights("plain", "runs/recomputed")
    earlier = result("runs/recomputed") | {"format_version": 6}
    earlier["config"]["seed"] = 1
    write_result("runs/earlier", earlier)
    command("compare", "runs")
    assert [line["n"] for line in rows("runs/comparison.csv") if line["column"] == "top-1"] == ["1", "1"]


def test_layer_decay_reaches_a_segmenters_backbone(capsys):
    words = (DIGITS[0], "dataset=digit_scenes", "+model.extra.embed_dim=8", "optimizer.layer_decay=0.5")
    command("train_seg", *words, "train.max_steps=1", "run_dir=run")
    assert "group_matcher" not in capsys.readouterr().out
    groups = checkpoint("run")["optimizer"]["param_groups"]
    assert {group["lr_scale"] for group in groups} == {1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1}
    found = treatments(localformer.load("run"), compose("train_seg", words).optimizer)
    names = ("backbone.vit.pos_embed", "backbone.vit.blocks.3.mlp.fc1.weight", "decode_head.conv_seg.weight")
    assert [found[name][:2] for name in names] == [(1 / 32, 0), (1 / 2, 0.01), (1, 0.01)]


def test_a_model_without_layers_still_gets_its_warning(caplog):
    build_optimizer(torch.nn.Linear(2, 2), compose("train_cls", ["optimizer.layer_decay=0.5"]).optimizer)
    assert "no group_matcher" in caplog.text


def test_a_model_that_draws_from_python_and_numpy_gives_one_result():
    words = (*UNUSUAL, "train.max_steps=4", "augment.crop_area=[0.6,1]", "train.micro_batch_size=32")
    train(*words, "run_dir=whole")
    for disturbance, step in enumerate((3, None)):
        random.seed(disturbance), np.random.seed(disturbance)
        stop_at(step, *words, "run_dir=parts") if step else train(*words, "train.workers=1", "run_dir=parts")
    assert_same_weights("parts", "whole")
    assert result("parts")["top1"] == result("whole")["top1"]


@pytest.mark.parametrize(
    "draw", [torch.randperm, np.random.permutation, lambda count: random.sample(range(count), count)]
)
def test_a_curve_that_draws_from_a_global_generator_has_one_order(draw, monkeypatch):
    monkeypatch.setitem(CURVES, "drawn", lambda height, width: draw(height * width))
    cells, state = torch.arange(30).view(5, 6), torch.get_rng_state()
    assert torch.equal(localformer.fold(localformer.flatten(cells, "drawn"), (5, 6), "drawn"), cells)
    assert torch.equal(localformer.order("drawn_reversed", 5, 6).flip(0), localformer.order("drawn", 5, 6))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_curve_with_an_unseeded_generator_is_refused(monkeypatch):
    monkeypatch.setitem(
        CURVES, "unseeded", lambda height, width: np.random.default_rng().permutation(height * width)
    )
    with pytest.raises(UserError, match="'unseeded' gives another order each time"):
        localformer.order("unseeded", 5, 6)


def test_a_magnitude_that_timm_would_clip_is_refused():
    for text in ("rand-m15", "rand-m20-mstd0.5-inc1", "rand-mmax15-m20", "rand-mmax5"):
        assert "mmax" in refusal(train, *DIGITS, f"augment.rand_augment={text}")
    assert "mmax" in refusal(tables, "table4", "--args=augment.rand_augment=rand-m15")
    assert compose("train_cls", ["augment.rand_augment=rand-m15-mmax30"])


@pytest.mark.parametrize(
    "words",
    [
        "augment.mixup=0.8 train.micro_batch_size=1",
        "augment.cutmix=1 train.batch_size=3 train.micro_batch_size=2",
        "augment.mixup=0.8 train.batch_size=2 train.devices=2",
        "augment.mixup=0.8 augment.repeats=2 train.micro_batch_size=2",
    ],
)
def test_mixing_with_nothing_to_mix_is_refused(words):
    assert "would mix nothing" in refusal(train, *DIGITS, *TINY, "train.max_steps=1", *words.split())


def test_a_learnt_order_moves_at_any_split_and_the_split_is_part_of_the_experiment():
    words = (*LEARNT, "train.max_steps=2", "train.batch_size=4", "train.warmup_epochs=0", "run_dir=run")
    train(*words, "train.micro_batch_size=1")
    assert not torch.equal(checkpoint("run")["model"]["scores"], torch.linspace(0, -1, 16))
    assert "images in a micro-batch: 1 there, 4 here" in refusal(train, *words, "train.micro_batch_size=16")


def test_a_layer_that_only_a_late_loss_uses_trains_on_two_ranks_as_on_one():
    words = (
        *UNUSUAL,
        "+model.extra.kind=LateLoss",
        "optimizer=sgd",
        "train.max_steps=4",
        "train.precision=fp32",
    )
    train(*words, "run_dir=one")
    train(*words, "train.devices=2", "run_dir=two")
    assert_same_weights("one", "two", atol=1e-6)


def test_a_rank_that_cannot_compile_leaves_none_waiting_in_sync_batch_norm():
    shutil.copy(REPO / "tests/training/drawing_models.py", "synced.py")
    with Path("synced.py").open("a") as file:
        file.write("""
from functools import partial
from localformer.training import compiling

def backend(graph, inputs):
    if dist.get_rank() == 1 and inputs[0].ndim > 1:
        raise OSError("the compiler died")
    return graph

if dist.is_initialized():
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # it insists on CUDA
    torch.compile = partial(torch.compile, backend=backend)
""")
    words = (
        "imports=[synced.py]",
        *UNUSUAL[1:],
        "+model.extra.kind=Synced",
        "train.devices=2",
        "train.max_steps=1",
    )
    assert "compiling failed. OSError: the compiler died" in refusal(train, *words, "train.compile=true")


@pytest.mark.parametrize("asked", ["null", "true"])
def test_a_full_memory_is_not_called_a_failure_to_compile(asked, monkeypatch, capsys):
    def compiled(function):
        def call(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        return call if isinstance(function, torch.nn.Module) else function

    monkeypatch.setattr(compiling, "COMPILED_STEPS", 1)
    monkeypatch.setattr(compiling, "COMPILED_DEVICES", ("cpu",))
    monkeypatch.setattr(torch, "compile", compiled)
    words = (*DIGITS, *TINY, "train.max_steps=1", f"train.compile={asked}")
    said = refusal(train, *words) if asked == "true" else train(*words) or capsys.readouterr().out
    assert "Halve train.micro_batch_size" in said
    assert "compiling failed" not in said
