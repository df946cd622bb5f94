import os
import signal
from pathlib import Path

import pytest
import torch
from scipy import stats

import localformer
import localformer.models
from localformer.classification import scoring
from localformer.classification.evaluation import classify
from localformer.data.datasets import read_digits
from localformer.data.loader import BatchLoader
from localformer.measures import drift
from localformer.training.context import StopFlag, Stopped
from localformer.training.ranks import Ranks
from tests.support import DIGITS, command, image_folder, refusal, result, rows, train


def evaluate(*arguments):
    command("eval_extrapolation", *arguments)


@pytest.mark.parametrize(("curve", "expected"), [("zigzag", 0.320), ("hilbert", 0.079)])
def test_resizing_cell_centres_along_the_sequence_gives_the_curves_drift(curve, expected):
    def centres(side):
        axis = (torch.arange(side) + 0.5) / side
        return torch.cartesian_prod(axis, axis)

    shape = {"img_size": 14, "patch_size": 1, "embed_dim": 2, "num_heads": 1, "depth": 1}
    model = localformer.models.Localformer(curve, aggregator=False, resize="sequence", **shape)
    model.pos_embed.data = torch.cat([torch.full((1, 2), 7.0), centres(14)])[None]
    model.set_input_size(24)
    prefix, cells = model.pos_embed.data[0].split([1, 24 * 24])
    moved = float((cells - centres(24)).norm(dim=1).mean())
    grids = [part for side in (14, 24) for part in (localformer.order(curve, side, side), (side, side))]
    assert moved == pytest.approx(drift(*grids), abs=1e-6)
    assert moved == pytest.approx(expected, abs=1e-3)
    assert prefix.tolist() == [[7, 7]]


def test_scores_are_the_runs_own_and_agree_with_the_images(trained):
    evaluate(f"checkpoint={trained}", "sizes=[8,12]", "run_dir=out")
    cells, images = rows("out/extrapolation.csv"), rows("out/per_image.csv")
    assert list(cells[0]) == ["size", "resize", "flatten", "top1", "top5", "num_images"]
    assert float(cells[0]["top1"]) == result(trained)["top1"]
    hits = {name: [100 * (image[name] == "1") for image in images] for name in list(images[0])[1:]}
    assert [float(cell["top1"]) for cell in cells] == pytest.approx(
        [sum(x) / 360 for x in hits.values()], abs=1e-3
    )
    line = rows("out/comparisons.csv")[-1]
    interval = stats.ttest_rel(hits[line["cell"]], hits[line["minus"]]).confidence_interval()
    assert (float(line["low95"]), float(line["high95"])) == pytest.approx(interval, abs=1e-3)
    assert Path("out/extrapolation.png").exists()


def test_a_plain_evaluation_speaks_of_no_other_size(trained, capsys):
    evaluate(f"checkpoint={trained}", "run_dir=out")
    said = capsys.readouterr().out
    assert said.startswith(f"top-1 {result(trained)['top1']:.2f}")
    assert not any(word in said for word in ("grid", "hilbert", "extrapolation"))
    assert {path.name for path in Path("out").glob("*.csv")} == {"per_class.csv", "per_image.csv"}
    hits = [image["rank"] == "1" for image in rows("out/per_image.csv")]
    assert 100 * sum(hits) / len(hits) == result(trained)["top1"]


def test_an_interrupted_evaluation_keeps_its_cells_and_two_ranks_agree(trained, monkeypatch):
    words, score, scored = (f"checkpoint={trained}", "sizes=[10,12]"), scoring._score, []

    def interrupted(saved, cell, *rest):
        scored.append(cell)
        if len(scored) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return score(saved, cell, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(scoring, "_score", interrupted)
        with pytest.raises(SystemExit, match="143"):
            evaluate(*words, "run_dir=cut")
        evaluate(*words, "run_dir=cut")
    assert (len(scored), len(set(scored))) == (5, 4)
    evaluate(*words, "devices=2", "run_dir=two")
    assert rows("cut/per_image.csv") == rows("two/per_image.csv")


def test_a_vit_is_scored_under_any_curve_from_val_alone():
    train("model=vit_nano", *DIGITS[1:], "train.max_steps=2", "run_dir=vit")
    image_folder("root/val", 2, {"7": (9, 9, 9)})
    evaluate("checkpoint=vit", "dataset.root=root", "sizes=12", "flatten=[zigzag,morton]", "run_dir=out")
    assert [line["num_images"] for line in rows("out/extrapolation.csv")] == ["2"] * 4


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["sizes=[13]"], "such as 12"),
        (["sizes=[12]", "flatten=zigzag"], "trained on the hilbert"),
    ],
)
def test_what_cannot_be_scored_is_refused(trained, words, fix):
    assert fix in refusal(evaluate, f"checkpoint={trained}", *words)


def test_ranks_agree_on_a_stop_before_they_sum_their_counts(trained):
    """This rank has had no signal, and has no image left. Another has had one."""
    met = []

    class OneOfTwo(Ranks):
        def max(self, value):
            met.append(value)
            return signal.SIGTERM

    loader = BatchLoader(
        read_digits().val.select(slice(1)), localformer.load(trained).preprocess, torch.device("cpu")
    )
    with pytest.raises(Stopped):
        classify(
            localformer.load(trained), loader, 8, OneOfTwo(torch.device("cpu"), 0, 2), trained, StopFlag()
        )
    assert met == [0]
