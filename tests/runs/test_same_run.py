"""The same settings can stand for another run. No command then gives the old score."""

import sys
from pathlib import Path

import pytest
import torch

import localformer
from localformer.cli.settings import compose
from localformer.models import Localformer
from localformer.runs.finding import run_path
from localformer.user_modules import import_modules
from tests.support import (
    DIGITS,
    TINY,
    checkpoint,
    command,
    image_folder,
    refusal,
    result,
    table,
    tables,
    train,
    write_result,
    written,
)

FOLDER = ("model=vit_nano", *TINY, "dataset=folder", "dataset.image_size=8", "train.max_steps=1")


def compared(*words):
    command("compare", "runs", *words)
    return table("runs/comparison.csv")


def test_a_model_loads_under_any_setting_of_precision(trained):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            assert localformer.load(trained).classes == list("0123456789")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("file", "name"), [("x/test.py",) * 2, ("my ideas.py",) * 2, ("this.py", "this")])
def test_imports_loads_that_very_file(file, name):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("open('ran', 'a').write('once')")
    import_modules([name, name])
    assert Path("ran").read_text() == "once"
    assert "this" not in sys.modules


def test_scores_on_different_images_are_not_subtracted_or_pooled():
    image_folder("images/train")
    image_folder("images/val", 6)
    Path("skip.txt").write_text("val/red/0.png\n")
    run = (*FOLDER, "dataset.root=images")
    train(*run)
    assert "other images in dataset.skip" in refusal(train, *run, "dataset.skip=skip.txt")
    train(*run, "flatten=hilbert", "dataset.skip=skip.txt")
    assert "other images in dataset.skip" in refusal(train, *run, "flatten=hilbert")
    assert compared()["folder", "hilbert", "difference"]["value"] == "scored on different images"
    train(*run, "seed=1", "dataset.skip=skip.txt")
    assert {line["n"] for line in compared().values() if line["n"]} == {"1"}


def test_other_training_images_are_compared_on_the_same_validation_images():
    for root, count in (("few", 2), ("many", 4)):
        image_folder(f"{root}/train", count)
        image_folder(f"{root}/val")
        train(*FOLDER, f"dataset.root={root}")
    assert [
        line["n"] for (*_, column), line in compared("--by=dataset.root").items() if column == "difference"
    ] == ["", "1"]


def test_a_table_leaves_out_a_seed_that_was_scored_on_other_images(trained, capsys):
    for seed, digest in enumerate(("these", "those")):
        config = compose("train_cls", [*DIGITS, "train.epochs=3", f"seed={seed}"])
        content = result(trained)
        content["config"]["train"]["epochs"] = 3
        content["config"]["seed"] = seed
        content["data"]["scored"] = digest
        write_result(run_path(config), content)
    tables("table4", "--scale=smoke")
    assert "other validation images" in " ".join(capsys.readouterr().out.split())
    assert (
        table(written("results/smoke/table4.csv"))["digits", "Localformer-nano, average", "Top-1"]["n"] == "1"
    )


def test_a_tables_evaluations_skip_what_its_runs_skip(capsys):
    Path("skip.txt").write_text("val/cat/0.jpg\n")
    tables("table6", "--scale=small", "--seeds=7", "--args=dataset.skip=skip.txt")
    evaluations = [line for line in capsys.readouterr().out.splitlines() if "eval_extrapolation.py" in line]
    assert ["dataset.skip=skip.txt" in line for line in evaluations] == [True, True]


def test_the_order_of_overlapping_groups_names_a_run():
    first = "+optimizer.groups.a={match:[head.*],weight_decay:1}"
    second = "+optimizer.groups.b={match:[head.w*],weight_decay:2}"
    run = (*DIGITS, *TINY, "train.max_steps=1", "run_dir=run")
    train(*run, first, second)
    assert "optimizer.groups: ['no_decay', 'a', 'b'] there" in refusal(train, *run, second, first)


def test_the_size_of_a_micro_batch_matters_under_mixup(capsys):
    run = (*DIGITS, *TINY, "train.max_steps=1")
    for more in (
        (),
        ("train.micro_batch_size=8",),
        ("augment.mixup=1",),
        ("augment.mixup=1", "train.micro_batch_size=64"),
    ):
        train(*run, *more)
    assert capsys.readouterr().out.count("already done") == 2
    for other in ("train.micro_batch_size=8", "train.devices=8"):
        assert "images in a micro-batch: 64 there, 8 here" in refusal(train, *run, "augment.mixup=1", other)


@pytest.mark.parametrize("score", [{"top1": float("nan")}, {"top1": None}, {"top1": "high"}, {}])
def test_a_result_without_a_score_is_named_and_stops_no_comparison(trained, score):
    write_result("runs/good", result(trained))
    write_result("runs/bad", {key: value for key, value in result(trained).items() if key != "top1"} | score)
    cells = compared()
    assert "runs/bad/result.json is damaged" in cells["Not counted", "bad, damaged", "Detail"]["value"]
    assert cells["digits", "localformer_nano", "top-1"]["n"] == "1"


def test_outputs_that_are_not_finite_give_no_score_and_no_predictions(trained, monkeypatch):
    forward = Localformer.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            Localformer, "forward", lambda model, x: forward(model, x) * (model.training or torch.nan)
        )
        message = refusal(train, *DIGITS, *TINY, "train.max_steps=2", "run_dir=run")
    assert "/run gives outputs that are not finite" in message
    assert "continue_from=" in message
    assert not Path("run/result.json").exists()
    state = checkpoint(trained)
    state["model"]["head.bias"][3] = torch.nan
    torch.save(state, "nan.pt")
    for name, *words in (
        ("predict", f"images={image_folder('images')}", "out=out.csv"),
        ("eval_extrapolation",),
    ):
        assert "nan.pt gives outputs that are not finite" in refusal(
            command, name, "checkpoint=nan.pt", *words
        )
    assert not Path("out.csv").exists()
