import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from localformer.cli.settings import compose
from localformer.data.decoding import ImageReader
from localformer.data.masks import PALETTE, Labelling
from localformer.data.pairs import FilePairs, check_class_shares, find_pair_folders, open_pairs
from tests.segmentation.data import COLOURED, SETTINGS, colour_tiles, pair_folder, train_seg
from tests.support import refusal, script


def opened(root, *words):
    return open_pairs(compose("train_seg", [*SETTINGS, f"dataset.root={root}", *words]).dataset)


def summary(root):
    return opened(root).summary()


@pytest.mark.parametrize("palette", [False, True])
def test_ade20k_labels_shift_once(palette):
    mask = Image.fromarray(np.uint8([[0, 1, 150, 255]]))
    if palette:
        mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save("mask.png")
    assert Labelling(150, 255, True).read(Path("mask.png"))[0].tolist() == [[255, 0, 149, 255]]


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


def test_splits_are_read_within_or_around_the_two_folders():
    root = pair_folder(Path("around"))
    for old, new in (("training", "Seg train/day 1"), ("validation", "valid")):
        (root / new).mkdir(parents=True)
        (root / "images" / old).rename(root / new / "Images")
        (root / "annotations" / old).rename(root / new / "masks")
    for kind in ("images", "annotations"):
        (root / kind).rmdir()
    shutil.copytree(root / "valid/Images", root / "test/images")  # as in a competition, without masks
    assert summary(root) == summary(pair_folder(Path("within")))
    shutil.copytree(root / "valid", root / "more")
    assert "more/Images is not" in refusal(train_seg, *SETTINGS, f"dataset.root={root}")


def test_colour_masks_give_their_labels_and_a_part_is_held_out():
    data, plain = opened(colour_tiles(Path("tiles")), *COLOURED), opened("tiles plain").train
    assert (len(data.train), len(data.val)) == (7, 1)
    found, expected = (
        {pairs.content(i): pairs.pair(i)[1].tolist() for pairs in sets for i in range(len(pairs))}
        for sets in ((data.train, data.val), (plain,))
    )
    assert found == expected
    assert opened(Path("tiles").rename("moved"), *COLOURED, "seed=1").summary() == data.summary()
    said = refusal(train_seg, *SETTINGS, "dataset.root=moved", COLOURED[0])
    assert "Tile 1/masks/1.png has the unlisted colour(s) #000000" in said


@pytest.mark.parametrize(("mode", "cause"), [("RGB", "is a colour mask"), ("P", "The palette's number")])
def test_masks_that_only_colours_explain_are_refused_with_the_setting_to_paste(mode, cause):
    words = (
        "model=localformer_nano",
        "dataset=seg_folder",
        f"dataset.root={colour_tiles(Path('tiles'), mode)}",
    )
    said = refusal(train_seg, *words, "dataset.num_classes=4")
    assert cause in said
    dataset = compose("train_seg", [*words, *shlex.split(said.splitlines()[1])]).dataset
    assert dataset.mask_colors == ["#000000", "#1E1EC8", "#1EC81E", "#C81E1E"]
    assert open_pairs(dataset).classes == 4


def test_masks_that_share_a_palette_are_read_by_their_numbers():
    for path in pair_folder(Path("palette")).glob("annotations/*/*"):
        mask = Image.open(path)
        mask.putpalette(PALETTE.tobytes())
        mask.save(path)
    assert summary("palette") == summary(pair_folder(Path("grey")))


def test_transparent_pixels_are_not_taken_for_the_colour_beneath():
    Image.fromarray(np.uint8([[(0, 0, 0, 255), (0, 0, 0, 128), (0, 0, 0, 0), (9, 9, 9, 0)]])).save("mask.png")
    labelling = Labelling(2, 255, False, mask_colors=["#000000", "transparent"])
    labels, _ = labelling.read(Path("mask.png"))
    assert labels.tolist() == [[0, 0, 1, 1]]
    labelling.as_mask(labels).save("again.png")
    assert labelling.read(Path("again.png"))[0].tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    "word",
    ["mask_colors=[red,#000001,#000002]", "ignore_colors=[#c81e1e]", "num_classes=4", "mask_values=[0,1,2]"],
)
def test_colours_that_cannot_be_meant_are_refused(word):
    assert "dataset.mask_colors" in refusal(
        train_seg, *SETTINGS, "dataset.root=any", *COLOURED, f"dataset.{word}"
    )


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


def test_masks_of_0_and_255_are_refused_until_their_values_are_stated():
    for path in pair_folder(Path("root")).glob("annotations/*/*"):
        Image.fromarray(np.uint8(255) * (np.asarray(Image.open(path)) > 0)).save(path)
    two = (*SETTINGS, "dataset.root=root", "dataset.num_classes=2")
    assert "dataset.mask_values=[0,255]" in refusal(train_seg, *two)
    pairs = open_pairs(compose("train_seg", [*two, "dataset.mask_values=[0,255]"]).dataset).val
    mask = np.asarray(Image.open("root/annotations/validation/0.png"))
    np.testing.assert_array_equal(pairs.pair(0)[1], mask // 255)
    np.testing.assert_array_equal(pairs.labelling.as_mask(mask // 255), mask)


def test_a_folder_of_images_beside_the_splits_is_named(caplog):
    root = pair_folder(Path("scenes"))
    shutil.copytree(root / "images/validation", root / "images/more")
    [train], [val] = find_pair_folders(root, "")
    assert (train.images.name, val.images.name) == ("training", "validation")
    assert "the images in scenes/images/more are left out" in caplog.text


def test_a_class_without_pixels_and_mostly_ignored_masks_are_said(caplog):
    check_class_shares(*[np.bincount([0, 1, 255, 255, 255], minlength=256)] * 2, Labelling(3, 255, False))
    assert "no validation mask has a pixel of the class value(s) 2" in caplog.text
    assert "60% of the masks' pixels are ignored" in caplog.text


@pytest.mark.parametrize(
    ("width", "drawn", "setting"),
    [(6, "stored", None), (6, "upright", None), (4, "stored", "stored"), (4, "upright", "upright")],
)
def test_the_mask_of_a_turned_photo_lies_on_its_pixels(width, drawn, setting):
    stored, exif = np.uint8(np.arange(4 * width).reshape(4, width) % 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored * 100).save("a.png", exif=exif)
    Path("masks").mkdir()
    Image.fromarray(stored if drawn == "stored" else np.rot90(stored, -1)).save("masks/a.png")

    def pair(orientation):
        labelling = Labelling(3, 255, False, mask_orientation=orientation)
        return FilePairs.of([Path("a.png")], Path(), Path("masks"), labelling, ImageReader()).pair(0)

    pixels, labels = pair(setting)
    np.testing.assert_array_equal(pixels[..., 0], labels * 100)
    if setting:
        with pytest.raises(ValueError, match=r"dataset\.mask_orientation"):
            pair(None)
