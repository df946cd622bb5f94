"""The scan family, through the commands."""

import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import localformer
from localformer.cli.settings import compose
from localformer.errors import UserError
from localformer.measures import multiply_adds
from localformer.models.scan import block_curves
from tests.support import (
    assert_same_weights,
    checkpoint,
    command,
    image_folder,
    refusal,
    result,
    rows,
    stop_at,
    train,
)

SMALL = ("+model.extra.embed_dim=16", "+model.extra.depth=2")
RUN = (
    *("model=scan_nano", "dataset=digits", *SMALL, "flatten=hilbert"),
    *("optimizer=sgd", "train.max_steps=6", "train.precision=fp32"),
)


def scan(flatten, **arguments):
    torch.manual_seed(0)
    return timm.create_model("scan_nano", flatten=flatten, num_classes=10, **arguments).eval()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(*RUN, f"run_dir={(folder := tmp_path_factory.mktemp('scan'))}")
    return folder


@pytest.mark.parametrize("size", ["nano", "t16", "s14"])
def test_a_scan_has_about_the_weights_of_its_vit(size):
    with torch.device("meta"):
        ours, vits = (
            sum(weight.numel() for weight in timm.create_model(f"{family}_{size}").parameters())
            for family in ("scan", "vit")
        )
    assert ours == pytest.approx(vits, rel=0.07)


def test_the_same_weights_give_another_answer_along_another_order():
    images = torch.randn(2, 3, 32, 32)
    orders = ("zigzag", "hilbert", "shuffle0", "shuffle1", "zigzag+column")
    tokens = [scan(order).forward_features(images) for order in orders]
    for index, one in enumerate(tokens):
        assert not any(torch.allclose(one, other, atol=1e-3) for other in tokens[:index])


def test_the_blocks_take_the_curves_in_turn_and_read_each_both_ways():
    assert block_curves("hilbert", 3) == ["hilbert", "hilbert_reversed", "hilbert"]
    assert block_curves("zigzag+column", 4) == ["zigzag", "column", "zigzag_reversed", "column_reversed"]
    assert scan("snake_reversed")(torch.zeros(1, 3, 32, 32)).shape == (1, 10)
    with pytest.raises(UserError, match="3 curves, and the model has 2 blocks"):
        scan("zigzag+column+hilbert", depth=2)


def test_merge_curves_gives_every_block_each_curve_both_ways():
    cross = ["zigzag", "column", "zigzag_reversed", "column_reversed"]
    assert [block.curve for block in scan("zigzag+column", depth=1, merge_curves=True).blocks] == [cross]
    assert scan("snake+snake_reversed", merge_curves=True).blocks[3].curve == ["snake", "snake_reversed"]
    train(*RUN, "model.merge_curves=true", "model.kernel=2", "run_dir=run")
    block = localformer.load("run").blocks[1]
    assert (block.curve, block.other_scans[0].conv1d.kernel_size) == (["hilbert", "hilbert_reversed"], (2,))


def test_the_commands_and_python_have_the_same_defaults():
    for name in ("scan_nano", "scan_t16", "scan_s14"):
        config = compose("train_cls", [f"model={name}"])
        with torch.device("meta"):
            model = timm.create_model(name, depth=2)
        assert (model.curve, model.blocks[0].grid_conv is not None) == (
            config.flatten.name,
            config.model.grid_conv,
        )


def test_without_its_scan_the_model_reads_no_order():
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(scan("zigzag", scan=False)(images), scan("shuffle0", scan=False)(images))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "model=scan_nano model.scan=false model.kernel=2",
            "without the scan. Drop it, .* has one: scan_\\*\\.$",
        ),
        ("model=scan_nano model.scan=false model.merge_curves=true", "no effect without the scan"),
        ("model=scan_nano model.by_direction=true model.merge_curves=true", "reads one curve"),
        ("model=vit_nano model.scan=true", "is for scan_"),
        ("model=vit_nano model.grid_conv=true", "is for scan_"),
    ],
)
def test_a_switch_that_would_have_no_effect_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        compose("train_cls", words.split())


def test_the_multiply_adds_grow_in_proportion_to_the_tokens():
    with torch.device("meta"):
        model = timm.create_model("scan_t16", dynamic_img_size=True, depth=1, num_classes=0)
    few, many = (multiply_adds(model, (16 * side, 16 * side)) / side**2 for side in (16, 128))
    assert few < many < 1.25 * few


def test_a_scan_is_one_graph_and_runs_under_bf16():
    model, images = scan("hilbert+column", depth=2, by_direction=True), torch.randn(2, 3, 32, 32)
    expected = model(images)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(images).float(), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("side", [32, 136])  # the larger needs longer chunks
def test_a_scan_that_checkpoints_its_blocks_is_one_graph(side):
    model = timm.create_model(
        "scan_nano", img_size=side, patch_size=4, embed_dim=8, depth=1, merge_curves=True
    )
    model.set_grad_checkpointing()
    images = torch.randn(1, 3, side, side)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))


def test_without_its_extra_a_scan_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.models.mamba2.modeling_mamba2", None)
    assert "'.[scan]'" in refusal(train, *RUN)


def test_two_ranks_and_a_resumed_run_give_the_weights_of_one(run):
    train(*RUN, "train.devices=2", "train.activation_checkpointing=true", "run_dir=two")
    assert_same_weights("two", run, atol=1e-5)
    stop_at(3, *RUN, "run_dir=resumed")
    train(*RUN, "run_dir=resumed")
    assert_same_weights("resumed", run)


def test_init_at_another_size_keeps_the_curve_and_resizes_as_load_does(run):
    frozen = ("optimizer.lr=1e-12", "optimizer.warmup_lr=0", "optimizer.min_lr=0", "init_recipe=none")
    train(
        "model=scan_nano",
        "dataset=digits",
        "dataset.image_size=12",
        f"init={run}",
        "train.max_steps=1",
        *frozen,
        "run_dir=larger",
    )
    images = torch.randn(2, 3, 12, 12)
    torch.testing.assert_close(
        localformer.load("larger")(images), localformer.load(run, image_size=12)(images)
    )


def test_features_are_the_maps_of_the_last_block(run):
    image_folder("images", 1, size=(20, 12))
    command("features", f"checkpoint={run}", "images=images/red", "out=out", "method=full")
    assert np.load("out/0.png.npy").shape == (16, 6, 10)
    model, images = localformer.load(run), torch.randn(1, 3, 8, 8)
    [maps] = model.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(maps.flatten(2).mT, model.forward_features(images))


def test_a_scan_is_a_backbone_that_starts_from_its_classifier():
    tiny = ("model=scan_nano", "+model.extra.embed_dim=8", "train.max_steps=2")
    train(*tiny, "dataset=digits", "flatten=hilbert", "run_dir=classifier")
    heads = ("head.channels=8", "head.auxiliary_channels=8", "train.batch_size=2")
    command("train_seg", *tiny, *heads, "dataset=digit_scenes", "init=classifier", "run_dir=run")
    assert result("run")["architecture"]["arguments"]["flatten"] == "hilbert"


def test_another_order_is_scored_only_when_asked_for_and_is_labelled(run, capsys):
    words = (f"checkpoint={run}", "flatten=[hilbert,zigzag]", "run_dir=out")
    assert "other_order=true" in refusal(command, "eval_extrapolation", *words)
    command("eval_extrapolation", *words, "other_order=true")
    own, other = rows("out/extrapolation.csv")
    assert (own["trained_along"], other["trained_along"]) == ("", "hilbert")
    assert float(own["top1"]) == result(run)["top1"]
    assert any(
        row["8 grid hilbert"] != row["8 grid zigzag (trained along hilbert)"]
        for row in rows("out/per_image.csv")
    )
    assert "zigzag (trained along hilbert): top-1" in capsys.readouterr().out
    assert "other_order" in refusal(command, "eval_extrapolation", words[0], "run_dir=out")


def test_the_shuffle_follows_the_seed_and_its_seeds_are_pooled_with_their_costs():
    for seed in (0, 1):
        train(*RUN[:4], "flatten=shuffle", "train.max_steps=2", f"seed={seed}")
    runs = sorted(Path("runs/digits").iterdir())
    assert [localformer.load(each).curve for each in runs] == ["shuffle0", "shuffle1"]
    assert compose("train_cls", [*RUN[:2], f"init={runs[1]}", "seed=1"]).flatten.name == "shuffle"
    assert compose("train_cls", [*RUN[:2], f"init={runs[1]}", "seed=2"]).flatten.name == "shuffle1"
    command("compare", "runs")
    found = {line["column"]: line for line in rows("runs/comparison.csv")}
    assert found["top-1"]["n"] == "2"
    weights = sum(each.numel() for each in checkpoint(runs[0])["model"].values())
    assert float(found["params (M)"]["value"]) == pytest.approx(weights / 1e6, abs=1e-6)
    assert float(found["GMACs"]["value"]) == pytest.approx(
        multiply_adds(localformer.load(runs[0]), (8, 8)) / 1e9, abs=1e-6
    )
    assert float(found["images/s"]["value"]) > 1


def test_a_segmenter_is_exported_for_any_size():
    pytest.importorskip("onnxruntime")
    head = ("head.channels=4", "head.auxiliary_channels=4", "+model.extra.embed_dim=8")
    command("train_seg", "model=scan_nano", "dataset=digit_scenes", *head, "train.max_steps=1", "run_dir=run")
    command("export", "checkpoint=run", "out=scan.onnx", "format=onnx")  # it compares outputs at other sizes
    assert Path("scan.onnx").exists()
