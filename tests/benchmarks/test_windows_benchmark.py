"""The benchmark of windows and the figure, on a tiny ViT and drawn images."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from benchmarks.timing import cost
from benchmarks.windows import passes
from benchmarks.windows.arms import FULL, Arm, extractor_for
from benchmarks.windows.command import main
from benchmarks.windows.datasets import aerial
from benchmarks.windows.measures import operator_calls
from benchmarks.windows.probe import draw_pixels, features_at, fit_probe, overlaps
from benchmarks.windows.report import blocks, mious
from tests.support import refusal, rows, script, tiny_dinov2, unpadded

SMALL = ["--source=hf:dino", "--photos=photos", "--sizes", "24", "--counts", "2", "--window=8", "--keys=36"]
CPU = torch.device("cpu")


def save(path, side=24, palette=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(path.encode()))
    pixels = rng.integers(256, size=(side, side, 3)) if palette is None else rng.choice(palette, (side, side))
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.fixture(autouse=True)
def inputs(monkeypatch):
    monkeypatch.setattr("benchmarks.windows.probe.SCORED", 200)
    tiny_dinov2("dino")
    for name, side in (("a-small", 20), ("b", 24), ("c", 30)):
        save(f"photos/{name}.png", side)
    Path("photos/credits.txt").touch()
    for tile, split in (("Tile 1", "training"), ("Tile 2", "validation")):
        save(f"data/camvid/images/{split}/a.png", 12)
        save(f"data/camvid/annotations/{split}/a.png", 12, range(12))
        save(f"data/aerial/{tile}/images/a.jpg")
        save(f"data/aerial/{tile}/masks/a.png", palette=[(60, 16, 152), (226, 169, 41), (155, 155, 155)])
    yield
    extractor_for.cache_clear()


def test_every_part_is_recorded_and_a_second_run_measures_only_what_is_missing(monkeypatch):
    arguments = [*SMALL, "--step-model=vit_nano", "--step-size=16", "--plan-sides=12"]
    main([*arguments, "--counts", "1"])
    first = rows("results/benchmark-windows-cpu.csv")
    assert {row["part"] for row in first} == {"pass", "calls", "step", "plan", "camvid", "aerial"}
    assert {row["image"] for row in first if row["part"] == "pass"} == {"b.png"}
    assert Path("results/benchmark-windows-cpu.png").stat().st_size

    calls = []
    monkeypatch.setattr(passes, "cost", lambda *given: calls.append(1) or cost(*given))
    monkeypatch.setitem(main.__globals__, "draw", lambda *_: None)
    main(arguments)
    second = rows("results/benchmark-windows-cpu.csv")
    assert [row for row in second if row["image"] != "c.png"] == first
    assert len(calls) == len(second) - len(first) > 0
    assert "another source" in refusal(main, [*arguments, "--source=other"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--parts", "camvid", "--camvid=nowhere"], "Give --camvid FOLDER"),
        (["--parts", "passes", "--sizes", "32"], "at least 32 pixels"),
        (["--sizes", "23"], "multiples of the patch size"),
        (["--sizes", "24", "28"], "one number for each"),
        (["--keys=8"], "more than window=8"),
        (["--aerial=photos"], "such as `Tile 1`"),
        (["--parts", "imagenet", "--imagenet=photos"], "such as n01440764"),
        (["--parts", "step", "--step-model=resnet18"], "one of this package's ViTs"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    assert message in refusal(main, [*SMALL, *arguments])


def test_a_classifier_is_scored_by_imagenets_labels_under_each_kind_of_attention(monkeypatch):
    asked = []

    def always_goldfish(source, **settings):
        asked.append((source, settings.get("flatten"), settings.get("window")))
        model = timm.create_model("vit_nano", img_size=24, patch_size=2, depth=1, num_classes=2, **settings)
        model.head.bias.data[1], model.preprocess = 100, to_tensor
        return model

    monkeypatch.setattr("localformer.load", always_goldfish)
    for name in ("n01443537/a", "n01443537/b", "n01443537/c", "n01440764/a"):  # goldfish, and a tench
        save(f"val/{name}.png")
    Path("val/n01440764/.DS_Store").touch()
    main(["--parts", "imagenet", "--imagenet=val", "--imagenet-count=9", "--classifier=mine"])
    assert asked == [("mine", None, None), ("mine", "hilbert", 64), ("mine", "zigzag", 64)]
    assert "| hilbert, window=64, pool=4 | 75.0 | +0.0 (+0.0 to +0.0) | 100.0 |" in (
        unpadded("results/benchmark-windows-cpu.md")
    )


def test_the_peak_counts_what_is_held_at_once():
    def work():
        for _ in range(3):
            torch.zeros(2**18) + 1  # two tensors of 1 MiB

    assert cost(work, CPU)[1]["mib"] == pytest.approx(2, abs=0.01)


def test_windows_make_few_operator_calls():
    assert operator_calls(lambda: torch.zeros(4).view(2, 2).T + 1) == 2
    arms, pixels = (FULL, Arm("windows", 256, pool=16)), torch.zeros(1, 3, 160, 160)
    full, windows = (extractor_for(arm, "hf:dino", CPU) for arm in arms)
    windows(pixels)
    assert operator_calls(lambda: windows(pixels)) <= 5 * operator_calls(lambda: full(pixels))


def test_a_drawn_pixel_has_its_own_label_and_the_features_of_its_place():
    dataset = aerial(Path("data/aerial"), 1)
    mask = dataset.labels(dataset.halves[0][0])[:, :18]
    assert set(mask.flat) == {0, 4, 5}
    centres, labels = draw_pixels(mask, dataset.classes)
    assert set(labels) == {0, 4}
    assert_close(features_at(torch.tensor(mask)[None].float(), centres)[:, 0], torch.tensor(labels).float())
    maps = torch.randn(2, 4, 3)
    enlarged = F.interpolate(maps[None], mask.shape, mode="bilinear")[0]
    assert_close(features_at(maps, centres), features_at(enlarged, centres))


def test_the_score_sums_the_counts_of_its_images_and_skips_absent_classes():
    labels = np.array([3, 3, 7, 7] * 8)
    features = 10.0 * (labels[:, None] == [3, 7])
    probe = fit_probe([(features, labels)])
    images = [overlaps(probe, (features, truth), 11) for truth in (labels, np.array([3, 7, 7, 7] * 8))]
    found = mious(images)
    assert found[0] == pytest.approx(100 * (3 / 4 + 4 / 5) / 2)
    assert (found.min(), found.max()) == pytest.approx((100 * (1 / 2 + 2 / 3) / 2, 100))


def test_speed_is_taken_image_by_image():
    shared = {"part": "pass", "size": 8, "tokens": 16, "mib": 1, "cosine": 1}
    times = {str(FULL): (10, 40, 90), "tiles": (5, 4, 30)}
    (block,) = blocks([shared | {"arm": arm, "seconds": each} for arm in times for each in times[arm]])
    assert block.rows[1][2].text == "3.00 (2.00 to 10.00)"


def test_the_figure_is_drawn():
    arguments = "analysis/window_features.py", "--source=hf:dino", "--image=photos/c.png", "--window=16"
    script(*arguments, "--size=24")
    assert Path("results/figures/windows.png").stat().st_size
    assert "multiple of 2" in refusal(script, *arguments, "--size=23")
    assert "Cannot read" in refusal(script, *arguments, "--image=photos/credits.txt")
