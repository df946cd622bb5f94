"""A run that breaks says why, and loses nothing."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from localformer.cli.settings import compose
from localformer.launch.jobs import Job, survey
from localformer.runs.failures import explain
from localformer.runs.folder import RunFolder
from localformer.training import processes
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    assert_same_weights,
    command,
    image_folder,
    metrics,
    refusal,
    result,
    stop_at,
    train,
    wait_until,
)

RUN = (*DIGITS, *TINY, "train.max_steps=6", "train.checkpoint_every=2", "train.log_every=1")
FAULTS = f"imports=[{REPO}/tests/training/faults.py]"
OWN = (
    "model=vit_nano",
    *TINY,
    "dataset=folder",
    "dataset.image_size=8",
    "train.batch_size=4",
    "train.max_steps=6",
)


def state(*words):
    return survey([Job(compose("train_cls", words))])[0]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(*RUN, f"run_dir={folder}")
    return folder


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "Rank 1 failed: ZeroDivisionError: a bug of the user's"),
        ("kill", "Rank 1 was killed by SIGKILL"),
    ],
)
def test_a_rank_fails_with_its_own_cause_and_the_sweep_goes_on(monkeypatch, fault, cause):
    monkeypatch.setenv("FAULT", fault)
    # Only the first job has a rank 1. The number of ranks names no folder, so the seed follows it.
    seeded = "seed=${train.devices}"
    assert cause in refusal(train, "-m", *RUN, FAULTS, seeded, "train.devices=2,1")
    assert state(*RUN, FAULTS, "seed=1").name == "done"
    failed = state(*RUN, FAULTS, "seed=2")
    assert (failed.name, failed.detail.startswith(cause)) == ("failed", True)
    (note,) = Path("runs").glob("*/*/failure.txt")
    assert ("faults.py" in note.read_text()) == (fault == "raise")  # the traceback


def test_a_full_gpu_comes_with_the_fix():
    assert "Halve train.micro_batch_size" in explain(torch.OutOfMemoryError("CUDA out of memory."))


def test_killing_a_sweep_ends_its_training():
    words = [
        REPO / "analysis/tables.py",
        "table4",
        "--scale=smoke",
        "--run=local",
        "--args=train.epochs=9999",
    ]
    with subprocess.Popen(
        [sys.executable, *words], start_new_session=True, env=os.environ | {"PYTHONPATH": str(REPO)}
    ) as sweep:
        try:
            folder = RunFolder(wait_until(lambda: next(Path("runs").glob("*/*/metrics.jsonl"), None)).parent)
            sweep.kill()
            wait_until(lambda: not folder.is_claimed(), 60)
        finally:
            subprocess.run(["pkill", "-KILL", "-g", str(sweep.pid)], check=False)
    assert "Stopped and saved" in folder.log.read_text()


def test_gpus_that_cannot_be_used_are_an_error_and_leave_no_run(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(processes, "driver_report", lambda: ("535.104.05", ["A100"] * 4))
    message = refusal(train, *RUN)
    assert all(
        part in message
        for part in ("4 GPU(s)", "535.104.05", f"CUDA {torch.version.cuda or 'none'}", "whl/cu126")
    )
    assert not Path("runs").exists()


def test_a_v100_needs_the_older_wheel(monkeypatch):
    facts = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_120"],
        "get_device_capability": (7, 0),
        "get_device_name": "V100",
    }
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match=r"(?s)no kernels for the V100.*cu126"):
        processes.check_gpus()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path)["model"]["pos_embed"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 5000), Path.unlink])
def test_a_damaged_checkpoint_falls_back_aloud_to_the_one_before(whole, spoil, capsys):
    stop_at(5, *RUN, "run_dir=run")
    spoil(Path("run/last.pt"))
    train(*RUN, "run_dir=run")
    said = capsys.readouterr().out
    assert "goes back to previous.pt" in said
    assert "Resuming after step 4" in said
    assert_same_weights("run", whole)
    assert metrics("run") == metrics(whole)


def test_a_flipped_bit_is_never_loaded(whole):
    flip_a_bit(Path(shutil.copy(whole / "last.pt", ".")))
    assert "checksum" in refusal(command, "eval_extrapolation", "checkpoint=last.pt")


@pytest.mark.parametrize("content", [b"\0\xff\0\n", b"[1]\n", b'{"format_version": 1}\n'])
def test_damaged_files_are_named_and_hide_no_other_run(whole, content):
    stop_at(3, *RUN, "run_dir=run")
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(content)
    assert state(*RUN, "run_dir=run").name == "missing"
    assert state(*RUN, "run_dir=run").detail.startswith("stopped at epoch 0.1, step 3, 0:00:")
    Path("run/config.yaml").write_bytes(content)
    broken, done = survey([Job(compose("train_cls", [*RUN, f"run_dir={run}"])) for run in ("run", whole)])
    assert (broken.name, done.name) == ("failed", "done")
    assert "config.yaml is damaged" in broken.detail
    assert "config.yaml is damaged" in refusal(train, *RUN, "run_dir=run")
    Path("run/config.yaml").unlink()
    assert "seed: 0 there, 1 here" in refusal(train, *RUN, "run_dir=run", "seed=1")
    train(*RUN, "run_dir=run")
    assert_same_weights("run", whole)
    command("eval_extrapolation", "checkpoint=run", "run_dir=out")
    Path("out/cells.json").write_bytes(content)
    assert "cells.json is damaged" in refusal(command, "eval_extrapolation", "checkpoint=run", "run_dir=out")


@pytest.mark.parametrize("name", ["train_cls", "eval_extrapolation"])
@pytest.mark.parametrize("file", ["config.yaml", "best.pt", "per_class.csv"])
def test_a_folder_of_the_users_files_is_no_run_dir(whole, name, file):
    Path("mine").mkdir()
    Path("mine", file).write_text("lr: 1\n")
    words = (*(RUN if name == "train_cls" else [f"checkpoint={whole}"]), "run_dir=mine")
    assert f"is not the folder of a run, and holds other files, such as {file}" in refusal(
        command, name, *words
    )
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {file: "lr: 1\n"}
    if file == "config.yaml":
        command(name, *words, "overwrite=true")
        command(name, *words)
        assert result("mine")["config"]["run_dir"].endswith("mine")


def never_saved(*words):
    refusal(train, *RUN, "optimizer.lr=1e30", "train.checkpoint_every=99", "run_dir=run", *words)


def test_a_new_run_keeps_nothing_of_an_attempt_that_never_saved(whole):
    never_saved(f"init={whole}")
    assert {path.name for path in Path("run").glob("*.pt")} == {"best.pt", "step-0.pt"}
    train(*RUN, "run_dir=run")
    assert [path.name for path in Path("run").glob("*.pt")] == ["last.pt"]


def test_a_run_deletes_no_file_of_the_users(whole):
    Path("run").mkdir()
    theirs = [Path("run", name) for name in ("source-photos.zip", "step-100.pt", "ema.pt", "best.pt")]
    for path in theirs:
        shutil.copy(whole / "last.pt", path)
    never_saved("overwrite=true")
    stop_at(3, *RUN, "run_dir=run")
    train(*RUN, "run_dir=run")
    assert {path.read_bytes() for path in theirs} == {(whole / "last.pt").read_bytes()}


def test_no_job_takes_the_folder_of_the_checkpoint_that_it_needs(whole):
    never_saved(f"init={whole}")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for more in ((), ("overwrite=true",)):
        words = ("eval_extrapolation", "checkpoint=run/best.pt", "run_dir=run", *more)
        assert "is the folder of a training run" in refusal(command, *words)
    assert "would delete it" in refusal(train, *RUN, "init=run/best.pt", "run_dir=run")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_a_full_disk_under_the_metrics_is_no_traceback(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("localformer.training.progress.append_metrics", full)
    assert "No space left on device. Free some space" in refusal(train, *RUN)


def test_a_refused_command_leaves_a_stopped_run_as_it_was():
    stop_at(2, *OWN, f"dataset.root={image_folder('images')}", "run_dir=run")
    before = Path("run/config.yaml").read_text()
    Path("images/red/0.png").unlink()
    assert "dataset.skip" in refusal(train, *OWN, "dataset.root=images", "run_dir=run", "train.workers=1")
    assert (Path("run/config.yaml").read_text(), Path("run/failure.txt").exists()) == (before, False)


def test_a_run_goes_on_without_an_image_that_went_bad_and_records_it(monkeypatch):
    monkeypatch.setattr("localformer.data.loader.RESIDENT_BYTES", 0)
    image_folder("root/train")
    image_folder("root/val", 2)
    (bad := Path("root/val/red/1.png")).write_text("damaged")
    words = (*OWN, "dataset=imagenet", "dataset.root=root", "run_dir=run")
    words = [word for word in words if word != "dataset=folder"]
    assert "dataset.skip=FILE" in refusal(train, *words)
    bad.unlink()
    Path("root/train/blue/2.png").unlink()
    Path("skip.txt").write_text(f"{bad.resolve()}\ntrain/blue/2.png\n")
    train(*words, "dataset.skip=skip.txt")
    assert result("run")["data"]["skipped"] == ["train/blue/2.png", "val/red/1.png"]
    assert result("run")["num_images"] == 5


def test_a_run_resumes_after_its_project_is_renamed_and_its_init_deleted(whole, monkeypatch, capsys):
    image_folder("project/images")
    shutil.copytree(whole, "project/start")
    words = ("model=localformer_nano", *OWN[1:], "dataset.root=images", "init=start")
    monkeypatch.chdir("project")
    stop_at(2, *words)
    shutil.rmtree("start")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("renamed")))
    train(*words)
    train(*words)
    said = capsys.readouterr().out
    assert "Resuming after step 2" in said
    assert "already done" in said
    assert len(list(Path("runs/folder").iterdir())) == 1


def test_a_pass_that_cannot_fit_is_refused_before_the_first_step(monkeypatch):
    monkeypatch.setattr("localformer.training.plan.total_memory", lambda _: 10**5)
    assert "Halve train.micro_batch_size" in refusal(train, *RUN)
