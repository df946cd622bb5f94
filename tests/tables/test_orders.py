"""`make orders`."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from localformer.config.schema import RunConfig
from localformer.runs.reuse import run_path
from paper import orders
from tests.support import REPO, refusal, result, table, tables, write_result


@pytest.fixture
def run_orders(trained, monkeypatch):
    """Runs the benchmark with a function of the config in place of training, and returns the configs."""
    monkeypatch.setitem(orders.SCALES, "smoke", orders.SCALES["smoke"]._replace(sides=(8,)))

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


def test_rates_are_chosen_along_the_shuffle_and_only_a_losing_hilbert_gets_the_remedy(run_orders):
    def top1(config):
        """Only the scan tells orders apart, and only it likes the high rate."""
        is_scan, is_high = config.model.name == "scan_nano", config.optimizer.lr > 4e-3
        loss = {"hilbert": 1 if config.model.by_direction else 4, "shuffle": 6}.get(config.flatten.name, 0)
        return 50 + 10 * (is_scan == is_high) + config.seed - is_scan * loss

    started = run_orders(top1, "--seeds=1 2")
    assert all(isinstance(config, RunConfig) for config in started)
    screened = [config for config in started if config.dataset.holdout and not config.model.by_direction]
    assert {(config.flatten.name, config.seed) for config in screened} == {("shuffle", 0)}
    assert {(c.model.name, c.optimizer.lr, c.seed) for c in started if not c.dataset.holdout} == {
        (*choice, seed)
        for choice in (("scan_nano", 8e-3), ("localformer_nano", 2e-3), ("vit_nano", 2e-3))
        for seed in (1, 2)
    }
    assert {c.flatten.name for c in started if c.model.by_direction} == {"zigzag", "hilbert"}
    assert not any(config.model.taps for config in started)
    found = table("results/smoke/orders.csv")
    assert float(found["Scan, at the rate 8e-3: differences", "hilbert, zigzag", "At 8"]["value"]) == -4
    remedy = "Scan with weights for each direction: differences"
    assert float(found[remedy, "hilbert, by direction, hilbert, shared", "At 8"]["value"]) == 3
    text = Path("results/smoke/orders.md").read_text()
    assert [f"{name}: this mixer does not tell" in text for name in ("Scan", "Convolution", "Windows")] == [
        False,
        True,
        True,
    ]
    assert Path("results/smoke/orders.png").stat().st_size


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
    # Three mixers at three rates, then 11 arms of three seeds, each with an evaluation.
    assert f"In all: {3 * 3 + 11 * 3 * 2} job(s)" in printed
    assert f"up to {2 * (2 + 2 * 3)} more job(s)" in printed
    assert "RUN=slurm would submit 9 job(s)" in printed
    assert "imagenet100/scan_t16" in printed


def test_a_budget_pays_for_a_screening_only_with_the_comparison_that_follows_it(run_orders, capsys):
    speed = {"model": "vit_nano", "gpu": "A100", "multiply_adds": 10**6, "training": 1, "evaluation": 0}
    Path("site.speeds.json").write_text(json.dumps([speed]))
    tables("orders", "--scale=smoke", "--run=plan", "--seeds=1")
    hours = [float(line.split()[5]) for line in capsys.readouterr().out.splitlines() if "vit_nano-" in line]
    assert run_orders(lambda config: 50, "--seeds=1", f"--budget={1.1 * sum(hours)}") == []
    started = run_orders(lambda config: 50, "--seeds=1", f"--budget={2.3 * sum(hours)}")
    assert len({config.model.name for config in started}) == 1
    assert [bool(config.dataset.holdout) for config in started] == [True, True, False, False]


def test_our_records_never_stand_in_for_a_users_images(capsys):
    Path("mine").mkdir()
    tables("orders", "table4", "--scale=small", "--args=dataset.root=mine")
    printed = capsys.readouterr().out
    assert "not run" in printed and "(n=" not in printed
