"""What a release stored must open in every later one. The files in `formatN/` are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import localformer
from localformer.runs.decision import StoredRun
from localformer.runs.folder import RunFolder
from tests.support import DIGITS, command, metrics, result, rows, train

TINY = ("+model.extra.embed_dim=8", "+model.extra.depth=2")
AT_RANDOM = "model.identity_start=false"  # the default of formats 1 to 3
CLASSIFIER = (*DIGITS, *TINY, AT_RANDOM, "train.max_steps=8", "train.log_every=2")
SEGMENTER = (
    *("model=localformer_nano", "dataset=digit_scenes", "+model.extra.embed_dim=8", "train.max_steps=2"),
    *("head.channels=4", "head.auxiliary_channels=4", AT_RANDOM),
)


def declare_todays_code():
    """From format 4 on, a run knows its code. The tests below then show that the changes since were harmless."""
    for folder in (RunFolder(path.parent) for path in Path().glob("*/code.json")):
        if changed := StoredRun(folder.read_record().config, folder).other_code:
            command("accept", ".", changed.there.digest, changed.here.digest)


@pytest.fixture(autouse=True, params=[f"format{number}" for number in range(1, 9)])
def stored(isolated, request):
    shutil.copytree(Path(__file__).parent / request.param, ".", dirs_exist_ok=True)
    declare_todays_code()


def outputs(run):
    side = 32 if run == "segmenter" else 8
    with torch.no_grad():
        return localformer.load(run)(torch.arange(3 * side**2).sin().view(1, 3, side, side)).flatten()[
            :: 1 if side == 8 else 997
        ]


def assert_gives(run, name):
    expected = torch.tensor(json.loads(Path("outputs.json").read_text())[name])
    torch.testing.assert_close(outputs(run), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("run", "entry", "words"),
    [("classifier", "train_cls", CLASSIFIER), ("segmenter", "train_seg", SEGMENTER)],
)
def test_a_finished_run_gives_its_outputs_and_is_done(run, entry, words, capsys):
    assert_gives(run, run)
    command(entry, *words, f"run_dir={run}")
    assert "already done" in capsys.readouterr().out


def test_a_stopped_run_resumes_to_the_same_end(capsys):
    train(*CLASSIFIER, "run_dir=stopped")
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_gives("stopped", "classifier")
    resumed = [
        {key: line[key] for key in whole}
        for line, whole in zip(metrics("stopped"), metrics("classifier"), strict=True)
    ]
    assert resumed == [pytest.approx(line, abs=0.3) for line in metrics("classifier")]


def test_an_evaluation_keeps_its_cells_and_takes_more():
    before = result("evaluation")["cells"]
    command(
        "eval_extrapolation",
        "checkpoint=classifier",
        "runs_dir=.",
        "sizes=[12,16]",
        "resize=[grid]",
        "run_dir=evaluation",
    )
    assert result("evaluation")["cells"][:1] == before
    assert [row["size"] for row in rows("evaluation/extrapolation.csv")] == ["12", "16"]
