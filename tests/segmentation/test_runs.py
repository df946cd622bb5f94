"""train_seg.py, and using what it trained."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import localformer
from localformer.cli.settings import compose
from localformer.data.loader import in_workers
from localformer.data.sampling import evaluation_batches
from localformer.runs.finding import run_path
from localformer.segmentation.task import Segmentation
from localformer.tools.segmenter_export import segmenter_graph
from localformer.weights.rebuilding import read_saved
from tests.segmentation.data import COLOURED, SETTINGS, colour_tiles, pair_folder, train_seg
from tests.support import (
    COLOURS,
    REPO,
    assert_same_weights,
    checkpoint,
    command,
    manuals_script,
    metrics,
    on_hub,
    refusal,
    result,
    rows,
    script,
    started,
    unpack,
    wait_until,
    write_result,
)

RUN = (
    "model=localformer_nano",
    "dataset=digit_scenes",
    "train.batch_size=4",
    "train.max_steps=16",
    "head.channels=8",
    "head.auxiliary_channels=8",
    "+model.extra.embed_dim=16",
)
RANDOM = ("augment.flip=true", "augment.photometric=true", "augment.ratio=[0.7,1.5]", "model.drop_path=0.1")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    """A run on scenes of three colours, and those scenes."""
    folder = tmp_path_factory.mktemp("segmenter")
    root = pair_folder(folder / "scenes")
    train_seg(*SETTINGS, f"dataset.root={root}", "train.max_steps=30", f"run_dir={folder / 'run'}")
    return folder / "run", root


def test_the_reported_miou_is_that_of_the_saved_masks(segmenter):
    run, root = segmenter
    command("predict", f"checkpoint={run}", f"images={root}/images/validation", "out=out")
    truth, guess = (
        np.concatenate([np.ravel(Image.open(path)) for path in sorted(folder.iterdir())])
        for folder in (root / "annotations/validation", Path("out/masks"))
    )
    ious = 100 * jaccard_score(truth[truth != 255], guess[truth != 255], average=None)
    assert result(run)["miou"] == pytest.approx(ious.mean(), abs=1e-3)
    assert [float(line["iou"]) for line in rows(run / "per_class.csv")] == pytest.approx(ious, abs=1e-3)
    assert result(run)["miou"] > 60
    assert len(list(Path("out/overlays").iterdir())) == 3


def test_sliding_windows_count_the_same_pixels(segmenter):
    run, root = segmenter
    places = (f"images={root}/images/validation", f"masks={root}/annotations/validation", "out=out")
    command("predict", f"checkpoint={run}", *places, "test.mode=slide", "test.stride=8")
    slid, whole = rows("out/per_class.csv"), rows(run / "per_class.csv")
    assert [line["pixels"] for line in slid] == [line["pixels"] for line in whole]
    assert slid != whole
    assert min(float(line["iou"]) for line in slid) > 50


def test_an_evaluation_gives_the_scores_of_a_prediction(segmenter):
    run, root = segmenter
    for kind, name in (("images", "images"), ("annotations", "masks")):
        shutil.copytree(root / kind / "validation", Path("more", name))
    words = (f"checkpoint={run}", "test.mode=slide")
    command("predict", *words, "images=more/images", "masks=more/masks", "out=out")
    command("eval_extrapolation", *words, "dataset.root=more", "run_dir=scores")
    assert rows("scores/per_class.csv") == rows("out/per_class.csv")
    Path("more/images/0.jpg").unlink()
    assert "scores of other images" in refusal(
        command, "eval_extrapolation", *words, "dataset.root=more", "run_dir=scores"
    )


def test_a_prediction_writes_every_mask_and_scores_the_unseen_ones(segmenter, capsys):
    run, root = segmenter
    words = ("predict", f"checkpoint={run}", f"images={root}/images", f"masks={root}/annotations", "out=out")
    command(*words)
    assert rows("out/per_class.csv") == rows(run / "per_class.csv")
    assert len(list(Path("out/masks").glob("*/*"))) == 11
    assert "Left out of the score: 8 image(s)" in capsys.readouterr().out
    command(*words, "score_training_images=true")
    pixels = sum(int(line["pixels"]) for line in rows("out/per_class_with_training_images.csv"))
    assert pixels == sum((np.asarray(Image.open(path)) != 255).sum() for path in root.glob("annotations/*/*"))


def test_colour_masks_without_splits_train_and_are_scored_and_predicted_alike():
    colour_tiles(Path("tiles"))
    train_seg(*SETTINGS, *COLOURED, "dataset.root=tiles", "train.max_steps=2", "run_dir=run")
    for _ in range(2):
        command("eval_extrapolation", "checkpoint=run", "run_dir=scores")
    assert result("scores")["cells"][0].items() <= result("run").items()
    assert "Drop sizes" in refusal(command, "eval_extrapolation", "checkpoint=run", "sizes=32")

    command("predict", "checkpoint=run", "images=tiles/Tile 1/images", "out=out")
    model, image = localformer.load("run"), Image.open("tiles/Tile 1/images/0.jpg")
    labels = model.segment(image)
    assert (model.classes, labels.shape) == (["#C81E1E", "#1EC81E", "#1E1EC8"], (image.height, image.width))
    np.testing.assert_array_equal(
        Image.open("out/masks/0.png").convert("RGB"), np.uint8(list(COLOURS.values()))[labels]
    )


def test_a_prediction_replaces_no_true_mask_and_no_file_of_a_run_or_a_user(segmenter):
    run, root = segmenter
    words = ("predict", f"checkpoint={run}", f"images={root}/images/validation")
    command(*words, "out=out")
    assert "true masks" in refusal(command, *words, "out=out", "masks=out/masks")
    assert "not from localformer-predict" in refusal(command, *words, f"out={run}", "masks=out/masks")
    shutil.copy(root / "annotations/validation/0.png", "out/masks/1.png")  # as after a correction by hand
    assert "out/masks/1.png is not from" in refusal(command, *words, "out=out")


def test_a_second_prediction_leaves_nothing_of_the_first(segmenter):
    run, root = segmenter
    words = ("predict", f"checkpoint={run}", "out=out")
    command(*words, f"images={root}/images/validation", f"masks={root}/annotations/validation")
    Path("out/notes.txt").write_text("mine")
    command(*words, f"images={root}/images/validation/1.jpg")
    left = {str(path) for path in Path("out").rglob("[!.]*.*")}
    assert left == {"out/masks/1.png", "out/overlays/1.jpg", "out/legend.csv", "out/notes.txt"}


def test_the_manuals_script_gives_the_runs_masks_at_any_shape(segmenter):
    pytest.importorskip("onnxruntime")
    run, root = segmenter
    assert "format=onnx" in refusal(command, "export", f"checkpoint={run}", "out=out", "format=hub")
    command("export", f"checkpoint={run}", "out=aerial.onnx", "format=onnx")
    model = localformer.load(run)
    for size in [(36, 22), (30, 30), (25, 61), (300, 20)]:
        Image.open(root / "images/validation/0.jpg").resize(size).save("image.jpg")
        found = manuals_script("segmentation.md")
        assert (found["mask"] == model.segment(Image.open("image.jpg"))).mean() >= 0.999
    with pytest.raises(Exception, match="ONNXRuntimeError"):  # a size that no resized image has
        found["session"].run(None, {"images": np.zeros((1, 3, 24, 24), np.float32)})


@torch.no_grad()
def test_a_run_that_was_scored_by_sliding_window_is_exported_so_or_refused(segmenter):
    slid = result(segmenter[0])
    slid["config"]["test"]["mode"] = "slide"
    write_result(shutil.copytree(segmenter[0], "run"), slid)
    assert "test.mode=slide" in refusal(command, "export", "checkpoint=run", "out=a.onnx", "format=onnx")
    sliding, whole = localformer.load("run"), localformer.load(segmenter[0])
    for size in ([16, 36], [64, 10]):
        graph = segmenter_graph(read_saved("run"), size)[1]
        images = torch.randn(2, 3, *graph.traced)
        torch.testing.assert_close(graph.module(images), sliding(images), atol=1e-4, rtol=0)
        assert not torch.allclose(graph.module(images), whole(images), atol=1e-2)


def test_a_model_with_windows_needs_the_one_size_to_export_for(segmenter):
    saved = read_saved(segmenter[0])
    saved = replace(saved, architecture=saved.architecture.changed(window=8))
    with pytest.raises(ValueError, match="image_size="):
        segmenter_graph(saved, None)
    model, graph = segmenter_graph(saved, [20, 30])
    assert (graph.traced, graph.grids) == (model.preprocess(Image.new("RGB", (30, 20))).shape[1:], ())


def test_figure7_takes_segmenters_only(segmenter, trained):
    run, root = segmenter
    script("analysis/segmentations.py", run, f"--images={root}/images/validation")
    assert np.asarray(Image.open("results/figures/figure7.png")).std() > 10
    assert "needs a segmentation" in refusal(
        script, "analysis/segmentations.py", trained, f"--images={root}/images/validation"
    )


def test_a_killed_run_resumes_exactly():
    run = (*RUN, *RANDOM, "train.checkpoint_every=3", "train.log_every=2")
    with started(*run, "run_dir=cut", entry="train_seg.py"):
        wait_until(Path("cut/last.pt").exists)
    assert checkpoint("cut")["step"] < 16
    train_seg(*run, "run_dir=cut", "train.workers=1")
    train_seg(*run, "run_dir=whole")
    assert_same_weights("cut", "whole")
    assert metrics("cut") == metrics("whole")


def test_two_ranks_hold_the_same_weights_and_count_as_one(monkeypatch):
    monkeypatch.setattr(Segmentation, "evaluate", Segmentation.evaluate)  # so that it is put back
    train_seg(*RUN, f"imports=[{REPO}/tests/segmentation/witness.py]", "train.devices=2", "run_dir=two")
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)
    Path("one").mkdir()
    state = checkpoint("two")
    state["config"]["train"]["devices"] = None  # as when a requeued job finds another number of GPUs
    torch.save(state, "one/last.pt")
    train_seg(*RUN, "run_dir=one")  # with no step left, this only evaluates
    assert [result(run)["hardware"]["ranks"] for run in ("one", "two")] == [1, 2]
    assert result("one")["num_pixels"] == result("two")["num_pixels"] == 33 * 32 * 48
    assert result("one")["class_iou"] == pytest.approx(result("two")["class_iou"], abs=0.02)


def test_a_crop_with_every_pixel_ignored_gives_a_finite_loss():
    root = pair_folder(Path("scenes"))
    for path in (root / "annotations/training").iterdir():
        Image.new("L", Image.open(path).size, 255).save(path)
    train_seg(*SETTINGS, "dataset.root=scenes", "train.max_steps=2", "run_dir=run")
    assert metrics("run")[0]["loss"] == 0


def test_s14_from_dinov2_trains_and_evaluates_on_ade20k(tmp_path):
    root = unpack("ade20k-sample.tar", tmp_path) / "ade20k-sample"
    for kind in ("images", "annotations"):
        (root / kind / "training").symlink_to("validation")
    small = ("dataset.image_size=112", "dataset.scale=[448,112]", "train.batch_size=2", "train.max_steps=2")
    small += ("head.channels=8", "head.auxiliary_channels=8")
    source = f"init=hf:{on_hub('facebook/dinov2-small')}"
    train_seg("model=localformer_s14", source, f"dataset.root={root}", *small, "run_dir=run")
    labelled = sum(np.count_nonzero(Image.open(path)) for path in (root / "annotations/validation").iterdir())
    assert (result("run")["num_images"], result("run")["num_pixels"]) == (3, labelled)
    assert checkpoint("run")["model"]["backbone.vit.aggregator.norm.weight"].any()  # it starts at zero


def test_the_pass_names_a_run_and_a_new_test_mode_only_scores_it_again(capsys):
    words = (
        *SETTINGS,
        f"dataset.root={pair_folder(Path('data'))}",
        "train.max_steps=2",
        "dataset.image_size=[16,24]",
        "model.window=8",
    )
    assert run_path(compose("train_seg", words)) != run_path(
        compose("train_seg", [*words, "train.micro_batch_size=2"])
    )
    train_seg(*words)
    (run,) = Path("runs/seg_folder").iterdir()
    whole, weights = result(run), (run / "last.pt").read_bytes()
    train_seg(*words, "test.mode=slide")
    assert (result(run)["config"]["test"]["mode"], result(run)["norm_batches"]) == ("slide", [4])
    assert result(run)["class_iou"] != whole["class_iou"]
    assert (run / "last.pt").read_bytes() == weights
    capsys.readouterr()
    train_seg(*words)
    assert f"already done: mIoU {whole['miou']:.2f}" in capsys.readouterr().out
    command("eval_extrapolation", f"checkpoint={run}", "run_dir=scores")
    assert result("scores")["cells"][0]["class_iou"] == result(run)["class_iou"]
    assert localformer.load(run).test_cfg.mode == "slide"


def test_loader_workers_have_no_opencv_threads():
    found = in_workers(lambda _: cv2.getNumThreads(), evaluation_batches(1, 1), 1, torch.device("cpu"))
    assert [threads for _, threads in found] == [1]
