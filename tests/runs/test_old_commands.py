"""A command means today's recipe. An earlier release's run keeps its meaning, and is never written over."""

import shutil
from pathlib import Path

import pytest
import yaml

from localformer.cli.settings import compose
from localformer.runs.finding import run_path
from tests.runs.test_stored import AT_RANDOM, CLASSIFIER
from tests.support import checkpoint, command, refusal, result, table, train

FORMAT_1 = Path(__file__).parent / "format1"
OLD_NAME = "runs/digits/localformer_nano-hilbert-fbdb23cc-seed0"  # as format 3 named the stored classifier


def stored_as(name, folder, change):
    """A copy of a stored run, as if its command had had other settings."""
    shutil.copytree(FORMAT_1 / name, folder)
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    change(settings)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder.resolve()


@pytest.mark.parametrize("release", ["format1", "format2", "format3"])
def test_a_random_start_keeps_its_meaning_under_the_new_default(release, capsys):
    default = [word for word in CLASSIFIER if word != AT_RANDOM]
    shutil.copytree(FORMAT_1.with_name(release) / "classifier", old := Path(OLD_NAME))
    train(*default, "seed=1")
    train(*default)
    assert "already done" not in capsys.readouterr().out
    train(*CLASSIFIER)
    assert f"{old} is already done" in capsys.readouterr().out
    assert "model.identity_start: False there, True here" in refusal(train, *default, f"run_dir={old}")
    command("compare", "runs")
    cells = table("runs/comparison.csv")
    assert [cells["digits", start, "top-1"]["n"] for start in ("false", "true")] == ["1", "2"]
    train(f"continue_from={old}", "train.max_steps=9", "run_dir=longer")
    assert checkpoint("longer")["config"]["model"]["identity_start"] is False


def test_the_start_names_only_the_runs_that_it_changes():
    def path(*words):
        return run_path(compose("train_cls", ["dataset=digits", *words]))

    assert path("model=localformer_nano") == path("model=localformer_nano", "model.identity_start=true")
    for words, is_changed in (
        (["model=vit_nano"], False),
        (["model=mixer_nano"], False),
        (["model=localformer_nano", "model.aggregator=false"], False),
        (["model=localformer_nano", "init=hf:some/vit"], False),
        (["model=localformer_nano", "init=hf:some/vit", "model.residual=false"], True),
        (["model=vit_nano", "model.aggregator=true"], True),
    ):
        assert (path(*words) != path(*words, AT_RANDOM)) == is_changed, words


def test_a_run_of_an_old_recipe_resumes_from_its_own_settings_and_its_old_command_leaves_it_alone():
    words = (*CLASSIFIER, "init=hf:some/weights")
    folder = Path("runs/digits/localformer_nano-hilbert-01234567-seed0")
    folder = stored_as("stopped", folder, lambda settings: settings.update(init="hf:some/weights"))
    before = (folder / "last.pt").read_bytes()
    assert run_path(compose("train_cls", words)) != folder
    assert "optimizer.lr: 0.002 there, 3e-05 here" in refusal(train, *words, f"run_dir={folder}")
    assert (folder / "last.pt").read_bytes() == before
    train("--config-path", folder, "--config-name", "config", f"run_dir={folder}")
    assert result(folder)["top1"] == pytest.approx(result(FORMAT_1 / "classifier")["top1"], abs=0.3)
