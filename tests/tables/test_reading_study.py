"""`make study`, with fewer arms."""

from dataclasses import asdict

import pytest

from localformer.runs.finding import run_path
from paper import study
from tests.support import result, table, tables, write_result, written

TITLE = "The aggregator: the test set: differences"


@pytest.fixture
def run_study(trained, monkeypatch):
    """Runs the study with a function of the config in place of training, and returns the configs."""
    monkeypatch.setattr(study, "READINGS", study.READINGS[:2])
    monkeypatch.setattr(study, "CONTROLS", study.CONTROLS[:1])
    monkeypatch.setattr(study, "FPN_MLP", study.FPN_MLP[:2])
    monkeypatch.setitem(study.RATES, "smoke", ("1e-3", "4e-3"))

    def run(top1):
        started = []

        def finish(jobs, snapshot):
            for config in (job.config for job in jobs):
                started.append(config)
                changes = {"config": asdict(config), "top1": top1(config)}
                write_result(run_path(config), result(trained) | changes)
            return {}

        monkeypatch.setattr("localformer.launch.schedule.run_locally", finish)
        tables("study", "--scale=smoke", "--run=local")
        return started

    return run


def difference(first, second):
    line = table(written("results/smoke/study.csv"))[TITLE, f"{first}, {second}", "Top-1"]
    assert line["n"] == "5"
    return float(line["value"])


def test_the_choice_follows_the_held_out_scores_and_is_confirmed_on_fresh_seeds(run_study, capsys):
    def top1(config):
        """The residual reading is the best, and along Hilbert it alone likes the high rate."""
        high = config.optimizer.lr > 2e-3
        if config.augment.padding:  # the longer runs, in which each model likes the other rate
            return 80 + (high != bool(config.model.residual))
        if config.model.residual and config.flatten.name == "hilbert":
            return 70 if high else 40
        return (50 if high else 60) + 13 * bool(config.model.residual)

    tables("study", "--scale=smoke", "--run=plan")
    started = run_study(top1)
    assert f"In all: {len(started)} job(s)" in capsys.readouterr().out
    assert (
        "chose the interpretation 'residual' at learning rate 4e-3, and 1e-3 for the ViT"
        in written("results/smoke/study.md").read_text()
    )
    assert difference("residual, hilbert", "ViT, zigzag") == 70 - 60
    assert difference("residual, hilbert", "residual, zigzag") == 70 - 73
    screened = {config.seed for config in started if config.dataset.holdout}
    confirmed = {config.seed for config in started if not config.dataset.holdout}
    assert (screened, confirmed) == ({0}, {10, 11, 12, 13, 14})
    with_crop = [config for config in started if config.augment.padding]
    assert [config.train.epochs for config in with_crop] == [6] * 15
    choices = (("vit_nano", 4e-3), ("localformer_nano", 1e-3))
    assert {(c.model.name, c.optimizer.lr, c.seed) for c in with_crop if not c.dataset.holdout} == {
        (*choice, seed) for choice in choices for seed in (10, 11, 12)
    }


def test_the_first_reading_can_be_chosen_and_is_then_listed_once(run_study):
    run_study(lambda config: 40 if config.model.residual else 50 + (config.flatten.name == "hilbert"))
    assert difference("random start, hilbert", "random start, zigzag") == 1
    lines = written("results/smoke/study.md").read_text().splitlines()
    assert sum(line.startswith("| random start, ") for line in lines) == 3 + 3 + 1  # and with more epochs
    # Screened and confirmed, twice.
    assert sum(line.startswith("| random start | zigzag") for line in lines) == 4
