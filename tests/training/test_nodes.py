"""Two nodes that would not train the same run both stop, and both say why."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from localformer.cli.settings import compose
from localformer.errors import UserError
from localformer.runs.record import Facts, RunRecord
from localformer.training.agreement import refuse_differences
from tests.support import DIGITS, TINY, checkpoint, image_folder, stop_at, two_nodes

RUN = (*DIGITS, *TINY, "train.max_steps=4", "run_dir=run")
OWN = (*RUN, "dataset=folder", "dataset.image_size=8")


def assert_both_stop(first, second, *said):
    statuses, outputs = two_nodes(first, second)
    assert 0 not in statuses
    for output in outputs:
        [error] = [part for part in output.split("Error: ")[1:] if "ChildFailed" not in part[:200]][:1]
        assert [words for words in said if words not in error] == [], output
    assert not Path("run/result.json").exists()


def test_another_learning_rate():
    assert_both_stop(RUN, [*RUN, "optimizer.lr=1e-4"], "optimizer.lr: 0.002 on node 0", "0.0001 on node 1")
    assert not Path("run").exists()


def test_another_split_of_the_images():
    image_folder("first/train"), image_folder("first/val")
    shutil.copytree("first", "second")
    Path("second/train/red/0.png").replace("second/val/red/moved.png")
    assert_both_stop(
        [*OWN, "dataset.root=first"],
        [*OWN, "dataset.root=second"],
        "data.train: 12 on node 0",
        "11 on node 1",
    )


def test_a_run_folder_that_is_not_shared():
    stop_at(2, *RUN)
    assert_both_stop(RUN, [*RUN, "run_dir=local"], "step 2", "nothing on node 1", "same run folder")
    assert checkpoint("run")["step"] == 2


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_node_without_the_dataset(lacking):
    """The first node also holds the store through which the other hears of it."""
    image_folder("images", 8)
    nodes = [[*OWN, f"dataset.root={'missing' if node == lacking else 'images'}"] for node in (0, 1)]
    statuses, outputs = two_nodes(*nodes)
    assert 0 not in statuses
    assert "missing, which is not a folder" in outputs[lacking]
    assert f"On node {lacking}" in outputs[1 - lacking]
    assert "missing, which is not a folder" in outputs[1 - lacking]


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"code": {"imports/ideas.py": "b"}}, "the code differs in ideas.py"),
        ({"init_digest": "b"}, "init_digest: a on first, b on second"),
        ({"orders": {"mine 2x2": "b"}}, "orders under the same name"),
        ({"precision": "fp16"}, "precision: bf16 on first, fp16 on second"),
    ],
)
def test_each_recorded_fact_is_compared_and_no_path_is(facts, said):
    known = Facts(init_digest="a", code={"imports/ideas.py": "a"}, orders={"mine 2x2": "a"}, precision="bf16")
    first, second = (
        RunRecord(compose("train_cls", [*OWN, f"dataset.root=/{node}/pets", f"init=/{node}/last.pt"]), known)
        for node in ("first", "second")
    )
    refuse_differences(first, second, "first", "second")
    with pytest.raises(UserError, match=said):
        refuse_differences(first, replace(second, facts=replace(known, **facts)), "first", "second")
