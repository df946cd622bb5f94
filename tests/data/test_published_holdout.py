"""A published dataset's held-out images are not scored if an earlier run of the chain trained on them."""

import json
from pathlib import Path

import pytest

from localformer.data.folders import imagenet100_wnids
from tests.support import DIGITS, TINY, command, cut_down_cifar, image_folder, refusal, result, train

STEP = (*TINY, "train.max_steps=1", "train.fit_head=false")
RUN = (*DIGITS, *STEP)
LEAK = "are training images of this model or of a run that it started from"


def test_through_init_continue_from_and_an_export():
    train(*RUN, "run_dir=first")
    train("continue_from=first", "train.max_steps=2", "run_dir=longer")
    own = ("dataset=folder", f"dataset.root={image_folder('images', 8)}", "dataset.image_size=8")
    train(DIGITS[0], *STEP, *own, "init=longer", "run_dir=between")
    command("export", "checkpoint=between", "out=export", "format=hub")
    for source in ("first", "longer", "between", "timm:local-dir:export"):
        assert LEAK in refusal(train, *RUN, f"init={source}", "dataset.holdout=0.2", "run_dir=leak")
    train(*RUN, "init=first", "run_dir=on the test set")
    assert result("on the test set")["num_images"] == 360
    train(*RUN, "init=first", "dataset.holdout=0.2", "score_training_images=true", "run_dir=on purpose")
    assert result("on purpose")["data"]["training_images_scored"] == result("on purpose")["num_images"]


def test_only_the_images_that_were_trained_on_are_left_out():
    for name, share in (("tenth", 0.1), ("fifth", 0.2)):
        train(*RUN, f"dataset.holdout={share}", f"run_dir={name}")
    tenth, fifth = (result(name)["num_images"] for name in ("tenth", "fifth"))
    for source, share, scored in (("fifth", 0.2, fifth), ("fifth", 0.1, tenth), ("tenth", 0.2, tenth)):
        train(*RUN, f"init={source}", f"dataset.holdout={share}", f"run_dir={source}{share}")
        assert result(f"{source}{share}")["num_images"] == scored
    assert result("tenth0.2")["data"]["training_images_left_out"] == fifth - tenth
    train(*RUN, "dataset.subset_classes=[0,1]", "run_dir=two classes")
    train(*RUN, "init=two classes", "dataset.holdout=0.2", "run_dir=all classes")
    assert 0.7 * fifth < result("all classes")["num_images"] < 0.9 * fifth


def test_an_earlier_export_that_names_no_images_is_marked():
    train(*RUN, "run_dir=first")
    command("export", "checkpoint=first", "out=export", "format=hub")
    Path("export/training.json").write_text(json.dumps({"trained_on": "", "trained_on_unknown": False}))
    train(*RUN, "init=timm:local-dir:export", "dataset.holdout=0.2", "run_dir=run")
    assert result("run")["data"]["training_images_unknown"]


@pytest.mark.parametrize(
    ("first", "second"),
    [("cifar10_folder", "cifar10_folder"), ("cifar10", "cifar10_folder"), ("imagenet", "imagenet100")],
)
def test_files_and_other_copies_of_the_same_images(first, second):
    cut_down_cifar("data/cifar10")
    wnids = dict.fromkeys(imagenet100_wnids() if first == "imagenet" else "ab", (90, 90, 90))
    for split in ("train", "val"):
        image_folder(Path("data", "imagenet" if first == "imagenet" else "cifar10-jpeg", split), 2, wnids)
    words = (DIGITS[0], *STEP, "dataset.image_size=8", "train.batch_size=4")
    train(*words, f"dataset={first}", "run_dir=first")
    assert LEAK in refusal(train, *words, f"dataset={second}", "init=first", "dataset.holdout=0.5")


def test_segmentation():
    words = (DIGITS[0], "dataset=digit_scenes", "+model.extra.embed_dim=8", "train.max_steps=1")
    command("train_seg", *words, "run_dir=first")
    assert LEAK in refusal(command, "train_seg", *words, "init=first", "dataset.holdout=0.2")
