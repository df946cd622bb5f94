import os
import shutil
from pathlib import Path

import pytest
import torch

from localformer.classification.task import Classification
from localformer.launch.findings import hang_findings
from tests.support import DIGITS, TINY, command, image_folder, stop_at, train


def report(capsys, *words):
    """The status and the text of each topic, and the exit status."""
    code = 0
    try:
        command("doctor", *words, "--seconds=0.1")
    except SystemExit as ended:
        code = ended.code
    text = capsys.readouterr().out.replace("\n" + " " * 20, " ")
    lines = [line for line in text.splitlines() if line.startswith(("ok ", "warn ", "FAIL "))]
    return {line[6:20].strip(): (line[:6].strip(), line[20:]) for line in lines}, code


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ((*DIGITS, *TINY), "440 steps and 20 evaluations"),
        (("model=vit_nano", "dataset=digit_scenes"), "300 steps and 2 evaluations"),
    ],
)
def test_a_sound_run_of_either_task_passes_and_leaves_nothing(capsys, words, steps):
    found, code = report(capsys, *words)
    assert (code, {status for status, _ in found.values()}) == (0, {"ok"})
    assert {"versions", "cores", "shared memory", "disk", "locks", "ranks", "data", "memory", "speed"} <= set(
        found
    )
    assert steps in found["projection"][1]
    assert not list(Path("runs").iterdir())


def test_missing_data_and_unusable_gpus_are_named(capsys, monkeypatch):
    found, code = report(capsys, "experiment=localformer_b16")
    assert (code, found["rehearsal"][0]) == (1, "FAIL")
    assert "prepare_imagenet.py" in found["rehearsal"][1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found, code = report(capsys, *DIGITS)
    assert code == 1
    assert "torch cannot use them" in found["rehearsal"][1]


def test_a_part_of_imagenet_and_a_folder_of_another_run_are_found(capsys):
    train(*DIGITS, *TINY, "train.max_steps=1", "run_dir=taken")
    image_folder("root/train")
    image_folder("root/val")
    found, code = report(
        capsys,
        DIGITS[0],
        *TINY,
        "dataset.root=root",
        "dataset.image_size=8",
        "train.max_steps=1",
        "run_dir=taken",
    )
    assert (code, found["data"][0], found["run"][0], found["projection"][0]) == (1, "warn", "FAIL", "ok")
    assert "12 training images of 1,281,167" in found["data"][1]


def test_the_doctor_says_of_a_resume_what_the_command_would_do(trained, capsys):
    shutil.copytree(trained, "start")
    words = (DIGITS[0], "dataset=folder", f"dataset.root={image_folder('images')}", "dataset.image_size=8")
    words += ("init=start", "run_dir=run")
    stop_at(1, *words)
    shutil.rmtree("start")
    found, code = report(capsys, *words)
    assert (code, found["run"][1].endswith("would resume after step 1")) == (0, True)
    shutil.copy("images/red/0.png", "images/red/new.png")
    found, code = report(capsys, *words)
    assert (code, "other data" in found["run"][1]) == (1, True)
    os.truncate("run/last.pt", 5000)
    found, code = report(capsys, *words)
    assert (code, "last.pt is damaged" in found["run"][1]) == (1, True)


def test_the_doctor_times_an_evaluation_with_the_decoding_that_the_whole_set_needs(capsys, monkeypatch):
    image_folder("root/train")
    image_folder("root/val", 10)
    monkeypatch.setattr("localformer.data.loader.RESIDENT_BYTES", 20 * 8 * 8 * 3)  # room for the sample alone
    evaluate, seen = Classification.evaluate, []
    monkeypatch.setattr(
        Classification, "evaluate", lambda task, *more: seen.append(task.val) or evaluate(task, *more)
    )
    words = ("dataset=folder", "dataset.root=root", "dataset.image_size=8", "train.micro_batch_size=4")
    assert report(capsys, DIGITS[0], *TINY, *words)[1] == 0
    assert (len(seen[-1].images), seen[-1].resident) == (16, None)


@pytest.mark.parametrize(
    ("nodes", "variables", "fix"),
    [
        (1, {"SLURM_GPUS_PER_TASK": "1"}, "--gpu-bind=none"),
        (1, {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, ""),
        (2, {}, "GLOO_SOCKET_IFNAME"),
        (2, {"GLOO_SOCKET_IFNAME": "ib0"}, ""),
    ],
)
def test_the_usual_causes_of_a_hang_are_named(monkeypatch, nodes, variables, fix):
    step = {
        "STEP_NUM_TASKS": 2,
        "STEP_NUM_NODES": nodes,
        "GTIDS": "0,1",
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }
    for name, value in ({f"SLURM_{name}": value for name, value in step.items()} | variables).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    [finding] = hang_findings()
    assert (finding.status, fix in finding.fix) == ("warn" if fix else "ok", True)
