"""What format 4 added: a run's code, its earlier checkpoints, its training images and its chosen weights."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from localformer.provenance.source import _file_digest
from localformer.runs.folder import RunFolder
from tests.runs.test_stored import assert_gives, declare_todays_code, outputs
from tests.support import command, result, train


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).parent / "format4", ".", dirs_exist_ok=True)


def test_the_kept_source_still_has_the_recorded_digests():
    with zipfile.ZipFile(f"classifier/source-{result('classifier')['code_digest']}.zip") as kept:
        files = {name: kept.read(name) for name in kept.namelist()}
    assert (
        {name: _file_digest(text, "any.py") for name, text in files.items()}
        == RunFolder(Path("classifier")).read_code()
        == result("classifier")["code"]
    )


def test_a_run_goes_on_from_an_earlier_checkpoint():
    declare_todays_code()
    train("continue_from=stopped/step-0.pt", "run_dir=again")
    assert_gives("again", "classifier")


def test_a_fine_tuned_run_keeps_its_choice_its_training_images_and_its_declaration():
    expected = json.loads(Path("outputs.json").read_text())
    for source in ("tuned", "tuned/last.pt"):
        torch.testing.assert_close(outputs(source), torch.tensor(expected[source]), atol=1e-4, rtol=0)
    assert expected["tuned"] != expected["tuned/last.pt"]
    shutil.copy("images/train/red/0.png", "images/val/red/copy.png")
    command("eval_extrapolation", "checkpoint=tuned", "dataset.root=images", "run_dir=scored")
    assert result("scored")["data"]["training_images_left_out"] == 1
    assert [change.file for change in RunFolder(Path("tuned")).read_harmless()] == ["imports/note.py"]
