"""A researcher edits one file all day. Nothing is refused, and no mean mixes two versions."""

import re
import sys
from pathlib import Path

import pytest

import localformer
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from tests.support import DIGITS, TINY, command, refusal, result, rows, stop_at, table, train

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
RUN = ("imports=[ideas]", *DIGITS, *TINY, "train.max_steps=3")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield
    sys.modules.pop("ideas", None)
    for name in ("mine", "second"):
        CURVES.pop(name, None)


def edit(text):
    Path("ideas.py").write_text(text)
    sys.modules.pop("ideas", None)  # as in the next command's process


def files(pattern):
    return {path: path.read_bytes() for path in Path("runs/digits").glob(f"{pattern}/**/*") if path.is_file()}


def test_the_day(capfd):
    edit(IDEAS)
    train("-m", *RUN, "flatten=zigzag,mine", "seed=0,1")
    baseline, buggy = files("*-zigzag-*"), files("*-mine-*")
    earlier_code = result(next(Path("runs/digits").glob("*-mine-*")))["code_digest"]

    edit(fixed := IDEAS.replace("roll(1)", "roll(2)"))
    capfd.readouterr()
    train(*RUN, "flatten=mine")
    assert "made by earlier code. What differs: ideas.py: mine. To train it anew" in capfd.readouterr().out

    edit(fixed + SECOND_IDEA + "print('loaded')\n")
    train("-m", *RUN, "flatten=zigzag,second", "seed=0")
    assert "What differs: ideas.py: mine, second, its top level." in capfd.readouterr().out

    train("-m", *RUN, "flatten=mine", "seed=0,1", "again=true")
    kept = {Path(re.sub(r"-earlier1/", "/", str(path))): text for path, text in files("*-earlier1").items()}
    assert kept == buggy
    everything = files("*")
    train(*RUN, "flatten=mine", "seed=1", "again=true")
    assert files("*") == everything
    assert files("*-zigzag-*") == baseline

    command("compare", "runs")
    lines = [
        (key[1].split(", "), line) for key, line in table("runs/comparison.csv").items() if key[2] == "top-1"
    ]
    assert [(curve, code == earlier_code, line["n"]) for (curve, code), line in lines] == [
        ("zigzag", True, "2"),
        ("mine", False, "2"),
        ("mine", True, "2"),
        ("second", False, "1"),
    ]
    marks = [line["marks"] for line in rows("runs/comparison.csv") if line["column"] == "difference"]
    assert ["other code" in each and "ideas.py: mine, second" in each for each in marks] == [
        False,
        True,
        False,
        True,
    ]
    for ending in ("md", "tex"):
        text = Path(f"runs/comparison.{ending}").read_text()
        assert all(part in text for part in (", other code", "What differs: ideas.py: mine, second"))
    command("compare", "runs", "--by=flatten", "--baseline=zigzag")
    assert sum(bool(line["n"]) for line in rows("runs/comparison.csv") if line["column"] == "difference") == 3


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
