"""Folders as people really have them: each is read rightly, or refused with the cause."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from localformer.errors import UserError
from tests.support import COLOURS, image_folder, open_dataset

VEHICLES = {"bus": (200, 0, 0), "train": (0, 200, 0), "test": (0, 0, 200)}


def counts(root="root", **settings):
    data = open_dataset("folder", root, **settings)
    return data.classes, len(data.train), len(data.val)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("Train set", "valid-2024"),
        ("train", "my_test"),
        ("trainset", "TestSet"),
    ],
)
def test_splits_under_other_names_are_not_classes(train, val, caplog):
    image_folder(f"root/{train}")
    image_folder(f"root/{val}", 1)
    image_folder("root", 1, {"seg_pred": (0, 0, 0)})
    assert counts() == (sorted(COLOURS), 12, 3)
    assert "the images in root/seg_pred are left out" in caplog.text


def test_val_is_preferred_to_test():
    for split, count in (("train", 4), ("test", 2), ("val", 1)):
        image_folder(f"root/{split}", count)
    assert counts()[2] == 3


def test_folders_whose_subfolders_share_names_are_classes_only_within_train():
    for name in ("Entrenamiento", "Prueba"):
        image_folder(f"root/{name}")
    image_folder("root", 2, {"sin etiqueta": (0, 0, 0)})
    with pytest.raises(
        UserError, match=r"Entrenamiento and root/Prueba both hold a folder blue.*root/train/"
    ):
        counts()
    Path("moved").mkdir()
    Path("root").rename("moved/train")
    assert counts("moved")[0] == ["Entrenamiento", "Prueba", "sin etiqueta"]


@pytest.mark.parametrize(
    "folders",
    [
        ["a/images", "b/images"],
        ["steam train", "diesel train"],
        ["valid", "invalid"],
        ["restraint", "contest"],
    ],
)
def test_classes_that_only_resemble_splits_are_classes(folders):
    image_folder("root", 5, dict.fromkeys(folders, (0, 0, 0)))
    assert counts()[0] == sorted(name.partition("/")[0] for name in folders)


@pytest.mark.parametrize(
    ("folders", "table"),
    [
        (["train", "valid", "test"], "train/_classes.csv"),
        (["train_images", "test_images", "extra"], "train.csv"),
    ],
)
def test_flat_splits_with_a_table_of_labels_are_not_classes(folders, table):
    (image_folder("root", 2, dict.fromkeys(folders, (0, 0, 0))) / table).write_text("0.png,cat\n")
    with pytest.raises(
        UserError, match=f"no class folders. Labels are not read from a file such as root/{table}"
    ):
        counts()


@pytest.mark.parametrize("folder", ["root", "root/train"])
def test_a_class_may_be_named_train_or_test(folder):
    image_folder(folder, 5, VEHICLES)
    classes, train, val = counts()
    assert (classes, train + val) == (sorted(VEHICLES), 15)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/steam", "train/diesel", "bus"], "could be a split, or a class"),
        (["train", "test"], "hold images but no class folders"),
        (["train", "valid", "test"], "hold images but no class folders"),
        (["train/a", "train/b", "test"], "test holds 2 images but no class folders"),
        (["train_a/x", "train_b/x", "val/x"], "Both .*train_a and .*train_b"),
    ],
)
def test_a_folder_with_two_meanings_is_refused(folders, message):
    image_folder("root", 2, dict.fromkeys(folders, (0, 0, 0)))
    with pytest.raises(UserError, match=message):
        counts()


def test_runs_and_links_back_are_no_data():
    clean = open_dataset("folder", image_folder("root", 5)).summary()
    image_folder("root/runs/folder", 2, {"vit-seed0": (0, 0, 0)})
    for name in ("config.yaml", "train.log"):
        Path("root/runs/folder/vit-seed0", name).touch()
    shutil.copy("root/red/0.png", "root/runs/demo.png")
    Path("root/red/up").symlink_to("..")
    Path("root/here").symlink_to(".")
    Path("root/crimson").symlink_to("red")
    assert open_dataset("folder", "root").summary() == clean


def test_a_link_to_images_elsewhere_is_a_class_and_a_dangling_one_is_refused():
    before = counts(image_folder("root", 5))
    Path("root/red").rename("elsewhere")
    Path("root/red").symlink_to("../elsewhere")
    assert counts() == before
    shutil.rmtree("elsewhere")
    with pytest.raises(UserError, match="root/red is a link"):
        counts()


def test_tiny_imagenets_val_is_labelled_by_its_table():
    image_folder("root/train", 2, {f"{name}/images": colour for name, colour in COLOURS.items()})
    Path("root/val/images").mkdir(parents=True)
    for i, name in enumerate(COLOURS):
        shutil.copy(f"root/train/{name}/images/0.png", f"root/val/images/val_{i}.JPEG")
    lines = [f"val_{i}.JPEG\t{name}\t0\t0\t9\t9\r\n" for i, name in enumerate(COLOURS)]
    Path("root/val/val_annotations.txt").write_text("".join(lines))
    data = open_dataset("folder", "root")
    assert len(data.val) == 3
    for i, label in enumerate(data.val.labels):
        assert np.asarray(data.val.image(i)).mean((0, 1)) == pytest.approx(
            COLOURS[data.classes[label]], abs=8
        )
    Path("root/val/val_annotations.txt").write_text("".join(lines[1:]))
    with pytest.raises(UserError, match=r"has no class for val_0\.JPEG"):
        counts()


@pytest.mark.parametrize(("name", "held_out"), [("folder", [3, 2]), ("cifar10_folder", [2, 2, 2])])
def test_a_holdout_comes_from_the_training_set(name, held_out):
    image_folder("root/train", 10)
    image_folder("root/val", 1)
    data = open_dataset(name, "root", holdout=0.2)
    assert np.bincount(data.val.labels).tolist() == held_out
    assert data.val.folder.name == "train"
    assert len({*data.train.names, *data.val.names}) == 30


@pytest.mark.parametrize("read_in_full", [100, 1])
def test_an_image_that_is_edited_under_its_name_changes_the_summary(read_in_full, monkeypatch):
    monkeypatch.setattr("localformer.data.images.READ_IN_FULL", read_in_full)
    monkeypatch.setattr("localformer.data.images.SAMPLE", 1)
    image_folder("root/train")
    before = open_dataset("folder", image_folder("root/val").parent).summary()
    shutil.copy(image_folder("other", 1, size=(9, 9)) / "red/0.png", "root/val/red/3.png")
    after = open_dataset("folder", "root").summary()
    assert [key for key in before if before[key] != after[key]] == ["content", "scored", "files"]


@pytest.mark.parametrize("line", ["train/red/3.png", "root/train/red/3.png", "{here}/root/train/red/3.png"])
def test_a_skipped_image_gives_its_place_to_the_next_of_its_class(line):
    image_folder("root/train")
    whole = open_dataset("folder", image_folder("root/val", 1).parent)
    Path("root/train/red/3.png").unlink()
    Path("skip.txt").write_text(line.format(here=Path.cwd()))
    data = open_dataset("folder", "root", skip="skip.txt")
    assert data.train.names.tolist() == [*whole.train.names[:-1], b"red/0.png"]
    assert (data.summary()["digest"], data.skipped) == (whole.summary()["digest"], ("train/red/3.png",))


def test_a_skipped_file_that_does_not_exist_is_named_since_it_may_be_a_typo(caplog):
    image_folder("root/train")
    image_folder("root/val", 1)
    Path("skip.txt").write_text("train/red/3.png\ntrain/red/33.png\n")
    open_dataset("folder", "root", skip="skip.txt")
    assert "files that do not exist: root/train/red/33.png. They" in caplog.text
