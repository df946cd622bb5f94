"""`make orders`."""

import json
import math
import re
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from localformer.cli.settings import compose
from localformer.config.schema import RunConfig
from localformer.runs.finding import run_path
from paper import order_arms
from tests.segmentation.data import pair_folder
from tests.support import (
    REPO,
    image_folder,
    refusal,
    result,
    rows,
    script,
    table,
    tables,
    write_result,
    written,
)


@pytest.fixture
def run_orders(trained, monkeypatch):
    """Runs the benchmark with a function of the config in place of training, and returns the configs."""
    monkeypatch.setitem(order_arms.SCALES, "smoke", order_arms.SCALES["smoke"]._replace(larger=()))

    def run(top1, *options):
        started = []

        def finish(jobs, snapshot):
            for config in (job.config for job in jobs):
                started.append(config)
                write_result(
                    run_path(config), result(trained) | {"config": asdict(config), "top1": top1(config)}
                )
            return {}

        monkeypatch.setattr("localformer.launch.schedule.run_locally", finish)
        tables("orders", "--scale=smoke", "--run=local", *options)
        return started

    return run


def test_a_search_along_the_shuffle_widens_until_its_best_is_inside(run_orders):
    def top1(config):
        """Only the scan tells orders apart. Its best learning rate is 1.6e-2, and that of windows is out of reach."""
        is_scan, best = config.model.name == "scan_nano", 1.6e-2 if config.model.name == "scan_nano" else 1e-9
        loss = {"hilbert": 4, "shuffle": 6}.get(config.flatten.name, 0)
        return 80 - abs(math.log2(config.optimizer.lr / best)) + config.seed - is_scan * loss

    started = run_orders(top1, "--seeds=1 2", "--mixers=Scan, windows")
    assert all(isinstance(config, RunConfig) for config in started)
    screened = [config for config in started if config.dataset.holdout]
    assert {(config.flatten.name, config.seed) for config in screened} == {("shuffle", 0)}
    assert [config.optimizer.lr for config in screened if config.model.window] == [2e-3, 8e-3, 1e-3, 5e-4]
    assert [config.optimizer.lr for config in screened if not config.model.window] == [
        2e-3,
        8e-3,
        16e-3,
        32e-3,
    ]
    assert {(c.model.name, c.optimizer.lr, c.seed) for c in started if not c.dataset.holdout} == {
        (*choice, seed) for choice in (("scan_nano", 16e-3), ("vit_nano", 5e-4)) for seed in (1, 2)
    }
    found = table(written("results/smoke/orders.csv"))
    assert float(found["Scan, at lr 1.6e-2: differences", "hilbert, zigzag", "At 8"]["value"]) == -4
    text = written("results/smoke/orders.md").read_text()
    assert [f"{name}: this mixer does not tell" in text for name in ("Scan", "Windows")] == [False, True]
    assert "beyond it: Windows (optimizer.lr=0.0005)." in text
    # The figure has a line for each difference, also without an interval, and for each heading. It has no scores.
    gaps = {(block, row) for block, row, _ in found if block.endswith("differences")}
    lines = len(gaps) + len({block for block, _ in gaps})
    assert Image.open(written("results/smoke/orders.png")).height == pytest.approx(200 + 40 * lines, abs=1)


@pytest.mark.parametrize(
    ("loss", "outcome"), [(0, "so it is no test of orders"), (4, "although it tells hilbert from zigzag")]
)
def test_a_mixer_is_no_test_of_orders_only_if_it_tells_none_from_the_baseline(run_orders, loss, outcome):
    options = "--seeds=1 2", "--mixers=windows", "--args=optimizer.lr=1e-3"
    run_orders(
        lambda config: 80 - (loss + config.seed / 100) * bool(loss) * (config.flatten.name == "hilbert"),
        *options,
    )
    assert f"the shuffle from zigzag, {outcome}." in written("results/smoke/orders.md").read_text()


def test_blocks_are_compared_along_the_same_orders_and_a_given_lr_needs_no_search(run_orders):
    def top1(config):
        model = config.model
        return 50 + 8 * model.grid_conv - 4 * (model.scan is False) - 2 * (model.kernel == 1) + config.seed

    chosen = ("--mixers=scan no_scan plain_scan kernel1", "--orders=snake local2", "--args=optimizer.lr=3e-3")
    started = run_orders(top1, "--seeds=0", *chosen)
    assert [(config.optimizer.lr, config.dataset.holdout) for config in started] == [(3e-3, 0)] * 7
    found = table(written("results/smoke/orders.csv"))
    gaps = {
        row: float(line["value"])
        for (block, row, _), line in found.items()
        if "against" in block and ":" in block
    }
    short = "Plain scan with a kernel of 1"
    assert gaps == {
        row: gap
        for order in ("snake", "local2")
        for row, gap in (
            (f"Scan, {order}, Plain scan, {order}", 8),
            (f"Scan, {order}, No scan, none", 4),
            (f"{short}, {order}, Plain scan, {order}", -2),
        )
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["orders", "--mixers=scna"], "scan"),
        (["orders", "--orders=hilbret"], "hilbert"),
        (["orders", "--mixers=convolution", "--orders=zigzag+column"], "reads one curve at a time"),
        (["orders", "--mixers=kernel1", "--args=model.kernel=2"], "cannot set model.kernel"),
        (["orders", "--data=foldr"], "folder"),
        (["orders", "--data=folder"], "dataset.root"),
        (["table4", "--mixers=scan"], "only for make orders"),
    ],
)
def test_a_wrong_choice_is_refused(words, message):
    assert message in refusal(tables, *words, "--scale=smoke")


@pytest.mark.parametrize("data", ["folder", "seg_folder"])
def test_it_runs_on_a_users_images_and_masks(data, monkeypatch):
    monkeypatch.setattr(order_arms, "lr_text", lambda lr: "1e-3")  # a search of one run
    if data == "folder":
        image_folder("my pets", 8)
        words = "dataset.image_size=16"
    else:
        pair_folder(Path("my pets"))
        words = "dataset.image_size=16 dataset.scale=[24,16] dataset.num_classes=3 head.channels=4 train.batch_size=2"
    own = f"--args=dataset.root='my pets' +model.extra.embed_dim=8 {words}"
    chosen = ("--mixers=windows", "--orders=snake", "--seeds=1")
    tables("orders", "--scale=smoke", "--run=local", f"--data={data}", own, *chosen)
    runs = [result(path) for path in Path("runs", data).iterdir()]
    assert {run["config"]["model"]["window"] for run in runs} == {16}
    [held_out] = [run["data"] for run in runs if run["config"]["dataset"]["holdout"]]
    [confirmed] = [run for run in runs if not run["config"]["dataset"]["holdout"]]
    assert held_out["train"] + held_out["val"] == confirmed["data"]["train"]
    cell = table(written("results/smoke/orders-my_pets.csv"))["Windows, at lr 1e-3", "snake", "At 16"]
    assert float(cell["value"]) == pytest.approx(confirmed["top1" if data == "folder" else "miou"])
    assert written("results/smoke/orders-my_pets.md").read_text().startswith("# Orders and mixers on my pets")


def test_one_word_adds_a_users_curve_or_model(run_orders):
    own = f"--args=imports=[{REPO}/examples/my_ideas.py] flatten=outwards model=scan_gru"
    started = run_orders(lambda config: 50, own, "--seeds=1")
    along = {config.model.name for config in started if config.flatten.name == "outwards"}
    assert along == {"scan_nano", "localformer_nano", "vit_nano", "scan_gru"}
    assert len({str((config.train, config.augment)) for config in started}) == 1


def test_a_seed_cannot_both_choose_and_confirm():
    assert "Seed 0 chooses" in refusal(tables, "orders", "--scale=smoke", "--seeds=0 1")


def test_the_plan_counts_every_round(capsys):
    tables("orders", "--scale=medium", "--run=plan")
    printed = capsys.readouterr().out
    # Four mixers at three rates. Then three seeds of the control, and of 10 arms that also have an evaluation.
    assert f"In all: {4 * 3 + 3 + 10 * 3 * 2} job(s)" in printed
    assert f"up to {4 * 2} more job(s)" in printed
    assert len(re.findall(r"^\d+ +\w", printed, re.MULTILINE)) == 12
    assert re.search(r"^\d+ +Scan, shuffle", printed, re.MULTILINE)


def test_a_budget_pays_for_a_screening_only_with_the_comparison_that_follows_it(run_orders, capsys):
    speed = {"model": "vit_nano", "gpu": "A100", "multiply_adds": 10**6, "training": 1, "evaluation": 0}
    Path("site.speeds.json").write_text(json.dumps([speed]))
    tables("orders", "--scale=smoke", "--run=plan", "--seeds=1")
    hours = [
        float(each) for each in re.findall(r"^\d+ +Windows.* ([\d.]+) +\d GPU", capsys.readouterr().out, re.M)
    ]
    assert run_orders(lambda config: 50, "--seeds=1", f"--budget={2.3 * sum(hours)}") == []
    started = run_orders(lambda config: 50, "--seeds=1", f"--budget={3.3 * sum(hours)}")
    assert len({config.model.name for config in started}) == 1
    # The search was widened once. What was kept for a second widening buys one more order.
    assert [bool(config.dataset.holdout) for config in started] == [True] * 3 + [False] * 3


def test_our_records_never_stand_in_for_a_users_images(capsys):
    Path("mine").mkdir()
    tables("orders", "table4", "--scale=small", "--args=dataset.root=mine")
    printed = capsys.readouterr().out
    assert "not run" in printed and "(n=" not in printed


def test_the_gap_by_epoch_is_paired_by_seed(trained):
    longer = ("model=scan_nano", "dataset=cifar10_folder", "model.grid_conv=false", "train.epochs=12")
    for (curve, slope), seed in product({"zigzag": 2, "hilbert": 1}.items(), (10, 11, 12)):
        config = compose(
            "train_cls", [*longer, "optimizer=adamw", "augment.padding=4", f"flatten={curve}", f"seed={seed}"]
        )
        write_result(run := run_path(config), result(trained) | {"config": asdict(config)})
        lines = [{"step": epoch, "epoch": epoch, "top1": 5 * seed + slope * epoch} for epoch in (1, 2, 3)]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    script("analysis/scans.py")
    gaps = [[float(value) for value in line.values()] for line in rows("results/figures/scans-gap.csv")]
    # Only pairing by seed leaves no spread, and so no interval.
    assert gaps == [pytest.approx([epoch, -epoch, math.nan, math.nan], nan_ok=True) for epoch in (1, 2, 3)]
    assert Path("results/figures/scans.csv").read_text() == (REPO / "results/figures/scans.csv").read_text()
