"""What format 5 added: the orders that a run read, the files that it may delete, earlier runs, and exports' images."""

import shutil
from pathlib import Path

import pytest

import localformer
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from localformer.runs.folder import RunFolder
from tests.runs.test_stored import CLASSIFIER, assert_gives, declare_todays_code
from tests.support import command, result, rows, train


@pytest.fixture(autouse=True)
def stored(isolated, own_imports):
    shutil.copytree(Path(__file__).parent / "format5", ".", dirs_exist_ok=True)
    yield
    CURVES.pop("rolled", None)


def register(shift):
    def rolled(height, width):
        return [(index - shift) % (height * width) for index in range(height * width)]

    localformer.curve(rolled)


@pytest.mark.parametrize("source", ["own/tuned", "timm:local-dir:export"])
def test_the_weights_keep_their_order_and_their_training_images(source):
    register(2)
    assert_gives(source, "own/tuned")
    shutil.copy("images/train/red/0.png", "images/val/red/copy.png")
    command("eval_extrapolation", f"checkpoint={source}", "dataset.root=images", "run_dir=scored")
    assert result("scored")["data"]["training_images_left_out"] == 1
    register(1)
    with pytest.raises(UserError, match="another order"):
        localformer.load(source)


def test_an_earlier_run_stands_below_the_run_that_it_made_way_for():
    command("compare", "own")
    codes = [line["row"].split(", ")[1] for line in rows("own/comparison.csv") if line["column"] == "top-1"]
    assert codes == [result(f"own/{run}")["code_digest"] for run in ("tuned", "tuned-earlier1")]


def test_a_stopped_run_still_knows_which_checkpoints_it_may_delete():
    declare_todays_code()
    assert RunFolder(Path("stopped")).earlier_checkpoints() == [Path("stopped/step-0.pt")]
    train(*CLASSIFIER, "run_dir=stopped")
    assert [path.name for path in Path("stopped").glob("*.pt")] == ["last.pt"]
