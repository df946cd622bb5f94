"""Against a real slurmctld and slurmd. Nothing here is a mock."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path

import pytest
import torch

from localformer.cli.settings import compose
from localformer.launch.jobs import Job, Submission, survey
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from tests.support import (
    DATA,
    DIGITS,
    REPO,
    assert_same_weights,
    checkpoint,
    make,
    metrics,
    need,
    refusal,
    result,
    started,
    tables,
    train,
    wait_until,
)

SWEEP = ("-m", "launcher=slurm", *DIGITS)
ON_TWO = (*DIGITS, "train.max_steps=44", "train.log_every=2", "train.eval_every=44", "model.drop_path=0.1")


def on_one_thread(*words):
    """As the jobs train, so that the weights can be the same to the bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train(*words)
    finally:
        torch.set_num_threads(threads)


def ask(*words):
    return subprocess.check_output(words, text=True)


def jobs(fields):
    """Every job of the arrays that were submitted from this folder."""
    names = ",".join(f"{path.parent.name}-{path.name}" for path in Path("runs/.sweeps").glob("*/[0-9]*"))
    listing = ask("squeue", "--noheader", "--array", "--states=all", f"--name={names}", f"--format={fields}")
    return sorted(listing.splitlines())


def test_slurm_array_sweep_survives_ctrl_c_and_duplicates_nothing(slurm):
    Path("site.yaml").write_text(
        "cpus: 1\nthrottle: 2\ntime: 1-00:00:00\nsetup: echo in ${SLURM_JOB_NAME} >> ran\n"
    )
    # The GPUs are placeholders.
    Path("on_the_cpu.py").write_text("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    sweep = (
        *SWEEP,
        "imports=[on_the_cpu]",
        "flatten=zigzag,hilbert",
        "train.max_steps=3",
        "hydra.launcher.comment=mine",
    )
    with started(*sweep) as process:
        assert any("Submitted 2 job(s)" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        process.wait(30)
    assert not list(Path("runs").glob("digits/*/result.json"))
    train(*sweep)
    done = [result(folder)["config"] for folder in Path("runs/digits").iterdir()]
    assert sorted(each["flatten"]["name"] for each in done) == ["hilbert", "zigzag"]
    assert jobs("%K %l") == [f"{index} 1-00:00:00" for index in range(2)]
    (array,) = set(jobs("%F"))
    request = ask("scontrol", "show", "job", f"{array}_0")
    assert "ArrayTaskThrottle=2" in request
    assert "gpu:4" in request
    assert "Comment=mine" in request
    assert "wckey" not in next(Path("runs/.sweeps").glob("*/0/*.sh")).read_text()
    assert Path("ran").read_text().count("in localformer-") == 2


def test_slurm_time_limit_and_requeue_end_with_the_weights_of_an_uninterrupted_run(slurm):
    run = (*DIGITS, "train.max_steps=80", "train.log_every=5", "train.eval_every=80", "model.drop_path=0.1")
    with started(*SWEEP[:2], *run) as cut:
        log = wait_until(lambda: next(Path("runs").glob("digits/*/train.log"), None))
        (job,) = wait_until(lambda: jobs("%i"))
        reached = [0]
        for interruption in (["scancel", "--signal=USR2", job], ["scontrol", "requeue", job]):
            wait_until(lambda: f"step {reached[-1] // 5 * 5 + 10}/" in log.read_text())
            ask(*interruption)
            wait_until(lambda: log.read_text().count("Stopped and saved") == len(reached))
            reached.append(checkpoint(log.parent)["step"])
        assert cut.wait(180) == 0
    assert reached[0] < reached[1] < reached[2] < 80
    assert "Restarts=2" in ask("scontrol", "show", "job", job)
    on_one_thread(*run, "runs_dir=whole")
    (uninterrupted,) = Path("whole/digits").iterdir()
    assert_same_weights(log.parent, uninterrupted)
    assert metrics(log.parent) == metrics(uninterrupted)


@pytest.fixture(scope="module")
def two_local_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    train(*ON_TWO, "train.devices=2", f"run_dir={folder}")
    return folder


def test_each_task_of_a_users_srun_is_a_rank(slurm, two_local_ranks):
    srun = ("srun", "--ntasks-per-node=2", "--kill-on-bad-exit", sys.executable, REPO / "train_cls.py")
    assert ask(*srun, *ON_TWO, "run_dir=run").count("Done") == 1
    assert result("run")["hardware"]["ranks"] == 2
    assert_same_weights("run", two_local_ranks)


def test_two_nodes_are_requeued_and_end_with_the_weights_of_two_local_ranks(slurm, two_local_ranks):
    with started(*SWEEP[:2], *ON_TWO, "slurm.nodes=2", "slurm.partition=both") as sweep:
        metrics_file = wait_until(lambda: next(Path("runs").glob("digits/*/metrics.jsonl"), None))
        (job,) = jobs("%i")
        ask("scancel", "--signal=USR2", job)
        assert sweep.wait(240) == 0, sweep.stdout.read()
    assert all(part in ask("scontrol", "show", "job", job) for part in ("Restarts=1", "NodeList=node[1-2]"))
    assert "Resuming after step" in metrics_file.with_name("train.log").read_text()
    assert_same_weights(metrics_file.parent, two_local_ranks)


def test_slurm_reports_a_failing_job_as_failed_also_when_it_is_submitted_from_a_job(slurm, monkeypatch):
    # srun refuses the last two together.
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"):
        monkeypatch.setenv(name, "1")
    message = refusal(train, *SWEEP, "train.max_steps=8", "optimizer.lr=1e-3,1e30")
    (failed,) = (path.parent for path in Path("runs").glob("digits/*/failure.txt"))
    assert f"failed    {failed.resolve()}" in message
    assert "not finite" in message
    assert str(failed / "train.log") in message
    assert len(list(Path("runs").glob("digits/*/result.json"))) == 1
    wait_until(lambda: jobs("%K %T") == ["0 COMPLETED", "1 FAILED"], 30)


GATE = """
import time
from pathlib import Path

import weighting
from localformer.classification.task import Classification

real_loss, calls = Classification.task_loss, []


def loss(task, *arguments):
    calls.append(None)
    while len(calls) == 3 and Path("closed").exists():
        Path(f"waiting-{task.metadata.architecture.name}").touch()
        time.sleep(0.1)
    return real_loss(task, *arguments) * weighting.WEIGHT


Classification.task_loss = loss
"""


def gate(weight):
    """A user's module that holds each run in its third step while the file `closed` exists, and its helper."""
    Path("gate.py").write_text(GATE)
    Path("weighting.py").write_text(f"WEIGHT = {weight}\n")
    Path("closed").touch()


def both_wait():
    return wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2)


def some_cifar(root):
    need((DATA / "cifar10-jpeg.tar.xz").exists(), "needs the sample data cifar10-jpeg.tar.xz")
    Path(root).mkdir()
    ask("tar", "xf", DATA / "cifar10-jpeg.tar.xz", "-C", root, "--wildcards", "*/000?.jpg")


def test_one_submission_outlives_its_submitter_an_edit_and_a_preemption(slurm):
    for folder in ("localformer", "analysis"):
        shutil.copytree(REPO / folder, f"checkout/{folder}", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPO / "Makefile", "checkout")
    some_cifar("data")
    gate(1)
    words = ("table4", "table6", "SCALE=small", "SEEDS=0")
    words += ("ARGS=imports=[gate] train.epochs=6 train.batch_size=50",)
    environment = os.environ | {"PYTHONPATH": str(Path("checkout").resolve()), "OMP_NUM_THREADS": "1"}
    line = ["make", "-f", "checkout/Makefile", f"PYTHON={sys.executable}", *words, "RUN=slurm"]
    with subprocess.Popen(
        line, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as own:
        said = "".join(takewhile(lambda text: "Submitted 8 job(s)" not in text, own.stdout))
        os.killpg(own.pid, signal.SIGKILL)
    assert said.count("In all: 8 job(s)") == 1
    Path("checkout/localformer/classification/task.py").write_text("raise SystemExit('edited')")
    Path("weighting.py").unlink()

    both_wait()
    ask("sbatch", "--partition=urgent", "--wrap=true")
    wait_until(lambda: re.search(r"PreemptTime=\d", ask("scontrol", "show", "jobs")))
    time.sleep(1)  # the signal is on its way
    Path("closed").unlink()
    wait_until(lambda: not ask("squeue", "--noheader"), 400)
    assert jobs("%T") == ["COMPLETED"] * 8
    logs = {path.parent: path.read_text() for path in Path("runs").glob("*/*/train.log")}
    [preempted] = [run for run, log in logs.items() if "Stopped and saved after step 3" in log]
    assert len(logs) == 6
    assert "Resuming after step 3" in logs[preempted]

    # The user's module multiplies the loss by 1, so the same run without it is the undisturbed one.
    on_one_thread("--config-path", preempted, "--config-name", "config", "imports=[]", "run_dir=whole")
    assert_same_weights(preempted, "whole")
    Path("weighting.py").write_text("WEIGHT = 1\n")
    again = make(*words, "RUN=slurm")
    assert again.returncode == 0, again.stderr
    assert not any(text in again.stdout for text in ("Submitted", "not run"))


def test_a_cancelled_job_stays_away_and_jobs_end_with_the_cause_of_their_parent(slurm, capsys):
    gate("float('nan')")
    words = ("--scale=smoke", "--seeds=0", "--args=imports=[gate]")
    with started("table6", *words, "--run=slurm", entry="analysis/tables.py") as submitter:
        both_wait()
        tables("status", *words)
        status = capsys.readouterr().out
        assert "2 running, 6 pending" in status
        assert "pending (Dependency)" in status
        cancelled = next(job for job in jobs("%i %T") if "RUNNING" in job).split()[0]
        ask("scancel", cancelled)
        Path("closed").unlink()
        said = submitter.communicate(timeout=180)[0]
    assert submitter.returncode == 1
    assert len(re.findall(r"It needs \S+localformer_nano\S+ which failed: The loss is not finite", said)) == 3
    assert len(re.findall(r"It needs \S+vit_nano\S+ which failed", said)) == 3
    assert re.search(r"continue_from=\S+step-0.pt .*launcher=slurm -m", said)
    assert all(part in ask("scontrol", "show", "job", cancelled) for part in ("=CANCELLED", "Restarts=0"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((*SWEEP, "slurm.partition=nowhere"), "invalid partition"),
        (SWEEP[1:], "-m"),
        ((*SWEEP, "runs_dir=runs/%j"), "would expand the %j"),
    ],
)
def test_slurm_request_that_cannot_work_trains_nothing(slurm, words, said):
    assert said in refusal(train, *words)
    assert not list(Path("runs").glob("digits/*/*"))


def test_doctor_in_a_job_with_the_users_module(slurm):
    Path("step.py").write_text("import os; os.system('scontrol show step $SLURM_JOB_ID.0 > step.txt')")
    own = f"slurm.cpus=2 imports=[step,{REPO}/examples/my_ideas.py] model=timm model.name=scan_gru flatten=outwards"
    done = make("doctor", "RUN=slurm", f"ARGS={own} dataset=digits --seconds=0")
    assert done.returncode == 0, done.stdout + done.stderr
    for part in ("2 were asked for", "resumed at step 3", "job(s) of 24:00:00", "The run should work"):
        assert part in done.stdout
    assert " CPUs=2 " in Path("step.txt").read_text()
    assert not [path for path in Path("runs").rglob("*") if path.is_file()]


def test_a_job_that_has_just_completed_is_not_failed_while_its_result_is_on_its_way(slurm, monkeypatch):
    config = compose("train_cls", DIGITS)
    Submission("just-completed", 0, "logs").write(RunFolder(run_path(config)))
    ask("sbatch", "--job-name=just-completed", "--wrap=true")
    wait_until(lambda: "COMPLETED" in ask("squeue", "--states=all", "--name=just-completed", "--format=%T"))
    assert survey([Job(config)])[0].name == "running"
    monkeypatch.setattr("localformer.launch.jobs.FILE_DELAY_SECONDS", 0)
    assert survey([Job(config)])[0].name == "failed"
