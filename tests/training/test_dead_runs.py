"""A run that ends at the score of a constant answer is marked, and is not averaged with seeds that learned."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import localformer
from localformer.runs.chance import Chance, constant_miou
from localformer.runs.folder import RunFolder
from localformer.segmentation.evaluation import areas, report
from localformer.training.divergence import collapse
from localformer.training.learner import Learner
from tests.support import (
    COLOURS,
    DIGITS,
    TINY,
    command,
    image_folder,
    result,
    table,
    tables,
    train,
    write_result,
    written,
)
from tests.training.test_divergence import follow


@pytest.mark.parametrize(
    ("score", "images", "is_near"), [(100, 4, False), (50, 4, True), (58, 100, True), (62, 100, False)]
)
def test_only_a_score_near_chance_is_called_so(score, images, is_near):
    assert Chance(50, images).is_near(score) == is_near


@pytest.mark.parametrize("seed", range(5))
def test_a_segmenters_chance_is_the_miou_of_its_best_blank_mask(seed):
    torch.manual_seed(seed)
    truth = torch.multinomial(torch.rand(5) * torch.tensor([1, 1, 0, 1, 1]), 400, replacement=True)
    blanks = [report(areas(torch.full_like(truth, each), truth, 5), "abcde", 1, None)[0] for each in range(5)]
    assert constant_miou(truth.bincount().tolist()) == pytest.approx(max(each["miou"] for each in blanks))


@pytest.mark.parametrize(
    ("peak", "last", "chance", "images", "has_collapsed"),
    [
        (87.3, 49.0, 43, 20, True),  # a segmenter of two classes
        (87.3, 49.0, 43, 2000, True),
        (92.2, 80.0, 80, 180, True),  # classes of 80% and 20%
        (92.2, 89.0, 80, 180, False),
        (100, 25, 50, 4, False),  # four images show nothing
        (15, 8, 14, 360, False),  # it never learned
    ],
)
def test_a_collapse_is_measured_from_chance(trained, peak, last, chance, images, has_collapsed):
    ended = replace(
        RunFolder(trained).read_result(), details={"top1": last, "chance": chance, "num_images": images}
    )
    assert bool(collapse({"top1": peak, "step": 1}, ended)) == has_collapsed


def test_chance_is_the_share_of_the_commonest_class_and_a_short_run_still_prints():
    image_folder("root/train")
    image_folder("root/val", 8, {"red": COLOURS["red"]})
    image_folder("root/val", 2, {"blue": COLOURS["blue"]})
    words = (
        "dataset=folder",
        "dataset.root=root",
        "dataset.image_size=8",
        "train.max_steps=1",
        "optimizer.lr=1e-9",
    )
    train("model=vit_nano", *TINY, *words, "optimizer.min_lr=0", "optimizer.warmup_lr=0", "seed=0")
    [run] = Path("runs/folder").iterdir()
    assert result(run)["chance"] == 80
    assert (
        "is near chance: always answering the commonest class scores 80.0" in (run / "train.log").read_text()
    )
    command("compare", "runs")
    line = table("runs/comparison.csv")["folder", "vit_nano", "top-1"]
    assert (float(line["value"]), line["marks"]) == (result(run)["top1"], "1 near chance")


def test_a_seed_that_never_learned_is_left_out_of_every_mean(in_process):
    """Table 6 also scores each run at other sizes, and fine-tunes it."""
    words = ("--scale=smoke", "--seeds=0 1 2", f"--args=train.max_steps=1 {' '.join(TINY)}")
    tables("table4", *words, "--run=local")
    for run in Path("runs/digits").iterdir():
        found = result(run)
        is_dead = (found["config"]["model"]["name"], found["config"]["seed"]) == ("vit_nano", 0)
        write_result(run, found | {"top1": 7.2 if is_dead else 97.8})
    tables("table4", "table6", *words)
    command("compare", "runs")
    paper, compared = table(written("results/smoke/table4.csv")), table("runs/comparison.csv")
    for line, value in (
        (paper["digits", "ViT-nano, average", "Top-1"], 97.8),
        (paper["digits: differences", "Localformer-nano, average, ViT-nano, average", "Top-1"], 0),
        (compared["digits", "vit_nano, zigzag, false", "top-1"], 97.8),
        (compared["digits", "vit_nano, zigzag, false", "difference"], 0),
    ):
        assert (float(line["value"]), line["n"], line["marks"].partition(";")[0]) == (
            value,
            "2",
            "1 dead and left out",
        )
    [left_out] = [row for block, row, _ in compared if block == "Not counted"]
    assert left_out.endswith("seed0, dead")
    for file in ("results/smoke/table4.tex", "results/smoke/table4.md", "runs/comparison.tex"):
        assert "1 dead and left out" in written(file).read_text()
    assert "seed0 is not counted. It ended at 7.20" in written("results/smoke/table6.md").read_text()


def test_a_rescued_fine_tune_keeps_its_probe(trained, monkeypatch, capsys):
    image_folder("images", 40, size=(8, 8))
    update = Learner.update

    def forgetting(learner, *arguments):
        loss = update(learner, *arguments)
        torch.nn.init.zeros_(learner.model.head.weight)
        return loss

    monkeypatch.setattr(Learner, "update", forgetting)
    words = (DIGITS[0], "dataset=folder", "dataset.root=images", "dataset.image_size=8", "train.max_steps=2")
    train(*words, f"init={trained}", "run_dir=run")
    follow(capsys.readouterr().out)
    probe, images = localformer.load("run"), torch.randn(2, 3, 8, 8)
    shutil.rmtree("run")
    rescue = result("run-rescued")
    assert (rescue["chosen"], rescue["best"]["step"], rescue["best"]["top1"]) == ("best.pt", 0, 100)
    assert torch.equal(localformer.load("run-rescued")(images), probe(images))
