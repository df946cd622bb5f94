import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from localformer.cli.settings import compose
from localformer.data.masks import PALETTE, Labelling
from localformer.data.pairs import open_pairs
from tests.segmentation.data import SETTINGS, pair_folder, train_seg
from tests.support import refusal, script


def summary(root):
    return open_pairs(compose("train_seg", [*SETTINGS, f"dataset.root={root}"]).dataset).summary()


@pytest.mark.parametrize("palette", [False, True])
def test_ade20k_labels_shift_once(palette):
    mask = Image.fromarray(np.uint8([[0, 1, 150, 255]]))
    if palette:
        mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save("mask.png")
    assert Labelling(150, 255, True).read(Path("mask.png")).tolist() == [[255, 0, 149, 255]]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (Path.unlink, "no mask"),
        (lambda path: Image.new("L", (5, 5)).save(path), "5x5"),
        (lambda path: Image.open(path).convert("RGB").save(path), "colour mask"),
        (lambda path: Image.new("L", Image.open(path).size, 3).save(path), "label 3"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "Cannot read"),
    ],
)
def test_a_bad_mask_is_refused_by_name_before_training(spoil, said):
    spoil(pair_folder(Path("scenes")) / "annotations/validation/2.png")
    message = refusal(train_seg, *SETTINGS, "dataset.root=scenes", "run_dir=run")
    assert said in message
    assert "validation/2." in message
    assert not Path("run/last.pt").exists()


def test_a_folder_as_people_keep_it_is_the_same_set():
    messy = pair_folder(Path("Mes scènes"))
    (messy / "images/training/0.jpg").rename(messy / "images/training/0.JPEG")
    (messy / "annotations/training/1.png").rename(messy / "annotations/training/1.PNG")
    for name in ("._2.jpg", "Thumbs.db"):
        (messy / "images/training" / name).write_text("stray")
    (messy / "images/validation").rename(messy / "images/Val")
    assert summary(messy) == summary(pair_folder(Path("clean")))


def test_ade20k_is_prepared_by_the_command_that_its_absence_names():
    assert "scripts/prepare_ade20k.py" in refusal(train_seg)
    root = pair_folder(Path("source"))
    with zipfile.ZipFile("ade.zip", "w") as archive:
        for path in root.glob("*/*/*"):
            archive.write(
                path, Path("ADEChallengeData2016", path.relative_to(root)).with_name(f"ADE_{path.name}")
            )
    script("scripts/prepare_ade20k.py", "ade.zip", "data/ade20k")
    assert summary("data/ade20k") == summary(root)
    Path("cut.zip").write_bytes(Path("ade.zip").read_bytes()[:999])
    assert "cut.zip" in refusal(script, "scripts/prepare_ade20k.py", "cut.zip", "other")


def test_the_first_twenty_classes_can_be_told_apart_by_colour():
    assert pdist(PALETTE[:20]).min() > 60
