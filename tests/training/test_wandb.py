"""What the real wandb client wrote, read back from its offline files."""

import json
import os
import signal
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from localformer.classification.task import Classification
from tests.support import DIGITS, metrics, refusal, result, train

RUN = (*DIGITS, "train.max_steps=12", "train.log_every=2", "wandb.mode=offline")
BLOCK, HEADER = 2**15, 7


def records(path):
    """The file is a LevelDB log: a header, then fragments that never cross the end of a block."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at < len(data):
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        at += HEADER + length
        pending += data[at - length : at]
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(pending)
            pending = b""


def attempts(folder):
    """For each start of a run: its id, the lines that it logged and its exit code."""
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        lines = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
            for each in found
            if each.HasField("history")
        ]
        run, end = (
            next(getattr(each, key) for each in found if each.HasField(key)) for key in ("run", "exit")
        )
        yield run.run_id, lines, end.exit_code


@pytest.fixture(autouse=True)
def private_wandb(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))


def test_a_resumed_run_is_one_wandb_run_with_every_line(monkeypatch):
    loss, calls = Classification.loss, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(*arguments)

    monkeypatch.setattr(Classification, "loss", interrupted)
    with pytest.raises(SystemExit):
        train(*RUN, "run_dir=run")
    train(*RUN, "run_dir=run")
    (first_id, first, _), (second_id, second, code) = attempts("run")
    assert first_id == second_id == Path("run/wandb_id.txt").read_text()
    assert [line["step"] for line in first] == [2, 4]
    for mirrored, line in zip(first + second, metrics("run"), strict=True):
        assert {key: mirrored[key] for key in line} == line
    assert (second[-1]["top1"], code) == (result("run")["top1"], 0)


def test_each_job_of_a_sweep_is_a_run_and_a_crash_is_marked():
    assert "not finite" in refusal(train, "-m", *RUN, "optimizer.lr=1e-3,1e30")
    found = [attempt for folder in Path("runs/digits").iterdir() for attempt in attempts(folder)]
    assert len({name for name, _, _ in found}) == 2
    assert sorted(code for _, _, code in found) == [0, 1]


def test_wandb_is_off_unless_asked_for(trained):
    assert not list(trained.glob("wandb*"))
