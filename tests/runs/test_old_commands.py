"""The commands of the first release find their runs, although some settings now give another name or recipe."""

import shutil
from pathlib import Path

import pytest
import yaml

from localformer.cli.settings import compose
from localformer.runs.paths import run_path
from tests.runs.test_stored import CLASSIFIER, SEGMENTER
from tests.support import command, result, train

FORMAT_1 = Path(__file__).parent / "format1"


def stored_as(name, folder, change):
    """A copy of a stored run, as if its command had had other settings."""
    shutil.copytree(FORMAT_1 / name, folder)
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    change(settings)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder.resolve()


def test_a_segmentation_run_is_found_under_a_digest_that_left_out_its_pass(capsys):
    folder = Path("runs/digit_scenes/localformer_nano-hilbert-01234567-seed0")
    stored_as("segmenter", folder, lambda settings: None)
    command("train_seg", *SEGMENTER)
    assert f"{folder} is already done" in capsys.readouterr().out
    assert run_path(compose("train_seg", [*SEGMENTER, "train.micro_batch_size=2"])) != folder.resolve()


@pytest.mark.parametrize("place", [(), ("run_dir=runs/digits/localformer_nano-hilbert-01234567-seed0",)])
def test_a_run_with_init_resumes_under_its_old_recipe_and_is_found_again(place):
    words = (*CLASSIFIER, "init=hf:some/weights", *place)
    folder = Path("runs/digits/localformer_nano-hilbert-01234567-seed0")
    folder = stored_as("stopped", folder, lambda settings: settings.update(init="hf:some/weights"))
    train(*words)
    assert result(folder)["top1"] == pytest.approx(result(FORMAT_1 / "classifier")["top1"], abs=0.3)
    again, other = (compose("train_cls", [*words, f"seed={seed}"]) for seed in (0, 1))
    assert (run_path(again), again.optimizer.lr, other.optimizer.lr) == (folder, 2e-3, 3e-5)
