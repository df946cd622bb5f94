"""What format 6 added: a scan records whether it has the convolution on the grid."""

import shutil
from pathlib import Path

import pytest

from tests.runs.test_stored import assert_gives
from tests.support import train

SCAN = (
    *(
        "model=scan_nano",
        "dataset=digits",
        "flatten=local2",
        "model.grid_conv=true",
        "model.merge_curves=true",
    ),
    *("model.kernel=3", "+model.extra.embed_dim=8", "+model.extra.depth=1", "+model.extra.state_size=2"),
    "train.max_steps=4",
)


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).parent / "format6", ".", dirs_exist_ok=True)


def test_a_scan_gives_its_outputs_and_is_done(capsys):
    for source in ("scans/merged", "timm:local-dir:export"):
        assert_gives(source, "scans/merged")
    train(*SCAN, "run_dir=scans/merged")
    assert "already done" in capsys.readouterr().out
