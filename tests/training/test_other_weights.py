"""`train.ema`, `train.keep_best` and `continue_from`, in both tasks."""

import shutil
from pathlib import Path

import torch

import localformer
from localformer.classification.task import Classification
from localformer.training.learner import Learner
from tests.support import (
    DIGITS,
    TINY,
    assert_same_weights,
    checkpoint,
    command,
    metrics,
    refusal,
    result,
    stop_at,
    table,
    train,
)

RUN = (
    *DIGITS,
    *TINY,
    "train.max_steps=6",
    "train.eval_every=2",
    "train.warmup_epochs=0",
    "optimizer.lr=0.02",
)
SCENES = (
    *("model=vit_nano", "dataset=digit_scenes", "+model.extra.embed_dim=8"),
    *("head.channels=4", "head.auxiliary_channels=4"),
)


def weights(path):
    return torch.load(path)["model"]


def test_the_average_follows_its_formula_and_is_scored_stored_and_resumed(monkeypatch):
    update, average = Learner.update, []

    def followed(learner, *arguments):
        average[:] = average or [learner.model.head.weight.detach().clone()]
        loss = update(learner, *arguments)
        average[0] = 0.8 * average[0] + 0.2 * learner.model.head.weight.detach()
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", followed)
        train(*RUN, "train.ema=0.8", "run_dir=whole")
    torch.testing.assert_close(localformer.load("whole/ema.pt").head.weight.detach(), average[0])
    assert torch.equal(localformer.load("whole").head.weight, checkpoint("whole")["model"]["head.weight"])
    command("eval_extrapolation", "checkpoint=whole/ema.pt", "run_dir=scored")
    assert result("scored")["cells"][0]["top5"] == result("whole")["ema_top5"] != result("whole")["top5"]
    command("export", "checkpoint=whole/ema.pt", "out=hub", "format=hub")
    assert f"top-5 {result('whole')['ema_top5']:.2f}" in Path("hub/README.md").read_text()

    stop_at(3, *RUN, "train.ema=0.8", "run_dir=cut")
    train(*RUN, "train.ema=0.8", "run_dir=cut")
    torch.testing.assert_close(weights("cut/ema.pt"), weights("whole/ema.pt"), atol=0, rtol=0)
    assert metrics("cut") == metrics("whole")


def test_the_best_weights_outlast_a_resume_into_worse_epochs(monkeypatch, capsys):
    evaluate, scores = Classification.evaluate, iter([30, 28, 26])
    monkeypatch.setattr(Classification, "evaluate", lambda *given: evaluate(*given) | {"top1": next(scores)})
    stop_at(3, *RUN, "train.keep_best=true", "run_dir=run")
    train(*RUN, "train.keep_best=true", "run_dir=run")
    assert result("run")["top1"] == 26
    assert result("run")["best"] == {"step": 2, "num_images": 360, "top1": 30, "chosen_on": "validation"}
    assert "top-1 30.00 on 360 images, chosen on validation" in capsys.readouterr().out
    monkeypatch.setattr(Classification, "evaluate", evaluate)
    stop_at(2, *RUN, "run_dir=early")
    torch.testing.assert_close(weights("run/best.pt"), weights("early/last.pt"), atol=0, rtol=0)


def test_a_continued_run_goes_on_as_if_it_had_never_ended_and_is_not_pooled():
    constant = (*RUN, "optimizer.min_lr=0.02")  # so that the length does not change the first steps
    train(*constant, "train.max_steps=3", "run_dir=short")
    before = {path: path.read_bytes() for path in Path("short").iterdir()}
    train(*constant, "run_dir=runs/straight")
    train("continue_from=short", "train.max_steps=6", "run_dir=runs/continued")
    assert_same_weights("runs/continued", "runs/straight")
    assert before == {path: path.read_bytes() for path in Path("short").iterdir()}
    command("compare", "runs")
    assert [
        line["n"] for (*_, column), line in table("runs/comparison.csv").items() if column == "top-1"
    ] == ["1", "1"]

    assert "continue_from=" in refusal(train, *constant, "run_dir=short")
    assert "3 steps already" in refusal(train, "continue_from=short")
    assert "batch_size: 64 there, 32 here" in refusal(train, "continue_from=short", "train.batch_size=32")
    longer = (*constant, "continue_from=short", "run_dir=cut")
    stop_at(1, *longer)
    by_its_settings = ("continue_from=short", "train.max_steps=6", "runs_dir=elsewhere")
    stop_at(1, *by_its_settings, "optimizer.lr=0.03")
    stop_at(1, *by_its_settings)
    shutil.rmtree("short")
    train(*longer)
    assert_same_weights("cut", "runs/straight")
    train(*by_its_settings)
    [finished] = Path("elsewhere").glob("*/*/result.json")
    assert_same_weights(finished.parent, "runs/straight")


def test_segmentation_has_all_three():
    command(
        "train_seg", *SCENES, "train.max_steps=2", "train.ema=0.5", "train.keep_best=true", "run_dir=short"
    )
    command("train_seg", "continue_from=short", "train.max_steps=4", "run_dir=longer")
    found = result("longer")
    assert (found["step"], found["best"]["miou"]) == (
        4,
        max(line.get("miou", 0) for line in metrics("longer")),
    )
    averaged = localformer.load("longer/ema.pt").decode_head.conv_seg.weight
    assert torch.equal(averaged, checkpoint("longer")["ema"]["decode_head.conv_seg.weight"])
    assert found["ema_miou"] == torch.load("longer/ema.pt")["scores"]["miou"]
