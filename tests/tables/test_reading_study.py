"""`make study`, with fewer arms."""

from dataclasses import asdict
from pathlib import Path

from localformer.runs.folder import RunFolder
from localformer.runs.paths import run_path
from localformer.tables import study
from tests.support import command, result, table


def test_the_choice_follows_the_held_out_scores_and_is_confirmed_on_fresh_seeds(trained, monkeypatch):
    monkeypatch.setattr(study, "READINGS", study.READINGS[:2])
    monkeypatch.setattr(study, "CONTROLS", ())
    monkeypatch.setattr(study, "FPN_MLP", study.FPN_MLP[:2])
    monkeypatch.setitem(study.RATES, "smoke", ("1e-3", "4e-3"))
    started = []

    def finish(configs):
        """In place of training: the residual reading is the best, and it alone likes the high rate."""
        for config in configs:
            started.append(config)
            high = config.optimizer.lr > 2e-3
            top1 = (70 if high else 40) if config.model.residual else (50 if high else 60)
            RunFolder(run_path(config)).write_result(
                result(trained) | {"config": asdict(config), "top1": top1}
            )

    monkeypatch.setattr("localformer.cli.tables.run_locally", finish)
    command("tables", "study", "--scale=smoke", "--run=local")
    assert (
        "chose the reading 'residual' at rate 4e-3, and 1e-3 for the ViT"
        in Path("results/smoke/study.md").read_text()
    )
    line = table("results/smoke/study.csv")[
        "The aggregator: the test set: differences", "residual, hilbert, ViT, zigzag", "Top-1"
    ]
    assert (line["value"], line["n"]) == ("10.0", "5")
    screened = {config.seed for config in started if config.dataset.holdout}
    confirmed = {config.seed for config in started if not (config.dataset.holdout or config.model.window)}
    assert (screened, confirmed) == ({0}, {10, 11, 12, 13, 14})
