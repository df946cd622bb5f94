"""Tables and comparisons notice what the single command notices, and a run's code is what it really ran."""

import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from localformer.curves.orders import CURVES
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    command,
    image_folder,
    refusal,
    result,
    rows,
    table,
    tables,
    train,
    write_result,
    written,
)

CURVE = """
import torch
import localformer
{}

@localformer.curve
def mine(height, width):
    return torch.arange(height * width).roll(SHIFT)
"""
LIBRARY = "import sys; from pathlib import Path; LIB = Path(__file__).parents[1] / 'lib'\n"
WAYS = {
    "sys.path": "sys.path.insert(0, str(LIB))\nfrom helper import SHIFT",
    "a computed name": "sys.path.insert(0, str(LIB)); import importlib\n"
    "SHIFT = importlib.import_module('hel' + 'per').SHIFT",
    "a spec": "from importlib.util import *\nspec = spec_from_file_location('helper', LIB / 'helper.py')\n"
    "spec.loader.exec_module(helper := module_from_spec(spec)); SHIFT = helper.SHIFT",
    "runpy": "import runpy; SHIFT = runpy.run_path(str(LIB / 'helper.py'))['SHIFT']",
}
RUN = (*DIGITS, *TINY, "train.max_steps=2")
SMALL = " ".join([*TINY, "train.max_steps=2"])


@pytest.fixture(autouse=True)
def forgotten(own_imports):
    yield
    write("README", "")
    CURVES.pop("mine", None)


def write(file, text):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text)
    for name in ("ideas", "helper"):  # as in the next command's process
        sys.modules.pop(name, None)


def marks(path):
    return {
        line["row"]: line["marks"] for line in rows(path) if line["n"] and "differences" not in line["block"]
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_module_counts_however_it_was_imported(way, capsys):
    write("project/ideas.py", CURVE.format(LIBRARY + WAYS[way]))
    write("lib/helper.py", "SHIFT = 1")
    words = (*RUN, "imports=[project/ideas.py]", "flatten=mine")
    train(*words)
    [run] = Path("runs/digits").iterdir()
    assert Path(run, "imports/__parent__/lib/helper.py").read_text() == "SHIFT = 1"
    train(*words)
    assert "earlier code" not in capsys.readouterr().out
    write("lib/helper.py", "SHIFT = 1\nUNUSED_BY_THE_CURVE = 2")
    train(*words)
    assert "What differs: __parent__/lib/helper.py: UNUSED_BY_THE_CURVE" in capsys.readouterr().out
    train(*words, "seed=1")
    command("compare", "runs")
    assert [line["n"] for line in rows("runs/comparison.csv") if line["column"] == "top-1"] == ["1", "1"]
    train(*words, "again=true")
    assert Path(f"{run}-earlier1/result.json").exists()


def test_a_sweep_records_such_a_module_as_a_single_command_does():
    write("project/ideas.py", CURVE.format(LIBRARY + WAYS["sys.path"]))
    write("lib/helper.py", "SHIFT = 1")
    words = (*RUN, "imports=[project/ideas.py]", "flatten=mine")
    train(*words)
    train("-m", *words, "seed=1")
    first, second = map(result, Path("runs/digits").iterdir())
    assert first["code"] == second["code"]


def test_a_changed_curve_marks_the_cells_of_a_table_and_of_a_comparison(in_process):
    write("ideas.py", CURVE.format("SHIFT = int(open('shift.txt').read())"))
    write("shift.txt", "1")
    words = ("orders", "--scale=smoke", "--mixers=convolution", "--orders=zigzag mine", "--seeds=1")
    given = f"--args={SMALL} imports=[ideas.py] optimizer.lr=1e-3"
    tables(*words, given, "--run=local")
    assert not any("outdated" in each for each in marks(written("results/smoke/orders.csv")).values())
    write("shift.txt", "2")
    tables(*words, given)
    found = marks(written("results/smoke/orders.csv"))
    assert ("outdated" in found["mine"], "outdated" in found["zigzag"]) == (True, False)
    write("ideas.py", CURVE.format("SHIFT = 3; open('imported', 'w')"))
    command("compare", "runs")
    assert (
        "What differs: ideas.py: its top level"
        in table("runs/comparison.csv")["digits", "mine", "top-1"]["marks"]
    )
    assert not Path("imported").exists()
    tables(*words, given, "--run=local")
    assert "add again=true" in marks(written("results/smoke/orders.csv"))["mine"]
    tables(*words, f"{given} again=true", "--run=local")
    assert not any("outdated" in each for each in marks(written("results/smoke/orders.csv")).values())


def test_changed_images_mark_a_table_and_stop_its_training_and_each_folder_has_its_own_table(in_process):
    words = (
        "orders",
        "--scale=smoke",
        "--data=folder",
        "--mixers=convolution",
        "--orders=zigzag",
        "--seeds=1",
    )
    given = {
        name: f"--args={SMALL} optimizer.lr=1e-3 dataset.image_size=8 dataset.root={image_folder(f'{name}/images', 8)}"
        for name in ("pets", "birds")
    }
    tables(*words, given["pets"], "--run=local")
    [pets] = Path("results/smoke").glob("*.csv")
    tables(*words, given["birds"])
    assert len(list(Path("results/smoke").glob("orders-images-*.csv"))) == 2
    assert "inputs changed" not in marks(pets)["zigzag"]
    Image.new("RGB", (20, 16)).save("pets/images/red/0.png")
    tables(*words, given["pets"])
    command("compare", "runs")
    assert all("inputs changed" in Path(path).read_text() for path in (pets, "runs/comparison.csv"))
    assert "made with other data" in refusal(tables, *words, given["pets"], "--run=local")
    Path("pets").rename("on another machine")
    tables(*words, given["pets"])
    assert "inputs changed" not in marks(pets)["zigzag"]


def seeds(trained, scores, name="hilbert", images=360, **changes):
    for seed, score in enumerate(scores):
        content = result(trained) | {"top1": score, "num_images": images} | changes
        content["config"] |= {"seed": seed, "flatten": {"name": name}}
        write_result(f"runs/{name}{seed}", content)


def compared(*words):
    command("compare", "runs", *words)
    return {(line["row"], line["column"]): line for line in rows("runs/comparison.csv")}


def test_seeds_of_other_libraries_are_averaged_and_the_table_says_so(trained, capsys):
    seeds(trained, [80, 82])
    write_result(
        "runs/hilbert1", result("runs/hilbert1") | {"versions": {"torch": "2.11.0", "timm": "1.0.0"}}
    )
    assert compared()["localformer_nano", "top-1"]["n"] == "2"
    said = " ".join(capsys.readouterr().out.split())
    assert "different versions of torch: 2.11.0, " in said
    assert "different versions of timm: 1.0.0, " in said


@pytest.mark.parametrize(
    ("scores", "counted"),
    [([15.8, 18.9, 21.1, 23.3, 25.0], 5), ([15.8, 25.0], 2), ([15.8, 60.0, 70.0], 2), ([10.0, 60.0], 1)],
)
def test_a_seed_near_chance_is_left_out_only_far_below_the_others(trained, scores, counted):
    seeds(trained, scores, images=95, chance=10.5)
    assert compared()["localformer_nano", "top-1"]["n"] == str(counted)


def test_equal_differences_give_no_interval(trained):
    seeds(trained, [80.1, 82.3], "zigzag")
    seeds(trained, [81.2, 83.4])
    line = compared()["hilbert", "difference"]
    assert (float(line["value"]), line["low95"], line["high95"]) == (pytest.approx(1.1), "", "")
    assert "no interval" in line["marks"]


def test_a_row_without_a_baseline_says_why(trained, capsys):
    for curve, lr in (("zigzag", 0.1), ("zigzag", 0.2), ("hilbert", 0.3)):
        content = result(trained)
        content["config"]["flatten"]["name"], content["config"]["optimizer"]["lr"] = curve, lr
        write_result(f"runs/{lr}", content)
    assert compared("--baseline", "zigzag")["hilbert, 0.3", "difference"]["value"] == "no baseline"
    assert "2 rows have flatten.name=zigzag" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "words", [["-m", "localformer.cli.compare", "runs"], [REPO / "train_cls.py", "--help"]]
)
def test_a_closed_pipe_gives_no_traceback(trained, words):
    seeds(trained, [80])
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_again_moves_only_the_runs_own_files():
    write("ideas.py", CURVE.format("SHIFT = 1"))
    words = (*RUN, "imports=[ideas.py]", "flatten=mine", "run_dir=mine")
    train(*words)
    command("eval_extrapolation", "imports=[ideas.py]", "checkpoint=mine", "run_dir=mine/scores")
    users = {Path("mine", name) for name in ("notes.txt", "imports/own.py", "step-9.pt", "figures/a.png")}
    for path in users:
        write(path, "mine")
    ours = {
        path.relative_to("mine") for path in Path("mine").rglob("*") if path.is_file() and path not in users
    }
    write("ideas.py", CURVE.format("SHIFT = 2"))
    train(*words, "again=true")
    assert {
        path.relative_to("mine-earlier1") for path in Path("mine-earlier1").rglob("*") if path.is_file()
    } == ours
    assert [path.read_text() for path in users] == ["mine"] * 4
    assert result("mine")["orders"] != result("mine-earlier1")["orders"]
