"""A researcher edits one file all day. Nothing is refused, and no mean mixes two versions."""

import re
import sys
from pathlib import Path

import pytest

import localformer
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from tests.runs.test_stored import SEGMENTER
from tests.support import DIGITS, TINY, command, refusal, result, rows, stop_at, train

IDEAS = """
import torch

import localformer


@localformer.curve
def mine(height, width):
    return torch.arange(height * width).roll(1)
"""
SECOND_IDEA = """

@localformer.curve
def second(height, width):
    return torch.arange(height * width).flip(0)
"""
UNUSED_MODEL = """

from timm.models import register_model
from torch import nn


class Unused(nn.Linear):
    pass


@register_model
def unused(num_classes, **others):
    return Unused(192, num_classes)
"""
RUN = ("imports=[ideas]", *DIGITS, *TINY, "train.max_steps=3")


@pytest.fixture(autouse=True)
def forgotten(own_imports):
    yield
    sys.modules.pop("ideas", None)
    for name in ("mine", "second"):
        CURVES.pop(name, None)


def edit(text):
    Path("ideas.py").write_text(text)
    sys.modules.pop("ideas", None)  # as in the next command's process


def files(pattern):
    return {path: path.read_bytes() for path in Path("runs/digits").glob(f"{pattern}/**/*") if path.is_file()}


def cells(column):
    command("compare", "runs")
    return [line for line in rows("runs/comparison.csv") if line["column"] == column]


def test_a_baseline_outlives_edits_that_it_cannot_reach(capfd):
    edit(IDEAS)
    train("-m", *RUN, "flatten=zigzag,mine")
    first_seed = files("*")

    edit(IDEAS.replace("    return", "    print('a grid of', height)\n    return") + UNUSED_MODEL)
    train("-m", *RUN, "flatten=zigzag,mine", "seed=0,1", "again=true")
    assert files("*-seed0") == first_seed
    assert len(list(Path("runs/digits").iterdir())) == 4
    assert [(line["row"], line["n"]) for line in cells("top-1")] == [("zigzag", "2"), ("mine", "2")]
    assert "earlier code" not in capfd.readouterr().out


def test_an_edit_that_can_change_a_result_is_noticed(in_process, capsys):
    edit(IDEAS)
    train("-m", *RUN, "flatten=zigzag,mine", "seed=0,1")
    baseline, buggy = files("*-zigzag-*"), files("*-mine-*")

    edit(fixed := IDEAS.replace("roll(1)", "roll(2)"))
    train(*RUN, "flatten=mine")
    assert "It read another order than today's: mine 4x4. To train it anew" in capsys.readouterr().out
    train("-m", *RUN, "flatten=zigzag,mine", "seed=0,1", "again=true")
    kept = {Path(re.sub(r"-earlier1/", "/", str(path))): text for path, text in files("*-earlier1").items()}
    assert (kept, files("*-zigzag-*")) == (buggy, baseline)
    assert [line["n"] for line in cells("top-1")] == ["2", "2", "2"]

    edit(fixed + SECOND_IDEA + "torch.manual_seed(1)\n")
    train("-m", *RUN, "flatten=zigzag,second", "seed=0")
    assert "made by earlier code. What differs: ideas.py: its top level, torch." in capsys.readouterr().out
    assert ["other code" in line["marks"] for line in cells("difference")] == [False, False, False, True]
    assert "What differs: ideas.py: its top level" in Path("runs/comparison.md").read_text()
    assert "$Other code." in Path("runs/comparison.tex").read_text()


def test_two_arms_along_two_versions_of_a_curve_are_marked():
    edit(IDEAS)
    train(*RUN, "flatten=mine")
    edit(IDEAS.replace("roll(1)", "roll(2)"))
    train(*RUN, "flatten=mine", "model.kernel=5")
    assert "other order" in cells("difference")[1]["marks"]


def test_an_order_that_only_the_evaluation_reads_identifies_the_curve(capsys):
    words = (*SEGMENTER, "imports=[ideas]", "flatten=mine", "dataset.image_size=16")
    edit(IDEAS)
    command("train_seg", *words)
    edit(IDEAS.replace("roll(1)", "roll(1 if height == 8 else 2)"))
    command("train_seg", *words)
    assert "It read another order than today's: mine 16x" in capsys.readouterr().out


FROM_A_FILE = IDEAS.replace("roll(1)", "roll(int(open('shift.txt').read()))")


def shift(by):
    Path("shift.txt").write_text(str(by))
    edit(FROM_A_FILE)


def test_another_order_under_the_same_name_is_another_curve(capsys):
    shift(1)
    train(*RUN, "flatten=mine")
    [run] = Path("runs/digits").iterdir()
    command("export", "imports=[ideas]", f"checkpoint={run}", "out=hub", "format=hub")
    stop_at(1, *RUN, "flatten=mine", "seed=2")
    shift(5)
    train(*RUN, "flatten=mine", "seed=1")
    assert "began along another order" in refusal(train, *RUN, "flatten=mine", "seed=2")
    command("compare", "runs")
    assert [line["n"] for line in rows("runs/comparison.csv") if line["column"] == "top-1"] == ["1", "1"]

    scoring = ("eval_extrapolation", "imports=[ideas]", f"checkpoint={run}", "run_dir=scores")
    assert "another order than today's mine 4x4" in refusal(command, *scoring)
    for source in (run, "timm:local-dir:hub"):
        with pytest.raises(UserError, match="other_order=true"):
            localformer.load(source)
    command(*scoring, "other_order=true")
    assert rows("scores/extrapolation.csv")[0]["trained_along"] == "an earlier mine"

    capsys.readouterr()
    train(*RUN, "flatten=mine")
    assert "It read another order than today's: mine 4x4" in capsys.readouterr().out
    train(*RUN, "flatten=mine", "again=true")
    command("compare", "runs")
    assert [line["n"] for line in rows("runs/comparison.csv") if line["column"] == "top-1"] == ["2", "1"]


def test_a_plain_vit_does_not_depend_on_its_order():
    shift(1)
    train(*RUN, "model=vit_nano", "flatten=mine", "run_dir=run")
    shift(5)
    command("eval_extrapolation", "imports=[ideas]", "checkpoint=run", "run_dir=scores")
    assert result("scores")["cells"][0]["top1"] == result("run")["top1"]
