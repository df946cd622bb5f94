import io
import os
import pickle
import shutil
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from localformer.errors import UserError
from tests.support import COLOURS, image_folder, open_dataset, refusal, script, train


def split_folder():
    image_folder("root/train")
    return image_folder("root/val", 2).parent


def test_labels_come_from_train_when_val_lacks_a_class():
    shutil.rmtree(split_folder() / "val/blue")
    data = open_dataset("imagenet", "root")
    assert data.classes == ["blue", "green", "red"]
    assert data.val.labels.tolist() == [1, 1, 2, 2]


def test_a_class_that_only_val_has_is_named():
    (split_folder() / "val/blue").rename("root/val/bleu")
    with pytest.raises(UserError, match=r"val/bleu.*Did you mean blue"):
        open_dataset("folder", "root")


def test_stray_files_change_nothing():
    clean = open_dataset("folder", split_folder()).summary()
    for stray in ("train/.ipynb_checkpoints", "train/red/.ipynb_checkpoints", "train/__MACOSX", "val/@eaDir"):
        image_folder(f"root/{stray}", 1)
    for stray in ("train/.DS_Store", "train/red/Thumbs.db", "train/red/._0.png", "val/red/notes.txt"):
        Path("root", stray).write_text("x")
    assert open_dataset("folder", "root").summary() == clean


def test_case_spaces_and_accents_do_not_split_a_class():
    image_folder("my pics/Train", classes={"Café": (0, 0, 0), "tea": (9, 9, 9)})
    image_folder(
        "my pics/Validation", 1, {unicodedata.normalize("NFD", "café "): (0, 0, 0), "TEA": (9, 9, 9)}
    )
    data = open_dataset("folder", "my pics")
    assert (data.classes, data.val.labels.tolist()) == (["Café", "tea"], [0, 1])


def test_an_unsplit_folder_holds_out_the_same_images_under_any_names():
    data = open_dataset("folder", image_folder("root", 10))
    assert (len(data.val), len({*data.train.names, *data.val.names})) == (4, 30)
    held_out = {data.val.content(index) for index in range(4)}
    for path in list(Path("root").glob("*/*")):
        path.rename(path.with_name(f"renamed {path.name}"))
    val = open_dataset("folder", "root").val
    assert {val.content(index) for index in range(len(val))} == held_out


def test_a_broken_image_stops_a_small_folder_before_training():
    (split_folder() / "val/red/0.png").write_bytes(b"")
    assert "val/red/0.png" in refusal(train, "model=vit_nano", "dataset=folder", "dataset.root=root")
    assert not Path("runs").exists()


def test_missing_imagenet_says_where_how_and_what_else(monkeypatch):
    monkeypatch.setenv("LOCALFORMER_DATA", "elsewhere")
    message = refusal(train, "model=localformer_b16", "flatten=hilbert")
    for part in (str(Path("elsewhere/imagenet").resolve()), "scripts/prepare_imagenet.py", "dataset=digits"):
        assert part in message


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(path).read_bytes()


def imagenet_archives():
    """The three archives in the official formats. ILSVRC's class numbers are not in WNID order."""
    wnids = {"n03": "red", "n01": "green", "n02": "blue"}
    images = {wnid: (image_folder("source") / name / "0.png").read_bytes() for wnid, name in wnids.items()}
    Path("archives").mkdir()
    classes = {f"{w}.tar": write_tar("one.tar", {f"{w}_{i}.JPEG": images[w] for i in (1, 2)}) for w in wnids}
    write_tar("archives/ILSVRC2012_img_train.tar", classes)
    val = {f"ILSVRC2012_val_{i:08}.JPEG": images[w] for i, w in [(3, "n01"), (1, "n02"), (2, "n03")]}
    write_tar("archives/ILSVRC2012_img_val.tar", val)
    synsets = np.array(list(enumerate(wnids, 1)), dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat("meta.mat", {"synsets": synsets})
    devkit = {
        "ILSVRC2012_devkit_t12/data/meta.mat": Path("meta.mat").read_bytes(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": b"3\n1\n2\n",
    }
    write_tar("archives/ILSVRC2012_devkit_t12.tar.gz", devkit, "w:gz")


def test_a_flat_val_is_refused_and_the_named_command_repairs_it():
    imagenet_archives()
    with tarfile.open("archives/ILSVRC2012_img_val.tar") as archive:
        archive.extractall("root/val", filter="data")
    with pytest.raises(UserError, match=r"(?s)no class folders.*prepare_imagenet.py"):
        open_dataset("imagenet", "root")
    for _ in range(2):
        script("scripts/prepare_imagenet.py", "archives", "root")
    data = open_dataset("imagenet", "root")
    assert (len(data.train), sorted(p.name for p in Path("root/val").iterdir())) == (6, ["n01", "n02", "n03"])
    for images in (data.train, data.val):
        for i, label in enumerate(images.labels):
            colour = COLOURS[["green", "blue", "red"][label]]
            assert np.asarray(images.image(i)).mean((0, 1)) == pytest.approx(colour, abs=8)


def test_a_cut_archive_is_named():
    imagenet_archives()
    os.truncate("archives/ILSVRC2012_img_train.tar", 12000)
    assert "img_train.tar is damaged" in refusal(script, "scripts/prepare_imagenet.py", "archives", "root")
    assert [p.name for p in Path("root/train").glob("[!.]*")] == ["n03"]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_in_its_official_formats(name, binary):
    rows = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    ten = name == "cifar10"
    folder = Path(
        "root",
        [["cifar-100-python", "cifar-100-binary"], ["cifar-10-batches-py", "cifar-10-batches-bin"]][ten][
            binary
        ],
    )
    folder.mkdir(parents=True)
    for batch in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"] if ten else ["train", "test"]:
        if binary:
            np.hstack([np.uint8([[1], [0]] if ten else [[7, 1], [7, 0]]), rows]).tofile(
                folder / f"{batch}.bin"
            )
        else:
            (folder / batch).write_bytes(
                pickle.dumps({"data": rows, "labels" if ten else "fine_labels": [1, 0]}, 2)
            )
    if binary:
        (folder / ("batches.meta.txt" if ten else "fine_label_names.txt")).write_text("ant\nbee\n\n")
    else:
        names = {"label_names" if ten else "fine_label_names": ["ant", "bee"]}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(names, 2))
    data = open_dataset(name, "root")
    assert (len(data.train), data.val.labels.tolist(), data.classes) == (
        10 if ten else 2,
        [1, 0],
        ["ant", "bee"],
    )
    assert data.val.image(1).getpixel((3, 2)) == tuple(rows[1, 2 * 32 + 3 :: 1024])


def test_a_cifar_batch_cannot_run_code():
    Path("root").mkdir()
    Path("root/batches.meta").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    with pytest.raises(UserError, match=r"batches\.meta"):
        open_dataset("cifar10", "root")
    assert not Path("ran").exists()
