"""The scan family, through the commands and as a block of one's own network."""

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
from localformer.models import ScanBlock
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
RUN = ("model=scan_nano", "dataset=digits", *SMALL, "flatten=hilbert", "optimizer=sgd", "train.max_steps=6")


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


@pytest.mark.parametrize("curve", ["hilbert", "column_reversed", "shuffle3"])
def test_a_change_reaches_only_the_cells_after_it_on_the_curve(curve):
    torch.manual_seed(0)
    block, maps, order = ScanBlock(16, curve), torch.randn(1, 16, 5, 7), localformer.order(curve, 5, 7)
    changed = maps.clone()
    changed.view(16, 35)[:, order[20]] += torch.randn(16)
    moved = localformer.flatten((block(changed) - block(maps)).abs().sum(1), curve)[0]
    assert (moved[:20] < 1e-5).all()
    assert (moved[20:24] > 1e-3).all()


def test_the_chunks_do_not_change_the_function(monkeypatch):
    block, maps = ScanBlock(16, "hilbert"), torch.randn(1, 16, 9, 11)
    short = block(maps)
    monkeypatch.setattr("localformer.models.scan._chunk_size", lambda tokens: 64)
    torch.testing.assert_close(block(maps), short, atol=1e-5, rtol=0)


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
    model = timm.create_model("scan_nano", img_size=side, patch_size=4, embed_dim=8, depth=1)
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


def test_one_export_of_a_block_serves_every_size():
    block, maps = ScanBlock(8, "hilbert").eval(), torch.randn(2, 8, 13, 11)
    free = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(block, (torch.zeros(2, 8, 10, 19),), dynamic_shapes=(free,))
    torch.testing.assert_close(exported.module()(maps), block(maps), atol=1e-5, rtol=0)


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


@torch.no_grad()
def test_large_activations_stay_finite_under_fp16_autocast():
    torch.manual_seed(0)
    block, maps = ScanBlock(64, "hilbert").eval(), torch.randn(2, 64, 16, 16)
    block.scan.in_proj.weight *= 25
    with torch.autocast("cpu", torch.half):
        half = block(maps)
    torch.testing.assert_close(half.float(), block(maps), atol=0.02, rtol=0)


def test_a_segmenter_is_exported_for_any_size():
    pytest.importorskip("onnxruntime")
    head = ("head.channels=4", "head.auxiliary_channels=4", "+model.extra.embed_dim=8")
    command("train_seg", "model=scan_nano", "dataset=digit_scenes", *head, "train.max_steps=1", "run_dir=run")
    command("export", "checkpoint=run", "out=scan.onnx", "format=onnx")  # it compares outputs at other sizes
    assert Path("scan.onnx").exists()
