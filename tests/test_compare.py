"""`localformer-compare`, on copies of a real run with other settings and scores."""

import copy
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.axes import Axes
from scipy import stats

from localformer.provenance.source import Snapshot
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import series
from localformer.runs.record import Facts
from tests.support import DIGITS, REPO, TINY, command, metrics, refusal, result, table, train, write_result

SCORES = {"zigzag": [50, 52, 57], "hilbert": [53, 53, 61]}


@pytest.fixture
def add(trained):
    def add(name, seed, top1, curve, lr=2e-3, holdout=0.0, **facts):
        record = copy.deepcopy(result(trained)) | {"top1": top1} | facts
        record["config"] |= {"seed": seed, "flatten": {"name": curve}}
        record["config"]["optimizer"]["lr"] = lr
        record["config"]["dataset"]["holdout"] = holdout
        record["config"]["train"]["workers"] = seed  # it affects no result
        write_result(Path("runs", name), record)
        shutil.copy(trained / "metrics.jsonl", Path("runs", name))

    for curve, scores in SCORES.items():
        for seed, top1 in enumerate(scores):
            add(f"{curve}{seed}", seed, top1, curve)
    return add


def compared(*words):
    command("compare", "runs", "--out=out", *words)
    return table("out/comparison.csv")


def test_means_and_paired_intervals_and_no_torch(add):
    line = [
        sys.executable,
        "-Ximporttime",
        "-m",
        "localformer.cli.compare",
        Path("runs").resolve(),
        "--baseline=Zigzag",
    ]
    done = subprocess.run(line, capture_output=True, text=True, cwd=REPO, check=True)
    assert "matplotlib" in done.stderr
    assert "torch" not in done.stderr.split()
    cells = table("runs/comparison.csv")
    mean, difference = cells["digits", "zigzag", "top-1"], cells["digits", "hilbert", "difference"]
    assert [float(mean[key]) for key in ("value", "std", "n")] == pytest.approx([53, 13**0.5, 3])
    interval = stats.ttest_rel(SCORES["hilbert"], SCORES["zigzag"]).confidence_interval()
    assert (float(difference["low95"]), float(difference["high95"])) == pytest.approx(interval, abs=1e-5)
    assert {path.suffix for path in Path("runs").glob("comparison.*")} == {
        ".md",
        ".tex",
        ".csv",
        ".png",
        ".pdf",
    }


def test_runs_that_differ_are_never_pooled(add):
    add("fast", 3, 10, "zigzag", lr=0.1)
    add("fast too", 3, 14, "hilbert", lr=0.1)
    cells = compared("--by", "flatten")
    assert cells["optimizer.lr=0.002", "zigzag", "top-1"]["n"] == "3"
    assert cells["optimizer.lr=0.1", "hilbert", "difference"]["value"] == "4.0"
    assert compared("--baseline=hilbert")["digits", "zigzag, 0.1", "from"]["value"] == "hilbert, 0.1"
    add("edited", 4, 99, "hilbert", code={"localformer/train.py": "edited"})
    assert max(int(line["n"] or 0) for line in compared().values()) == 3


def test_other_runs_are_listed_and_not_counted(add):
    add("a copy", 0, 50, "zigzag")
    for name in ("stopped", "broken", "damaged"):
        Path("runs", name).mkdir()
        Path("runs", name, "train.log").touch()
    Path("runs/broken/failure.txt").write_text("=Rank 1 failed\n")
    Path("runs/damaged/result.json").write_text("{")
    Path("runs/loop").symlink_to(".")
    cells = compared()
    assert cells["digits", "zigzag", "top-1"]["n"] == "3"
    states = {
        row.rpartition(", ")[2]: line["value"]
        for (block, row, _), line in cells.items()
        if block == "Not counted"
    }
    assert (set(states), states["failed"]) == (
        {"unfinished", "failed", "damaged", "left out"},
        "'=Rank 1 failed",
    )


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["runs", "--by", "flaten.name"], "flatten.name"),
        (["runs", "--baseline=snake"], "flatten.name=zigzag"),
        (["nowhere"], "not a folder"),
    ],
)
def test_what_cannot_be_compared_is_refused(add, words, fix):
    assert fix in refusal(command, "compare", *words)


def test_a_table_says_its_images_and_its_latex_suits_a_paper(add):
    add("held out", 0, 70, "hilbert", holdout=0.1)
    Path("runs/stopped").mkdir()
    Path("runs/stopped/train.log").touch()
    said = {line["images"] for line in compared().values()} - {""}
    assert said == {"360 test images of digits", "360 held-out training images of digits"}
    markdown, latex = (Path(f"out/comparison.{ending}").read_text() for ending in ("md", "tex"))
    assert all(images in text for images in said for text in (markdown, latex))
    assert all(
        part in " ".join(latex.split())
        for part in ("Order & Model & Top-1", "53.00 $\\pm$ 3.61 &", "has n=3", "1 unfinished")
    )
    assert not any(part in latex for part in ("flatten", "dataset.", "(n=3"))


def test_a_folder_of_mixed_runs_fits_a_terminal(capsys):
    command("compare", REPO / "results/records", "--out=out")
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 110


def test_the_short_interval_before_an_evaluation_is_no_point_of_the_loss_plot():
    losses = {50: 2.0, 100: 1.0, 101: 0.49, 150: 0.9}
    lines = [{"step": step, "epoch": step / 101, "loss": loss} for step, loss in losses.items()]
    assert [loss for _, loss in series(lines, "loss")] == pytest.approx([2, 0.99, 0.9])


@pytest.mark.parametrize(
    "content",
    [
        "".join(f'{{"train_loss": {7 - i}, "test_acc1": {i * 10}, "epoch": {i}}}\n' for i in (0, 1, 1)),
        "\ufeffepoch,train_loss,eval_top1\r\n0,7,0\r\n1,9,9\r\nepoch,train_loss,eval_top1\r\n1,6,10\r\n",
    ],
)
def test_an_unfinished_run_is_drawn_beside_deits_or_timms_log(trained, content, monkeypatch):
    shutil.copytree(trained, "runs/going", ignore=shutil.ignore_patterns("result.json"))
    Path("theirs").write_text(content)
    drawn, plot = [], Axes.plot

    def watched(axes, x, y, *style, **more):
        drawn.append((more["label"], list(x), list(y)))
        plot(axes, x, y, *style, **more)

    monkeypatch.setattr(Axes, "plot", watched)
    compared("--reference=theirs")
    ours = [line["top1"] for line in metrics(trained) if "top1" in line]
    assert drawn[1:] == [
        ("localformer_nano (seed 0,\nunfinished)", [1, 2, 3, 4, 5, 6], ours),
        ("theirs", [1, 2], [7, 6]),
        ("theirs", [1, 2], [0, 10]),
    ]
    Path("theirs").write_text("step,loss\n1,2\n")
    assert "--reference theirs" in refusal(compared, "--reference=theirs")


def test_settings_are_chosen_on_held_out_images_and_confirmed_on_fresh_seeds(add, capsys):
    assert "dataset.holdout=0.1" in refusal(compared, "--select=optimizer.lr")
    for curve, scores in {"zigzag": (40, 60, 50), "hilbert": (40, 45)}.items():
        for lr, top1 in zip((1e-3, 2e-3, 4e-3), scores, strict=False):
            add(f"{curve} at {lr}", 0, top1, curve, lr, holdout=0.1)
    add("not chosen", 10, 99, "hilbert", 1e-3)
    command("compare", "runs", "--select=optimizer.lr", "--seeds=2")
    said = capsys.readouterr().out
    caution = table("runs/selection.csv")["Caution", "", ""]["value"]
    assert "beyond it: hilbert (optimizer.lr=0.002)." in caution
    assert "Tried less: hilbert." in caution
    fresh = "digits: the choices on fresh seeds"
    difference = table("runs/selection.csv")[fresh, "hilbert, 0.002", "difference"]
    assert (difference["value"], difference["n"]) == ("2.5", "2")  # seed 0 has chosen, so it does not count
    assert "localformer-train-cls" not in said


def test_a_failed_seed_counts_against_its_setting(add, capsys):
    for seed in range(3):
        add(f"low {seed}", seed, 50, "zigzag", 1e-3, holdout=0.1)
        add(
            f"high {seed}",
            seed,
            90,
            "zigzag",
            1.0,
            holdout=0.1,
            **({"collapse": "It fell."} if seed == 1 else {}),
        )
    diverged = RunFolder(Path("runs/high 2"))
    config = diverged.read_result().config
    diverged.result.unlink()
    diverged.describe(config, Snapshot().source(config))
    diverged.note_failure("The loss is not finite.")
    command("compare", "runs", "--select=optimizer.lr")
    said = capsys.readouterr().out
    assert re.search(r"0.001 +50.00 ± 0.00 \(n=3\) +yes\n.* 90.00 \(n=1\), 2 failed +-", said)
    assert "Tried less" not in said


def test_many_seeds_are_not_compared_pair_by_pair(add, monkeypatch):
    for seed in range(3, 60):
        add(f"zigzag{seed}", seed, 50, "zigzag")
    differences, calls = Facts.differences, []
    monkeypatch.setattr(Facts, "differences", lambda *given: calls.append(1) or differences(*given))
    assert compared()["digits", "zigzag", "top-1"]["n"] == "60"
    assert len(calls) < 4 * 60


def test_a_users_own_table_is_not_written_over(add):
    compared()
    compared()
    Path("out/comparison.tex").write_text("mine")
    assert "out/comparison.tex is not from localformer-compare" in refusal(compared)
    assert Path("out/comparison.tex").read_text() == "mine"
    compared("--overwrite")
    assert "tabular" in Path("out/comparison.tex").read_text()


def test_the_printed_commands_confirm_a_real_sweep(in_process, capsys):
    sweep = ("-m", *DIGITS, *TINY, "train.max_steps=9", "dataset.holdout=0.2", "runs_dir=my runs")
    train(*sweep, "optimizer.lr=1e-9,2e-2")
    command("compare", "my runs", "--select", "optimizer.lr", "--seeds=2")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "localformer-train-cls" in line)
    train(*shlex.split(line)[1:])
    command("compare", "my runs", "--select", "optimizer.lr", "--seeds=2")
    tested = [
        found
        for found in map(result, Path("my runs/digits").iterdir())
        if not found["config"]["dataset"]["holdout"]
    ]
    assert sorted((each["config"]["seed"], each["data"]["train"]) for each in tested) == [
        (10, 1437),
        (11, 1437),
    ]
    cell = table("my runs/selection.csv")[
        "digits: the choices on fresh seeds", "localformer_nano, 0.02", "top-1"
    ]
    assert float(cell["value"]) == pytest.approx(sum(each["top1"] for each in tested) / 2, abs=1e-5)
    assert Path("my runs/selection.pdf").exists()
