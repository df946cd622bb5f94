"""Tables 4 to 8, through the real Makefile."""

import json
import shlex
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from scipy import stats

from localformer.cli.settings import compose
from localformer.config.checks import choices
from localformer.runs.finding import run_path
from localformer.weights.transfer import choose_architecture
from tests.support import REPO, make, refusal, result, script, table, tables, write_result, written

SMOKE = ("SCALE=smoke", "ARGS=train.max_steps=4")
OPTIONS = ("--scale=smoke", "--args=train.max_steps=4")  # the same, for the script in this process
MILLIONS = {"t16": 5.72, "s14": 22.01, "b16": 86.57, "l14": 304.21, "s3_t": 28.33}


def succeed(*words, **options):
    done = make(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ours(path):
    return {key: line for key, line in table(path).items() if key[0].lower().startswith("digit")}


def stamps(runs):
    return {path: path.stat().st_mtime_ns for path in runs.rglob("*")}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A working folder in which Table 4 has been filled with two seeds."""
    folder = tmp_path_factory.mktemp("filled")
    succeed("table4", *SMOKE, "RUN=local", cwd=folder)
    return folder


@pytest.fixture
def copy(filled):
    shutil.copytree(filled / "runs", "runs")
    return Path("runs")


@pytest.mark.parametrize("name", [name for name in choices("experiment") if not name.startswith("upernet")])
def test_every_experiment_opens_with_its_command_and_builds(name):
    text = (REPO / "conf/experiment" / f"{name}.yaml").read_text()
    words = shlex.split(text.splitlines()[1])
    assert words[:4] == ["#", "python", "train_cls.py", f"experiment={name}"]
    config = compose("train_cls", words[3:])
    assert 70 < config.paper["top1"] < 90
    classes, side = 1000 if config.dataset.name == "imagenet" else 10, config.dataset.image_size
    with torch.device("meta"):
        model = choose_architecture(config.model, config.flatten.name, side, classes, None).build()
    assert config.dataset.eval_crop == (0.875 if side == 224 else 1)
    assert (model.curve, model.num_classes) == (config.flatten.name, classes)
    if side == 224:
        millions = sum(weight.numel() for weight in model.parameters()) / 1e6
        assert millions == pytest.approx(MILLIONS[config.model.name.partition("_")[2]], abs=0.015)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("table4", ["82.47", "83.43"]),
        ("table6", ["69.69"]),
        ("table7", ["83.85", "+2.47"]),
        ("table8", ["+1.20"]),
    ],
)
def test_without_runs_a_table_shows_the_papers_figures_and_trains_nothing(name, figures, capsys):
    tables(name)
    printed = capsys.readouterr().out
    for ending in ("md", "tex", "csv"):
        file = Path(f"results/paper/{name}.{ending}").read_text()
        papers = [] if (name, ending) == ("table6", "tex") else figures  # they would not fit its page
        assert all(text in file and text in printed for text in [*papers, "not run"])
    assert f"make {name} SCALE=paper RUN=slurm" in printed
    assert not Path("runs").exists()


def test_cells_are_the_runs_statistics_and_a_second_call_trains_nothing(filled):
    scores = {"vit_nano": {}, "localformer_nano": {}}
    for found in map(result, filled.glob("runs/digits/*")):
        scores[found["config"]["model"]["name"]][found["config"]["seed"]] = found["top1"]
    vit, local = ([by_seed[0], by_seed[1]] for by_seed in scores.values())
    cells = ours(written(filled / "results/smoke/table4.csv"))
    cell = cells["digits", "ViT-nano, average", "Top-1"]
    expected = [statistics.fmean(vit), statistics.stdev(vit), 2]
    assert [float(cell[key]) for key in ("value", "std", "n")] == pytest.approx(expected, abs=1e-5)
    (difference,) = (line for (block, *_), line in cells.items() if block.endswith("differences"))
    interval = stats.ttest_rel(local, vit).confidence_interval()
    assert [float(difference[key]) for key in ("low95", "high95")] == pytest.approx(interval, abs=1e-5)
    assert not any("-B/16" in row for _, row, _ in cells)

    before = stamps(filled / "runs")
    assert "not run" not in succeed("table4", *SMOKE, "RUN=local", cwd=filled)
    assert stamps(filled / "runs") == before


@pytest.mark.parametrize(("name", "new_runs"), [("table6", 4), ("table7", 7), ("table8", 9)])
def test_the_other_tables_fill_and_share_table4s_runs(copy, in_process, capsys, name, new_runs):
    before = {folder: result(folder) for folder in copy.glob("digits/*")}
    tables(name, *OPTIONS, "--run=local", "--seeds=1")
    assert "not run" not in capsys.readouterr().out
    assert {line["n"] for line in ours(written(f"results/smoke/{name}.csv")).values()} == {"1"}
    assert len(list(copy.glob("digits/*"))) == len(before) + new_runs
    assert before == {folder: result(folder) for folder in before}


def test_table5_fills_with_sizes(in_process):
    tables("table5", *OPTIONS, "--run=local", "--seeds=0")
    cells = table(written("results/smoke/table5.csv"))
    (found,) = map(result, Path("runs").glob("digit_scenes/vit_nano*"))
    assert float(cells["digit scenes", "ViT-nano", "mIoU"]["value"]) == pytest.approx(found["miou"], abs=1e-5)
    assert float(cells["Sizes", "ViT-nano, 32", "Params (M)"]["value"]) == found["parameters"] / 1e6


def test_the_printed_commands_are_the_tables_runs():
    words = ("SCALE=smoke", "SEEDS=3", "RUNS=my rüns, $HOME", "OUT=a b")
    lines = [
        shlex.split(line) for line in succeed("table6", *words).splitlines() if line.startswith("  python")
    ]
    planned = succeed("status", *words)
    assert len(lines) == 8
    for _, entry, *overrides in lines:
        assert f"missing   {run_path(compose(entry.removesuffix('.py'), overrides))}\n" in planned
    assert Path("a b/smoke/table6.md").exists()


def test_a_run_of_other_settings_stays_out(copy):
    path = next(copy.glob("digits/vit_nano*seed0/result.json"))
    record = json.loads(path.read_text())
    record["config"]["optimizer"]["lr"] = 0.5
    path.write_text(json.dumps(record))
    assert "Left out" in succeed("table4", *SMOKE)
    assert ours(written("results/smoke/table4.csv"))["digits", "ViT-nano, average", "Top-1"]["n"] == "1"


def test_a_failed_run_is_reported_and_the_others_go_on(copy):
    broken, absent = next(copy.glob("digits/vit_nano*seed0")), next(copy.glob("digits/localformer*seed1"))
    (broken / "result.json").unlink()
    (broken / "last.pt").write_text("damaged")
    shutil.rmtree(absent)
    done = make("table4", *SMOKE, "RUN=local")
    assert done.returncode != 0
    assert str(broken / "train.log") in done.stderr
    assert result(absent)["step"] == 4
    assert "3 done, 1 failed" in succeed("status", *SMOKE)


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ("--scale=smal", "Did you mean small"),
        ("--run=yes", "local, slurm"),
        ("--seeds=0-2", 'SEEDS="0 1 2"'),
        ("--args=seed=1", "Use SEEDS"),
        ("--args=model=vit_t16", "Each row sets that"),
        ("--args=train.epoch=1", "train.epochs"),
        ("--args=data_dir=my data", "Quote a value"),
    ],
)
def test_bad_variables_are_refused(option, fix):
    assert fix in refusal(tables, "table4", option)
    assert not Path("results").exists()


def test_a_users_text_stays_text():
    succeed("table4", "SCALE=smoke", "ARGS='optimizer.groups.head.match=[\"$(touch made)`touch made`_%|*\"]'")
    assert not Path("made").exists()
    assert r"\_\%" in written("results/smoke/table4.tex").read_text()
    assert r"\|\*" in written("results/smoke/table4.md").read_text()


def test_records_stand_in_until_a_user_has_run_the_same(filled, monkeypatch, capsys):
    def printed():
        tables("table4", *OPTIONS)
        return " ".join(capsys.readouterr().out.split())

    script("scripts/record.py", filled / "runs", "--out=records")
    assert not any(str(filled) in path.read_text() for path in Path("records").glob("*/*/*"))
    monkeypatch.setattr("paper.records.RECORDS", Path("records"))
    assert "4 of these results are the project's records, in results/records, and 0 are yours" in printed()
    assert ours(written("results/smoke/table4.csv")) == ours(written(filled / "results/smoke/table4.csv"))

    (run,) = filled.glob("runs/digits/vit_nano*seed0")
    write_result(
        run.relative_to(filled), result(run) | {"top1": result(run)["top1"] + 1}
    )  # too little to tell it from chance
    assert "and 1 are yours" in printed()
    mine, recorded = (
        float(
            ours(written(folder / "results/smoke/table4.csv"))["digits", "ViT-nano, average", "Top-1"][
                "value"
            ]
        )
        for folder in (Path(), filled)
    )
    assert mine == pytest.approx(recorded + 0.5)


def test_args_leave_the_fine_tuning_recipe_alone_and_the_table_says_so(capsys):
    tables("table6", "--scale=smoke", "--seeds=0", "--args=optimizer.lr=0.01")
    said = capsys.readouterr().out
    trainings = [line for line in said.splitlines() if "python train_cls.py" in line]
    assert {(" init=" in line, "optimizer.lr=0.01" in line) for line in trainings} == {
        (True, False),
        (False, True),
    }
    assert "Fine-tuning keeps its own recipe, without optimizer.lr=0.01" in said
