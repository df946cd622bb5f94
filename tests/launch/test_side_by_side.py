"""On a CPU, the nanos of a sweep share the cores, and nothing else about the sweep changes."""

import os
import signal
from pathlib import Path

from localformer.machine import physical_cores
from tests.support import DIGITS, TINY, assert_same_weights, need, started, wait_until

SWEEP = (
    "-m",
    *DIGITS,
    *TINY,
    "seed=0,1",
    "train.checkpoint_every=5",
    "train.epochs=4",
    "train.eval_every=88",
)


def sweep(*words):
    with started(*SWEEP, *words) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    return output


def test_both_jobs_run_at_once_stop_together_and_end_as_jobs_in_turn_do(monkeypatch):
    need(physical_cores() > 1, "needs two cores")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with started(*SWEEP) as process:
        wait_until(lambda: len(list(Path("runs/digits").glob("*/last.pt"))) == 2)
        os.kill(process.pid, signal.SIGTERM)
        assert process.communicate(timeout=60)[0].count("Stopped and saved") == 2
        assert process.returncode == 128 + signal.SIGTERM
    output = sweep()
    assert (
        output.rindex("Started") < output.index("Resuming") < output.index("Done") < output.rindex("Resuming")
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert "Started" not in sweep("runs_dir=in_turn")
    for run in Path("runs/digits").iterdir():
        assert_same_weights(run, Path("in_turn/digits", run.name))
