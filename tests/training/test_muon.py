"""`optimizer=muon`: what it updates, what it works with, and where it is the default."""

import shlex
from pathlib import Path

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2

from localformer.cli.settings import compose
from localformer.runs.finding import run_path
from localformer.training.optimizer import build_optimizer
from tests.support import (
    DIGITS,
    TINY,
    assert_same_weights,
    checkpoint,
    command,
    cut_down_cifar,
    metrics,
    refusal,
    result,
    stop_at,
    tables,
    train,
)

MUON = (*DIGITS, "optimizer=muon")
NANO = ("model=vit_nano", "dataset=cifar10", *TINY, "train.max_steps=4", "train.batch_size=4")


def orthogonalised(model):
    optimizer = build_optimizer(model, compose("train_cls", ["optimizer=muon"]).optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {name for name, weight in model.named_parameters() if optimizer.state[weight]["use_muon"]}


def weights(run):
    return torch.cat([each.flatten() for each in checkpoint(run)["model"].values()])


def test_only_the_matrices_of_hidden_layers_are_orthogonalised():
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    expected = {"patch_embed.proj.weight", *(f"blocks.0.{name}.weight" for name in layers)}
    assert orthogonalised(timm.create_model("localformer_nano", depth=1, num_classes=10)) == expected
    swin = orthogonalised(timm.create_model("swin_nano", num_classes=10))
    assert swin and not [name for name in swin if "bias_table" in name or "head" in name]
    own = torch.nn.ModuleDict({"table": torch.nn.Embedding(8, 8), "layer": torch.nn.Linear(8, 8)})
    assert orthogonalised(own) == {"layer.weight"}


def test_the_steps_are_those_of_timms_factory():
    config, images = compose("train_cls", NANO).optimizer, torch.randn(4, 3, 32, 32)
    ours, theirs = (timm.create_model("vit_nano", depth=1, num_classes=10) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    fallback = ("head.*", "pos_embed", "cls_token")
    optimizers = {
        ours: build_optimizer(ours, config),
        theirs: create_optimizer_v2(theirs, "nmuon", 1e-2, 0.05, 0.95, fallback_list=fallback),
    }
    for model, optimizer in [*optimizers.items()] * 3:
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "model", ["mixer_nano", "fpn_mlp_nano", "swin_nano", "scan_nano", "timm model.name=resnet10t"]
)
def test_every_family_learns(model):
    words = ("dataset=digits", "optimizer=muon", "train.max_steps=12", "train.log_every=4", "run_dir=run")
    train(*f"model={model}".split(), *words)
    first, *_, last = (line["loss"] for line in metrics("run") if "loss" in line)
    assert last < first
    assert {state["use_muon"] for state in checkpoint("run")["optimizer"]["state"].values()} == {True, False}


def test_a_segmenter_learns_and_its_classifiers_take_the_fallback():
    words = (
        "dataset=digit_scenes",
        "optimizer=muon",
        "train.max_steps=6",
        "train.log_every=3",
        "run_dir=run",
    )
    command("train_seg", "model=localformer_nano", *words)
    first, last = (line["loss"] for line in metrics("run") if "loss" in line)
    assert last < first
    states = checkpoint("run")["optimizer"]["state"].values()
    shapes = {tuple(state["exp_avg"].shape) for state in states if not state["use_muon"]}
    assert (11, 64, 1, 1) in shapes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_is_the_uninterrupted_one(precision):
    words = (*MUON, *TINY, "train.max_steps=6", f"train.precision={precision}", "train.micro_batch_size=32")
    words += ("optimizer.layer_decay=0.8", "optimizer.clip_norm=0.5", "model.drop_path=0.3")
    train(*words, "run_dir=whole")
    stop_at(6, *words, "run_dir=parts")
    assert checkpoint("parts")["step"] == 3
    train(*words, "run_dir=parts")
    assert_same_weights("parts", "whole")


def test_two_ranks_and_accumulation_give_one_ranks_weights_up_to_muons_rounding():
    words = (*MUON, "train.max_steps=8", "train.precision=fp32")
    train(*words, "run_dir=one")
    train(*words, "train.devices=2", "run_dir=two")
    train(*words, "train.micro_batch_size=32", "run_dir=halves")
    train(*words, "optimizer.lr=1e-12", "run_dir=start")
    # Two ranks add the same two gradients as two micro-batches do.
    assert_same_weights("two", "halves", atol=1e-6)
    assert (weights("two") - weights("one")).norm() < 0.03 * (weights("one") - weights("start")).norm()


def test_fine_tuning_takes_muon_only_when_asked(trained):
    start = ("model=localformer_nano", "dataset=cifar10", f"init={trained}")
    assert compose("train_cls", start).optimizer.name == "adamw"
    train(*MUON, f"init={trained}", "train.max_steps=2", "run_dir=tuned")
    optimizer = result("tuned")["config"]["optimizer"]
    assert (optimizer["name"], optimizer["lr"], optimizer["layer_decay"]) == ("muon", 3e-5, 0.75)


def test_the_advice_after_a_divergence_rescues_the_run():
    said = refusal(train, *MUON, *TINY, "optimizer.lr=1e30", "train.max_steps=4", "train.warmup_epochs=0")
    train(*shlex.split(said.splitlines()[-1])[1:], "run_dir=rescued")
    optimizer = result("rescued")["config"]["optimizer"]
    assert (optimizer["name"], optimizer["lr"]) == ("muon", 5e-3)


def test_the_doctor_rehearses_it(capsys):
    command("doctor", *MUON, *TINY, "--seconds=0")
    assert "The run should work" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "name", "lr"),
    [
        ("model=vit_nano dataset=cifar10", "muon", 1e-2),
        ("model=scan_nano dataset=cifar100", "muon", 1e-2),
        ("dataset=cifar10_folder model=mixer_nano optimizer.lr=3e-3", "muon", 3e-3),
        ("model=vit_nano dataset=cifar10 optimizer=adamw", "adamw", 2e-3),
        ("model=vit_nano dataset=cifar10 optimizer.name=adamw", "adamw", 2e-3),
        ("model=vit_nano dataset=digits", "adamw", 2e-3),
        ("model=vit_t2 dataset=cifar10", "adamw", 1e-3),
        ("model=vit_t2 dataset=cifar10 optimizer=muon", "muon", 1e-3),
        ("experiment=localformer_t2", "adamw", 1e-3),
        ("model=vit_nano dataset=folder dataset.root=.", "muon", 3e-3),
        ("model=vit_nano dataset=folder dataset.root=. optimizer=adamw", "adamw", 1e-3),
        ("model=vit_t16 dataset=folder dataset.root=.", "adamw", 1e-4),
    ],
)
def test_it_is_the_default_of_the_nanos_that_start_from_scratch(words, name, lr):
    optimizer = compose("train_cls", words.split()).optimizer
    assert (optimizer.name, optimizer.lr) == (name, lr)


@pytest.mark.parametrize(
    ("words", "name", "lr"),
    [
        ("dataset=camvid", "muon", 1e-2),
        ("dataset=seg_folder dataset.root=. dataset.num_classes=2", "muon", 1e-2),
        ("dataset=camvid optimizer=adamw", "adamw", 1e-3),
        ("dataset=ade20k", "adamw", 1e-3),
    ],
)
def test_it_is_the_default_of_a_nano_segmenter_on_a_folder(words, name, lr):
    optimizer = compose("train_seg", ["model=vit_nano", *words.split()]).optimizer
    assert (optimizer.name, optimizer.lr) == (name, lr)


def test_help_shows_the_default(capsys):
    train(*NANO, "--cfg", "job")
    assert "name: muon" in capsys.readouterr().out


def test_the_commands_of_the_small_tables_name_adamw(capsys):
    tables("table4", "--scale=small", "--seeds=77")
    commands = [line for line in capsys.readouterr().out.splitlines() if "seed=77" in line]
    assert len(commands) == 2
    assert {compose("train_cls", shlex.split(line)[2:]).optimizer.name for line in commands} == {"adamw"}


def test_a_run_that_began_when_adamw_was_the_default_resumes_with_it(monkeypatch):
    cut_down_cifar("data/cifar10")
    with monkeypatch.context() as earlier:
        earlier.setattr("localformer.cli.settings.has_muon_recipe", lambda words: False)
        stop_at(2, *NANO)
        stop_at(2, *NANO, "run_dir=named")
    stop_at(2, *NANO, "seed=1", "optimizer=adamw")
    assert compose("train_cls", [*NANO, "seed=1"]).optimizer.name == "muon"
    assert compose("train_cls", [*NANO, "continue_from=named"]).optimizer.name == "adamw"
    old = run_path(compose("train_cls", NANO))
    train(*NANO)
    train(*NANO, "run_dir=named")
    assert [result(run)["config"]["optimizer"]["name"] for run in (old, "named")] == ["adamw", "adamw"]
    # Once that run has finished, the command means today's recipe.
    assert run_path(compose("train_cls", NANO)) not in Path("runs").resolve().glob("*/*")
