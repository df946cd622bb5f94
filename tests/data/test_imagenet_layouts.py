"""ImageNet as class folders, in Kaggle's layout and as shards."""

import gzip
import os
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from localformer.data.imagenet import layout
from localformer.data.images import FileImages
from localformer.errors import UserError
from scripts import prepare_imagenet
from scripts.prepare_imagenet import write_shards
from tests.data.test_datasets import imagenet_archives, write_tar
from tests.support import (
    COLOURS,
    TINY,
    assert_same_weights,
    command,
    image_folder,
    open_dataset,
    refusal,
    result,
    rows,
    script,
    stop_at,
    train,
)

WNIDS = ("n01440764", "n02085620", "n15075141")  # the labels 0, 151 and 999
LAYOUTS = {"folders": "class folders", "kaggle": "Kaggle's layout", "shards": "shards"}
SHARD = Path("shards/imagenet1k-train-0001.tar")
RUN = ("model=localformer_nano", *TINY, "dataset=imagenet", "dataset.image_size=16", "train.batch_size=6")


def prepare(*words):
    """scripts/prepare_imagenet.py, as the module whose constants the tests change."""
    with mock.patch.object(sys, "argv", ["prepare_imagenet.py", *map(str, words)]):
        prepare_imagenet.main()


def copy_as_kaggle_and_shards(root):
    images = Path("kaggle/ILSVRC/Data/CLS-LOC")
    (images / "val").mkdir(parents=True)
    if (root / "train").exists():
        shutil.copytree(root / "train", images / "train")
    lines = ["ImageId,PredictionString"]
    for path in sorted(root.glob("val/*/*"), reverse=True):
        shutil.copy(path, images / "val")
        lines.append(f"{path.stem},{path.parent.name} 1 2 3 4 {path.parent.name} 5 6 7 8 ")
    Path("kaggle/LOC_val_solution.csv").write_text("\r\n".join(lines))
    prepare(root, "shards", "--shards")


@pytest.fixture
def copies(monkeypatch):
    monkeypatch.setattr("scripts.prepare_imagenet.FEWEST_IMAGES", 4)
    for split, count in (("train", 4), ("val", 2)):
        folder = image_folder(f"folders/{split}", count, dict(zip(WNIDS, COLOURS.values(), strict=True)))
        for number, path in enumerate(sorted(folder.glob("*/*"), reverse=True)):
            path.rename(path.with_name(f"{split}_{number}.JPEG"))
    copy_as_kaggle_and_shards(Path("folders"))


@pytest.mark.parametrize("settings", [{}, {"subset_classes": [WNIDS[2], WNIDS[0].upper()]}])
def test_every_layout_gives_the_same_images_and_is_left_as_it_is(copies, settings):
    before = {path: path.stat().st_mtime_ns for root in LAYOUTS for path in Path(root).rglob("*")}
    expected = open_dataset("imagenet", "folders", **settings)
    assert expected.classes == list(WNIDS[:: 2 if settings else 1])
    for root, name in (LAYOUTS | {"kaggle/ILSVRC": LAYOUTS["kaggle"]}).items():
        data = open_dataset("imagenet", root, **settings)
        assert (layout(Path(root)), data.classes, data.summary()) == (
            name,
            expected.classes,
            expected.summary(),
        )
        assert data.val.image(3).tobytes() == expected.val.image(3).tobytes()
    assert before == {path: path.stat().st_mtime_ns for root in LAYOUTS for path in Path(root).rglob("*")}


def test_shards_hold_the_labels_of_all_of_imagenet(copies):
    labels = set()
    for path in Path("shards").glob("*.tar"):
        with tarfile.open(path) as archive:
            labels |= {archive.extractfile(each).read() for each in archive if each.name.endswith(".cls")}
    assert labels == {b"0", b"151", b"999"}
    assert Path("shards/imagenet1k-validation-00.tar").exists()


def test_an_image_that_cannot_be_read_is_named_and_no_shard_appears():
    images = FileImages(Path("train"), np.array([b"n01440764/gone.JPEG"]), np.array([0]))
    with pytest.raises(UserError, match=r"Cannot read train/n01440764/gone\.JPEG"):
        write_shards({"train": (images, [WNIDS[0]])}, Path("shards"))
    assert not list(Path("shards").rglob("*.tar"))


def test_a_run_on_shards_resumes_bit_for_bit_and_equals_one_on_folders(copies):
    words = (*RUN, "train.max_steps=5")
    train(*words, "dataset.root=folders", "run_dir=whole")
    stop_at(2, *words, "dataset.root=shards", "run_dir=resumed")
    train(*words, "dataset.root=shards", "run_dir=resumed", "train.workers=1")
    assert_same_weights("whole", "resumed")


def test_one_checkpoint_scores_the_sample_alike_in_every_layout(imagenet_sample):
    for folder in sorted(imagenet_sample.glob("val/*"))[::25]:
        shutil.copytree(folder, f"folders/val/{folder.name}")
    copy_as_kaggle_and_shards(Path("folders"))
    shutil.copytree("folders/val", "folders/train")
    for path in Path("folders/train").glob("*/*"):  # or the scored images would be training images
        Image.open(path).rotate(180).save(path)
    train(*RUN, "train.max_steps=2", "dataset.root=folders", "run_dir=run")
    for root in LAYOUTS:
        command("eval_extrapolation", "checkpoint=run", f"dataset.root={root}", f"run_dir=on_{root}")
        assert rows(f"on_{root}/per_class.csv") == rows("run/per_class.csv")
        assert result(f"on_{root}")["data"].items() >= result("on_folders")["data"].items()


def test_the_index_is_made_once_and_again_if_it_is_damaged(copies, caplog):
    caplog.set_level("INFO", "localformer")
    expected = open_dataset("imagenet", "shards").summary()
    caplog.clear()
    open_dataset("imagenet", "shards")
    assert "Indexing" not in caplog.text
    for index in Path("runs/.indexes").iterdir():
        os.truncate(index, 100)
    assert open_dataset("imagenet", "shards").summary() == expected
    assert "Indexing" in caplog.text


def cut_between_members():
    with tarfile.open(SHARD) as archive:
        os.truncate(SHARD, archive.getmembers()[2].offset)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate(SHARD, 2000), f"{SHARD} is cut"),
        (cut_between_members, f"{SHARD} is cut"),
        (
            lambda: SHARD.write_bytes(gzip.compress(SHARD.read_bytes())),
            f"{SHARD} is cut, damaged or compressed",
        ),
        (lambda: SHARD.rename(f"{SHARD}.gz"), f"{SHARD}.gz is compressed"),
        (SHARD.unlink, "lacks the train shard number 1"),
        (lambda: write_tar(SHARD, {"a.jpg": b"x"}), f"{SHARD} must hold pairs"),
        (lambda: write_tar(SHARD, {"a.jpg": b"x", "a.cls": b"1000"}), "labels from 0 to 999"),
        (lambda: shutil.copy("shards/imagenet1k-train-0000.tar", SHARD), "hold the same image"),
    ],
)
def test_a_bad_shard_is_refused_by_name_even_after_it_was_indexed(copies, damage, message):
    open_dataset("imagenet", "shards")
    damage()
    with pytest.raises(UserError, match=message):
        open_dataset("imagenet", "shards")


def test_an_unreadable_image_in_a_shard_is_found_and_skipped(copies):
    Path(f"folders/val/{WNIDS[2]}/val_0.JPEG").write_text("damaged")
    prepare("folders", "other", "--shards")
    with pytest.raises(SystemExit, match="1"):
        script("scripts/check_folder.py", "other", "--out=bad.txt")
    data = open_dataset("imagenet", "other", skip="bad.txt")
    assert (len(data.val), [Path(name).name for name in data.skipped]) == (5, ["val_0.jpg"])


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        ("LOC_val_solution.csv", "are in LOC_val_solution.csv"),
        ("ILSVRC/Data/CLS-LOC/val/val_1.JPEG", "lacks val_1"),
    ],
)
def test_an_incomplete_kaggle_copy_is_refused(copies, gone, message):
    Path("kaggle", gone).unlink()
    with pytest.raises(UserError, match=message):
        open_dataset("imagenet", "kaggle")


def test_a_subset_file_as_people_save_it(copies):
    Path("classes.txt").write_bytes(f"\ufeff{WNIDS[2]} \r\n\r\n{WNIDS[0].upper()}".encode())
    words = (*RUN, "train.max_steps=1", "dataset.root=kaggle", "dataset.subset=classes.txt")
    train(*words, "run_dir=run")
    assert [row["class"] for row in rows("run/per_class.csv")] == [WNIDS[0], WNIDS[2]]
    Path("classes.txt").write_text(f"{WNIDS[0]}\nn02085621\n")
    assert f"lists n02085621, which the data lacks. Did you mean {WNIDS[1]}" in refusal(train, *words)


def test_shards_are_written_from_the_official_archives_without_unpacking(monkeypatch):
    for module in ("localformer.data.imagenet", "scripts.prepare_imagenet"):
        monkeypatch.setattr(f"{module}.imagenet_wnids", lambda: ["n00", "n01", "n02", "n03"])
    imagenet_archives()
    prepare("archives", "folders")
    prepare("archives", "shards", "--shards")
    assert open_dataset("imagenet", "shards").summary() == open_dataset("imagenet", "folders").summary()


def test_the_last_shard_cannot_be_missing_or_unfinished(copies):
    last = Path("shards/imagenet1k-train-0002.tar")
    unfinished = last.rename(f"{last}.part")
    assert "0002.tar.part has no finished .tar" in refusal(train, *RUN, "dataset.root=shards")
    unfinished.unlink()
    assert "lists imagenet1k-train-0002.tar with 4 images, and it is missing" in refusal(
        train, *RUN, "dataset.root=shards"
    )


@pytest.mark.parametrize("shards", [[["a/0", "b/0"]], [["0"], ["0"]]])
def test_a_key_that_is_repeated_in_or_across_shards_is_refused(shards):
    labels = iter(b"01")
    for number, keys in enumerate(shards):
        with tarfile.open(f"imagenet1k-validation-0{number}.tar", "w") as archive:
            for key in keys:
                Path("member").write_bytes(bytes([next(labels)]))
                archive.add("member", f"{key}.cls")
                archive.add("member", f"{key}.jpg")
    with pytest.raises(ValueError, match=r"another file of that name|hold the same image, 0"):
        open_dataset("imagenet", ".")


def test_kaggles_table_as_a_spreadsheet_saves_it_and_with_a_repeated_row(copies):
    table, clean = Path("kaggle/LOC_val_solution.csv"), open_dataset("imagenet", "kaggle").summary()
    lines = table.read_text().splitlines()[1:]
    for separator in ";\t":
        cells = (separator.join(f'"{cell}"' for cell in [*line.split(","), ""]) for line in lines)
        table.write_text("\r\n".join(["sep=;", "Image ID;Prediction string;", *cells, ";;"]), "utf-8-sig")
        assert open_dataset("imagenet", "kaggle").summary() == clean
    table.write_text("\n".join([*lines, lines[0].replace(WNIDS[2], WNIDS[0])]))
    assert "more than one row for val_1" in refusal(train, *RUN, "dataset.root=kaggle")


def test_a_class_may_start_with_the_sign_of_a_comment():
    image_folder("root", 5, dict(zip(("#1 grade", "second", "third"), COLOURS.values(), strict=True)))
    Path("classes.txt").write_text("# kept\n#1 Grade\nsecond\n#third\n")
    Path("skip.txt").write_text("# bad\n#1 grade/0.png\n")
    lists = ("dataset.subset=classes.txt", "dataset.skip=skip.txt", "dataset.image_size=8")
    train(*RUN[:3], "dataset=folder", "dataset.root=root", *lists, "train.max_steps=1", "run_dir=run")
    assert (result("run")["data"]["classes"], result("run")["data"]["skipped"]) == (2, ["#1 grade/0.png"])


def test_imagenet_v2s_folders_are_class_numbers(copies):
    train(*RUN, "dataset.root=folders", "train.max_steps=1", "run_dir=run")
    for wnid, number in zip(WNIDS, (0, 151, 999), strict=True):
        shutil.copytree(f"folders/val/{wnid}", f"v2/{number}")
    command("eval_extrapolation", "checkpoint=run", "dataset.root=v2", "run_dir=out")
    assert rows("out/per_class.csv") == rows("run/per_class.csv")
    assert "incomplete" not in result("out")
