"""A run that diverges or collapses goes on by the command that its error prints."""

import re
import shlex
from pathlib import Path

import pytest
import torch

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
    tables,
    train,
    written,
)

SHORT = (*DIGITS, *TINY, "train.max_steps=10", "train.checkpoint_every=2")
LEARNING = ("train.max_steps=66", "train.checkpoint_every=5", "train.eval_every=11", "train.log_every=5")


def follow(message):
    [line] = re.findall(r"localformer-train-cls (.*)", message)
    train(*shlex.split(line))


def earlier(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in Path(run).glob("step-*.pt"))


@pytest.mark.parametrize("more", [(), ("train.precision=fp16",), ("optimizer.clip_norm=1e-6",)])
def test_the_logged_norm_is_that_of_the_whole_gradient_before_clipping(monkeypatch, more):
    step, norms = torch.amp.GradScaler.step, []

    def measured(scaler, optimizer):
        grads = [each.grad.flatten() for group in optimizer.param_groups for each in group["params"]]
        norms.append(float(torch.cat(grads).norm()))
        return step(scaler, optimizer)

    one = (*DIGITS, *TINY, "train.max_steps=1")
    with monkeypatch.context() as patch:
        patch.setattr(torch.amp.GradScaler, "step", measured)
        train(*one, "run_dir=plain")
    train(*one, *more, "train.micro_batch_size=16", "run_dir=run")
    assert metrics("run")[0]["grad_norm"] == pytest.approx(norms[0], rel=0.01)


def test_earlier_checkpoints_are_spread_over_the_run_and_go_once_it_has_finished_well():
    stop_at(9, *SHORT, "run_dir=run")
    assert earlier("run") == [0, 2, 4, 6, 8]
    for start in ("run", "run/step-0.pt", "run/step-4.pt"):
        train(f"continue_from={start}", f"run_dir=from{start[3:].replace('/', '')}")
    assert "That run has last.pt, previous.pt, step-" in refusal(train, "continue_from=run/step-5.pt")
    train(*SHORT, "run_dir=run")
    assert sorted(path.name for path in Path("run").glob("*.pt")) == ["last.pt"]
    for other in Path().glob("from*"):
        assert_same_weights(other, "run")


@pytest.mark.parametrize(
    "words",
    [
        ("optimizer.lr=1e30", "run_dir=my run"),
        ("optimizer.lr=1e30", "optimizer.min_lr=1e29", "train.checkpoint_every=1", "train.eval_every=1"),
        ("optimizer=sgd", "optimizer.lr=1e9", "optimizer.clip_norm=null", "train.precision=fp16"),
        ("optimizer.lr=1e30", "train.keep_checkpoints=0", "train.checkpoint_every=99", "runs_dir=é, b"),
    ],
)
def test_a_run_that_diverges_finishes_by_the_command_in_its_error(words):
    follow(refusal(train, *SHORT, *words))
    [run] = (path.parent for path in Path().rglob("result.json"))
    assert result(run)["step"] == 10
    assert result(run)["precision"] != "fp16"
    assert result(run)["config"]["optimizer"]["clip_norm"] == 1
    assert max(line["loss"] for line in metrics(run) if "loss" in line) < 3


def test_a_table_marks_a_run_that_collapsed_and_then_uses_its_rescue(monkeypatch, capsys):
    update = Learner.update

    def collapsing(learner, step, *arguments):
        if step >= 48:
            torch.nn.init.zeros_(learner.model.head.weight)
        return update(learner, step, *arguments)

    def cell():
        tables("table4", "--scale=smoke", f"--args={' '.join(LEARNING)}")
        said = " ".join(capsys.readouterr().out.split())
        return table(written("results/smoke/table4.csv"))[
            "digits", "Localformer-nano, average", "Top-1"
        ], said

    run = (*DIGITS, "train.epochs=3", *LEARNING)
    train(*run, "seed=1")
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", collapsing)
        message = refusal(train, *run)
    assert "The run collapsed: its top-1 fell from" in message
    assert "/step-39.pt optimizer.lr=0.001 optimizer.clip_norm=1" in message
    assert refusal(train, *run) == message
    collapsed, sound = sorted(Path("runs/digits").iterdir())
    assert (checkpoint(collapsed)["step"], earlier(collapsed)) == (66, [0, 13, 26, 39, 52])
    line, said = cell()
    assert float(line["value"]) == pytest.approx(result(sound)["top1"])
    assert "(n=1), 1 collapsed" in said
    command("compare", "runs")
    assert ("Not counted", f"digits/{collapsed.name}, collapsed", "Detail") in table("runs/comparison.csv")

    follow(message)
    [rescue] = set(Path("runs/digits").iterdir()) - {collapsed, sound}
    line, said = cell()
    assert float(line["value"]) == pytest.approx((result(sound)["top1"] + result(rescue)["top1"]) / 2)
    assert "(n=2), 1 rescued" in said
    assert "step-39.pt with optimizer.clip_norm=1.0 optimizer.lr=0.001" in said
    tables("table6", "--scale=smoke", f"--args={' '.join(LEARNING)}")
    assert f"init={rescue}/last.pt" in capsys.readouterr().out
