"""What format 7 added: Muon's state, bf16 on a CPU, and the published dataset that an export was trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.runs.test_stored import TINY, assert_gives, declare_todays_code, outputs
from tests.support import DIGITS, result, train

MUON = (*DIGITS, *TINY, "optimizer=muon", "model.drop_path=0.2", "dataset.holdout=0.2", "train.max_steps=8")


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).parent / "format7", ".", dirs_exist_ok=True)


def test_a_run_of_muon_gives_its_outputs_and_is_done(capsys):
    for source in ("muon/finished", "timm:local-dir:export"):
        assert_gives(source, "muon/finished")
    train(*MUON, "run_dir=muon/finished")
    assert "already done" in capsys.readouterr().out


def test_it_resumes_in_bf16_to_the_same_end():
    shutil.move("muon/stopped", "half")
    declare_todays_code()
    before = outputs("half")
    train(*MUON, "run_dir=half")
    assert result("half")["precision"] == "bf16"
    # CPUs round bf16 differently, so the end is compared with how far the last four steps move the outputs.
    expected = torch.tensor(json.loads(Path("outputs.json").read_text())["muon/finished"])
    assert (outputs("half") - expected).norm() < 0.1 * (before - expected).norm()


def test_an_export_knows_which_images_it_held_out():
    words = (DIGITS[0], "dataset=digits", "init=timm:local-dir:export", "train.max_steps=1", *TINY)
    for share in (0.2, 0.3):
        train(*words, f"dataset.holdout={share}", f"run_dir={share}")
        assert result(str(share))["num_images"] == result("muon/finished")["num_images"]
