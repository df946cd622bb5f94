"""No score counts an image that the model, or a run that it started from, was trained on."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from localformer.classification import scoring as extrapolation
from localformer.classification import task as classification
from localformer.classification.task import Classification
from localformer.cli.settings import compose
from localformer.config.schema import EvaluationConfig, ValidationData
from localformer.data.selection import held_out_by_content
from localformer.errors import UserError
from localformer.evaluate import evaluate as run_evaluation
from localformer.reports.notes import shortfalls
from localformer.runs.folder import RunFolder
from localformer.segmentation import evaluation as scoring
from localformer.segmentation import task as segmentation
from localformer.train import train as run_training
from tests.segmentation.data import SETTINGS
from tests.support import (
    COLOURS,
    TINY,
    checkpoint,
    command,
    image_folder,
    open_dataset,
    refusal,
    result,
    rows,
    stop_at,
    train,
)

CLASSIFIER = (
    "model=vit_nano",
    *TINY,
    "dataset=folder",
    "dataset.image_size=8",
    "train.max_steps=2",
    "train.eval_every=2",
)
SEGMENTER = (
    *SETTINGS,
    "+model.extra.embed_dim=8",
    "head.channels=4",
    "head.auxiliary_channels=4",
    "train.max_steps=1",
)
PETS = (*CLASSIFIER, "dataset.root=pets")
ON_PURPOSE = "score_training_images=true"


def evaluate(run, root=None, **settings):
    """`localformer-eval` after Hydra, which would take most of these tests' time."""
    shutil.rmtree("scores", ignore_errors=True)
    dataset = ValidationData(root=root and str(Path(root).resolve()))
    run_evaluation(
        EvaluationConfig("extrapolation", run_dir="scores", checkpoint=str(run), dataset=dataset, **settings)
    )
    return result("scores")


def scored_names():
    return [row["image"] for row in rows("scores/per_image.csv")]


def add_images(folder, rng, count):
    """Noise, with a mask for each image if `folder` is one of a segmenter's images."""
    folder.mkdir(parents=True, exist_ok=True)
    for _ in range(count):
        path = folder / f"{rng.integers(10**9)}.png"
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
        add_mask(path)


def add_mask(image):
    if image.parent.name == "images":
        (masks := image.parent.with_name("masks")).mkdir(exist_ok=True)
        Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16) % 3).save(masks / image.name)


def change(folders, rng):
    """Remove, rename, copy and add images."""
    files = sorted(path for folder in folders for path in folder.iterdir())
    for number, index in enumerate(rng.permutation(len(files))[:9]):
        target = folders[rng.integers(len(folders))] / f"{rng.integers(10**9)}.png"
        if number % 3:  # a copy, or the first half of a renaming
            add_mask(shutil.copy(files[index], target))
        if number % 3 < 2:
            files[index].unlink()
    for folder in folders:
        add_images(folder, rng, 12 // len(folders))


def contents(images):
    return {images.content(index) for index in range(len(images))}


@pytest.fixture
def seen(monkeypatch):
    """The bytes of all images that were given to a training, and those of each score. No digest has a part in it."""
    trained, scores = set(), []

    def watch(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: note(*given) or original(*given))

    watch(Classification, "batches", lambda task, _: trained.update(contents(task.train.images)))
    watch(segmentation.Segmentation, "batches", lambda task, _: trained.update(contents(task.pairs.train)))
    for module in (classification, extrapolation):
        watch(module, "classify", lambda _, loader, *more: scores.append(contents(loader.images)))
    for module in (segmentation, scoring):
        watch(module, "count_areas", lambda _, view, pairs, *more: scores.append(contents(pairs)))
    return trained, scores


@pytest.mark.parametrize(
    ("seed", "entry", "words", "folders"),
    [
        (0, "train_cls", CLASSIFIER, ["cat", "dog"]),
        (1, "train_cls", CLASSIFIER, ["train/cat", "train/dog", "val/cat", "val/dog"]),
        (2, "train_seg", SEGMENTER, ["images"]),
    ],
)
def test_whatever_happens_to_the_files_no_scored_image_was_trained_on(seen, seed, entry, words, folders):
    (trained, scores), rng, root, start = seen, np.random.default_rng(seed), Path("data").resolve(), None
    config = compose(entry, [*words, "dataset.root=data"])
    for folder in folders:
        add_images(root / folder, rng, 12 // len(folders))
    for run in ("first", "second"):
        change([root / folder for folder in folders], rng)
        dataset = replace(config.dataset, root=str(root))
        run_training(replace(config, dataset=dataset, init=start, run_dir=run))
        change([root / folder for folder in folders], rng)
        evaluate(run)
        root = root.rename(root.with_name(f"moved after {run}"))
        evaluate(run, root)
        start = f"{run}/last.pt"
        if entry == "train_cls":  # the next run then knows the earlier images only by way of the export
            command("export", f"checkpoint={run}", f"out={run} export", "format=hub")
            evaluate(start := f"timm:local-dir:{run} export", root)
        assert len(scores) >= 3
        assert all(scored and scored.isdisjoint(trained) for scored in scores)
        if len(folders[0].split("/")) == 1:  # and no other image is left out
            assert (
                scores[-1] == {p.read_bytes() for each in folders for p in (root / each).iterdir()} - trained
            )
        scores.clear()


def test_the_score_says_so_where_the_training_images_are_not_known(capsys):
    image_folder("pets", 20)
    train(*PETS, "run_dir=run")
    command("export", "checkpoint=run", "out=export", "format=hub")
    assert "training_images_unknown" not in evaluate("timm:local-dir:export", "pets")["data"]
    assert "images of 8x8 pixels" in capsys.readouterr().out
    Path("export/training.json").unlink()  # as an earlier release wrote it
    train(*PETS, "init=timm:local-dir:export", "run_dir=tuned")
    for source in ("timm:local-dir:export", "tuned"):
        capsys.readouterr()
        assert evaluate(source, "pets")["data"]["training_images_unknown"]
        assert "so the score may include some" in capsys.readouterr().out


@pytest.mark.parametrize("hashed_whole", [200_000, 5])  # ImageNet is past that limit
def test_a_benchmarks_training_images_are_not_scored(monkeypatch, hashed_whole):
    monkeypatch.setattr("localformer.data.trained_on.SIZED_IN_FULL", hashed_whole)
    for split in ("train", "val"):
        image_folder(f"cifar/{split}")
    train(*CLASSIFIER, "dataset=cifar10_folder", "dataset.root=cifar", "run_dir=run")
    for named in ((), ("dataset=cifar10_folder",)):
        message = refusal(command, "eval_extrapolation", "checkpoint=run", *named, "dataset.root=cifar/train")
        assert "12 of the 12 images to score are training images" in message
    shutil.copytree("cifar/val", "mixed")
    shutil.copytree("cifar/train/red", "mixed/red/more")
    assert evaluate("run", "mixed")["data"]["training_images_left_out"] == 4
    assert evaluate("run")["cells"][0]["top1"] == result("run")["top1"]
    shutil.rmtree("cifar")
    assert evaluate("run", "mixed")["data"]["training_images_unknown"]


def test_every_byte_of_a_large_folder_of_the_users_counts(monkeypatch):
    for name, value in (("READ_IN_FULL", 4), ("SAMPLE", 1)):
        monkeypatch.setattr(f"localformer.data.images.{name}", value)
    for split in ("train", "val"):
        image_folder(f"pets/{split}")
    Image.new("RGB", (8, 8), "red").save("pets/train/red/z.bmp")
    train(*PETS, "run_dir=run")
    Image.new("RGB", (8, 8), "pink").save("pets/train/red/z.bmp")
    assert "data.files" in refusal(train, *PETS, "run_dir=run")


def test_identical_files_under_two_classes_are_named(capsys):
    image_folder("pets", 10)
    shutil.copy("pets/red/1.png", "pets/blue/mistake.png")
    train(*PETS, "run_dir=run")
    assert re.search(r"different classes.*\n.*blue/mistake.png and .*red/1.png", capsys.readouterr().out)


def test_copies_fall_on_one_side_and_added_images_move_none():
    rng = np.random.default_rng(0)
    digests, labels = rng.integers(-(2**63), 2**63, 5000), rng.integers(3, size=5000)
    held_out = held_out_by_content(digests, labels)
    assert held_out.mean() == pytest.approx(0.2, abs=0.02)
    assert (held_out_by_content(digests[:50], labels[:50]) == held_out[:50]).all()
    copied = held_out_by_content(np.tile(digests, 2), np.append(labels, labels[::-1]))
    assert (copied == np.tile(held_out, 2)).all()
    second = held_out_by_content(digests[~held_out], labels[~held_out], 0.1, second_draw=True)
    assert second.mean() == pytest.approx(0.1, abs=0.02)


def test_a_tiny_set_trains_on_each_class_and_holds_out_an_image():
    low, high = 2**20, 2**31
    assert held_out_by_content(np.array([low, high, high + 1]), np.array([0, 1, 1])).tolist() == [0, 1, 0]
    with pytest.raises(UserError, match="Add more images"):
        open_dataset("folder", image_folder("pets", 1))


def test_copies_in_val_are_left_out_and_counted_by_every_checkpoint(capsys):
    image_folder("pets/train")
    image_folder("pets/val", 2)
    for number in range(4):
        shutil.copy(f"pets/train/red/{number}.png", f"pets/val/red/copy {number}.png")
    words = (*PETS, "train.ema=0.5", "train.keep_best=true", "run_dir=run")
    train(*words)
    assert len(checkpoint("run")["trained_on"]) == 12
    assert (result("run")["num_images"], result("run")["data"]["training_images_left_out"]) == (6, 4)
    assert "trained_on" not in result("run")
    assert "Left out of the score: 4 image(s)" in capsys.readouterr().out
    for name in ("best.pt", "ema.pt"):
        found = evaluate(shutil.copy(f"run/{name}", "."))
        assert (found["cells"][0]["num_images"], found["data"]["training_images_left_out"]) == (6, 4)


def test_training_images_are_scored_only_on_purpose_and_then_labelled(capsys):
    shutil.copytree(image_folder("pets/train"), "pets/val")
    train(*PETS, ON_PURPOSE, "run_dir=run")
    assert "12 of the 12 images" in refusal(command, "eval_extrapolation", "checkpoint=run")
    capsys.readouterr()
    assert evaluate("run", score_training_images=True)["data"]["training_images_scored"] == 12
    [label] = shortfalls(RunFolder(Path(name)).read_result() for name in ("run", "scores"))
    assert label.startswith("Not a held-out score: it includes 12 image(s)")
    assert label in capsys.readouterr().out


def test_a_run_resumes_without_a_held_out_image_and_a_training_image():
    data = open_dataset("folder", image_folder("pets", 10))
    stop_at(1, *PETS, "run_dir=run")
    data.val.path(0).unlink()
    data.train.path(0).write_text("damaged")
    Path("skip.txt").write_text(f"{data.val.name(0)}\n{data.train.name(0)}\n")
    train(*PETS, "dataset.skip=skip.txt", "run_dir=run")
    assert result("run")["num_images"] == len(data.val) - 1


def as_format_3(run):
    """Take from a run with dataset.split=name what format 3 did not store."""

    def earlier(content, settings):
        del settings["dataset"]["split"], settings["score_training_images"]
        content.pop("trained_on", None)
        return content | {"format_version": 3, "first_format": 3}

    content = checkpoint(run)
    torch.save(earlier(content, content["config"]), f"{run}/last.pt")
    content = yaml.safe_load(Path(run, "config.yaml").read_text())
    Path(run, "config.yaml").write_text(yaml.safe_dump(earlier(content, content)))
    if Path(run, "result.json").exists():
        content = result(run)
        Path(run, "result.json").write_text(json.dumps(earlier(content, content["config"])))
    for path in (*Path(run).glob("step-*.pt"), Path(run, "code.json"), Path(run, "image_digests.json")):
        path.unlink(missing_ok=True)


def test_a_stored_classifier_keeps_its_split_and_is_refused_once_its_data_has_changed(capsys):
    held_out = [f"{name}/{number}.png" for name in sorted(COLOURS) for number in (7, 8)]  # as format 3 chose
    image_folder("pets", 10)
    stop_at(1, *PETS, "dataset.split=name", "run_dir=old")
    as_format_3("old")
    shutil.copytree("old", "resumed")
    config = compose("train_cls", [*PETS, "run_dir=resumed"])
    run_training(config)
    run_training(config)
    assert "already done" in capsys.readouterr().out
    run_training(replace(config, continue_from="old/last.pt", run_dir="longer"))
    run_training(replace(config, init="old/last.pt", run_dir="tuned"))
    assert np.isin(checkpoint("resumed")["trained_on"], checkpoint("tuned")["trained_on"]).all()
    for run in ("old", "resumed", "longer"):
        evaluate(run)
        assert scored_names() == held_out
    Path("pets").rename("moved")
    evaluate("old", "moved")
    assert scored_names() == held_out

    Path("moved").rename("pets")
    add_images(Path("pets/red"), np.random.default_rng(0), 1)
    with pytest.raises(UserError, match="no longer holds its data unchanged"):
        evaluate("old")
    with pytest.raises(UserError, match="no longer holds its data unchanged"):
        run_training(replace(config, init="old/last.pt", run_dir="new"))
    assert evaluate("old", score_training_images=True)["data"]["training_images_scored"] == "unknown"


def test_a_stored_segmenter_that_pooled_trainset_and_testset_keeps_its_split(seen, capsys):
    trained, scores = seen
    for folder in ("trainset", "testset"):
        add_images(Path("data", folder, "images"), np.random.default_rng(len(folder)), 5)
    words = [*SEGMENTER, "dataset.root=data", "run_dir=old"]
    run_training(compose("train_seg", [*words, "dataset.split=name"]))
    as_format_3("old")
    run_training(compose("train_seg", words))
    assert "already done" in capsys.readouterr().out
    evaluate("old")
    held_out = (25196870, 896586730)  # as format 3 chose
    assert scores[-1] == {Path(f"data/testset/images/{name}.png").read_bytes() for name in held_out}
    assert len(trained - scores[-1]) == 8
