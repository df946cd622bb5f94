"""A scan of format 5 had no convolution on the grid, and ignored `model.kernel=3`."""

import shutil
from pathlib import Path

import pytest

from localformer.cli.settings import compose
from localformer.runs.finding import run_path
from tests.runs.test_stored import assert_gives, declare_todays_code
from tests.support import result, train

SIZE = ("+model.extra.embed_dim=8", "+model.extra.depth=2", "+model.extra.state_size=2")
TODAYS = ("model=scan_nano", "dataset=digits", *SIZE, "train.max_steps=8", "runs_dir=.")
AS_BEFORE = (*TODAYS, "model.grid_conv=false")


@pytest.fixture
def run(isolated):
    shutil.copytree(Path(__file__).parent / "format5_scan", ".", dirs_exist_ok=True)
    return next(Path("digits").iterdir())


def test_its_run_and_its_export_give_their_outputs(run):
    assert_gives(run, "scan")
    assert_gives("timm:local-dir:export", "scan")


def test_only_the_earlier_settings_name_its_folder(run):
    assert run_path(compose("train_cls", AS_BEFORE)).name == run.name
    for changed in (TODAYS, (*AS_BEFORE, "model.kernel=3")):
        assert run_path(compose("train_cls", changed)).name != run.name


@pytest.mark.parametrize("words", [AS_BEFORE, ("--config-path", "stopped", "--config-name", "config")])
def test_a_stopped_run_resumes_to_the_same_end(run, words):
    declare_todays_code()
    train(*words, "run_dir=stopped")
    assert_gives("stopped", "scan")


@pytest.mark.parametrize("source", ["run", "export"])
def test_init_keeps_the_block_of_its_weights(run, source):
    init = run if source == "run" else "timm:local-dir:export"
    train(*TODAYS, f"init={init}", "train.max_steps=1", "run_dir=tuned")
    assert result("tuned")["architecture"]["arguments"]["grid_conv"] is False
