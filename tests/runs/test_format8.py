"""What format 8 added: an ablation, its export, and digests of the definitions that a run reaches."""

import shutil
import sys
from pathlib import Path

import pytest

from localformer.ablations import ABLATIONS
from localformer.runs.decision import StoredRun
from localformer.runs.folder import RunFolder
from localformer.user_modules import import_modules
from tests.runs.test_stored import TINY, assert_gives, declare_todays_code
from tests.support import DIGITS, train

ABLATED = (*DIGITS, *TINY, "imports=[ideas.py]", "model.ablation=leaky", "+model.ablation_args.slope=0.5")


@pytest.fixture(autouse=True)
def stored(isolated, own_imports):
    shutil.copytree(Path(__file__).parent / "format8", ".", dirs_exist_ok=True)
    sys.modules.pop("ideas", None)
    yield
    sys.modules.pop("ideas", None)
    ABLATIONS.clear()


def test_an_ablated_run_and_its_export_give_their_outputs():
    import_modules(["ideas.py"])
    for source in ("ablated/finished", "timm:local-dir:export"):
        assert_gives(source, "ablated/finished")


def test_it_resumes_to_the_same_end():
    shutil.move("ablated/stopped", "half")
    declare_todays_code()
    train(*ABLATED, "train.max_steps=8", "run_dir=half")
    assert_gives("half", "ablated/finished")


def test_the_digests_of_the_users_file_are_todays():
    folder = RunFolder(Path("ablated/finished"))
    assert "ideas.py" not in str(StoredRun(folder.read_record().config, folder).other_code)
