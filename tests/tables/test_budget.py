"""What a table will cost, and the parts of it that fit one GPU."""

import json
import os
import re
import shutil
from collections import namedtuple
from pathlib import Path
from statistics import median
from unittest import mock

import pytest

from localformer.cli.settings import compose
from localformer.data.folders import imagenet100_wnids
from paper.records import recorded_trainings
from tests.support import (
    REPO,
    command,
    cut_down_cifar,
    image_folder,
    make,
    refusal,
    result,
    script,
    table,
    tables,
    written,
)

SMALL = "train.max_steps=1 +model.extra.embed_dim=6 +model.extra.depth=1"


Job = namedtuple("Job", "number row seed after size flops hours request basis")


def planned(capsys, *words):
    """The text, and each run's row."""
    with mock.patch("localformer.reports.writing.WIDTH", 200):
        tables(*words, "--run=plan")
    said = capsys.readouterr().out
    return said, [Job(*re.split(r"\s{2,}", line)) for line in said.splitlines() if re.match(r"\d+ ", line)]


def total(said):
    [hours] = re.findall(r"In all: .* ([\d,.]+) GPU-hours", said)
    return float(hours.replace(",", ""))


def hours_of(jobs, model):
    return float(next(job for job in jobs if job.row.startswith(model)).hours.replace(",", ""))


def test_the_kept_counts_are_those_of_the_models():
    script("analysis/count_models.py", "--out=counts.json")
    assert Path("counts.json").read_text() == (REPO / "analysis/paper/model_counts.json").read_text()


def test_tables_of_one_command_share_one_plan_which_does_not_wait_for_torch():
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    done = make(
        "table4", "table7", "orders", "RUN=plan", env=os.environ | {"PYTHONPATH": f"{Path.cwd()}:{REPO}"}
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"In all: (\d+) job", done.stdout) == [
        str(10 + 13 - 2 + 75)
    ]  # both tables have the B/16 pair


def test_the_cost_counts_swin_recomputed_activations_and_kept_checkpoints(capsys):
    said, jobs = planned(capsys, "table4", "table8", "--data=imagenet")
    assert hours_of(jobs, "ViT-B") / hours_of(jobs, "Swin") == pytest.approx(1.5 * (1 - 0.35 / 2), abs=0.05)
    more, recomputed = planned(
        capsys, "table4", "--args=train.activation_checkpointing=true train.keep_checkpoints=0"
    )
    assert hours_of(recomputed, "ViT-L") / hours_of(jobs, "ViT-L") == pytest.approx(4 / 3, rel=0.01)
    for text, checkpoints in ((said, 8), (more, 3)):
        peak, end = map(
            float, re.search(r"up to ([\d.]+) GB .* ([\d.]+) GB", " ".join(text.split())).groups()
        )
        assert peak / end == pytest.approx(checkpoints, rel=0.01)


def test_a_budget_takes_the_cheapest_whole_comparisons(capsys):
    said, jobs = planned(capsys, "table4", "--budget=420")
    models = [job.row.partition(",")[0] for job in jobs]
    assert models == [
        f"{family}-{size}" for size in ("T/16", "S/14", "B/16") for family in ("ViT", "Localformer")
    ]
    assert total(said) <= 420
    left_out = re.findall(r"Left out by BUDGET: table4, ImageNet-1K: (\S+ \w+)", said)
    assert left_out == ["Localformer-B/16, average", "Localformer-L/14, average"]
    tables("table4", "--scale=smoke", "--run=local", "--budget=0")
    assert "No comparison that is missing fits" in capsys.readouterr().out
    assert not Path("runs").exists()
    assert "BUDGET=400" in refusal(tables, "table4", "--budget=400h")


@pytest.mark.parametrize(("data_wait", "rate"), [(0, 2500), (0.5, 1000)])
def test_a_small_model_is_no_faster_than_the_loader_after_the_doctor_has_measured(capsys, data_wait, rate):
    speed = {"model": "vit_b16", "gpu": "A100", "multiply_adds": 17_563_828_224, "data_wait": data_wait}
    Path("site.speeds.json").write_text(json.dumps([speed | {"training": 1 / 1000, "evaluation": 0}]))
    images = 300 * (1_281_167 + 50_000)
    assert hours_of(planned(capsys, "table4")[1], "ViT-T") == pytest.approx(images / rate / 3600, rel=0.01)


def test_the_plan_needs_no_data_and_no_slurm_and_starts_nothing(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    said, jobs = planned(capsys, "table6", "--args=slurm.gpus=8")
    number, _, _, after, size, flops, hours, _, basis = next(
        job for job in jobs if job.row.startswith("ViT-B")
    )
    assert float(size) == pytest.approx(17.6, rel=0.01)
    assert float(flops) == pytest.approx(300 * 1_281_167 * 6 * 17.6e9 * (1 - 0.35 / 2), rel=0.01)
    assert (float(hours), basis, after) == (
        pytest.approx(float(flops) / 100e12 / 3600, rel=0.03),
        "assumed",
        "-",
    )
    assert [job.after for job in jobs].count(number) == 3  # two runs of fine-tuning, and an evaluation
    assert all(part in said for part in ("Assumed, not measured", "#SBATCH --array=0-1", "--gpus-per-node=8"))
    assert list(Path().iterdir()) == []


def test_a_job_asks_for_what_its_run_can_use(capsys):
    Path("site.yaml").write_text("memory_gb: 200\nnodes: 2")
    said, jobs = planned(capsys, "table7", "table8", "--data=cifar10")
    assert {job.request.partition(",")[0] for job in jobs} == {"1 GPU(s)"}
    assert all(
        f"#SBATCH --{part}\n" in said
        for part in ("gpus-per-node=1", "cpus-per-task=8", "mem=50GB", "nodes=1", "time=300")
    )
    requests = {job.row: job.request for job in planned(capsys, "table4")[1]}
    assert (requests["ViT-S/14, average"], requests["ViT-L/14, average"]) == (
        "4 GPU(s), 23:00:00",
        "8 GPU(s), 24:00:00",
    )
    fixed = planned(capsys, "table7", "--data=cifar10", "--args=slurm.gpus=2 slurm.time=9:00:00")[1]
    assert {job.request for job in fixed} == {"4 GPU(s), 9:00:00"}


def test_the_plan_marks_our_additions_and_follows_the_longest_chain(capsys):
    said, jobs = planned(capsys, "table7", "--data=cifar10")
    assert [job.row for job in jobs if "(ours)" not in job.row] == [
        f"{model}-T/2, {order}" for model in ("ViT", "Localformer") for order in ("zigzag", "hilbert")
    ]
    assert "RUN=slurm is done in 2.0 hours" in said
    assert (
        "RUN=slurm is done in 6.0 hours"
        in planned(capsys, "table7", "--data=cifar10", "--args=slurm.throttle=4")[0]
    )
    said, jobs = planned(capsys, "table6")
    chain = sum(
        float(job.hours) for job in jobs if re.match(r"ViT-B/16, sequence, zigzag: (at|tuned)", job.row)
    )
    assert f"RUN=slurm is done in {chain / 4 / 24:.1f} days" in said


def test_the_plan_counts_the_users_images(capsys):
    words = (
        "orders",
        "--scale=small",
        "--data=folder",
        "--mixers=convolution",
        "--orders=zigzag",
        "--seeds=1",
    )
    given = "--args=optimizer.lr=1e-3 train.batch_size=1 dataset.root="
    flops = [
        float(planned(capsys, *words, f"{given}{image_folder(f'own{count}', count)}")[1][0].flops)
        for count in (5, 50)
    ]
    assert flops[1] / flops[0] == pytest.approx(10, rel=0.01)
    assert "missing is not a folder" in refusal(tables, *words, f"{given}missing", "--run=plan")


def test_the_readmes_costs_are_those_of_the_plan(capsys):
    readme = (REPO / "README.md").read_text()
    ladder = re.findall(r"`make ([^`]*) RUN=\w+` \|.*\| ([\d,]+) GPU-hours(?:, and (\d+) GB)?", readme)
    assert len(ladder) == 4
    for words, hours, gigabytes in ladder:
        options = [f"--{word.lower()}" for word in words.split() if "=" in word]
        said = planned(capsys, *(name for name in words.split() if "=" not in name), *options)[0]
        assert f"{total(said):,.0f}" == hours
        if gigabytes:
            assert float(re.search(r"need up to ([\d.]+) GB", said)[1]) == pytest.approx(
                int(gigabytes), abs=0.5
            )
    assert re.search(r"- In all: .*", readme)[0] in planned(capsys, "table7", "--data=cifar10")[0]
    matched = planned(capsys, "table7", "table8", "--scale=matched", "--args=dataset=cifar10")[0]
    hours = float(re.search(r"([\d.]+) hours of a CPU core", matched)[1])
    assert f"| {hours:.0f} core-hours |" in readme


def test_a_small_plan_is_in_hours_of_a_core_at_the_speed_of_our_records(capsys):
    said, jobs = planned(capsys, "orders", "--scale=small")
    default_block = compose("train_cls", ["model=scan_nano", "dataset=cifar10_folder"]).model
    records = [run for run in recorded_trainings() if run.config.model == default_block]
    speeds = [run.details["images_per_second"] for run in records]
    assert hours_of(jobs, "Scan") == pytest.approx(4 * 45_000 / median(speeds) / 3600, rel=0.2)
    assert "hours of a CPU core" in said
    assert "GPU-hours" not in said


def test_the_plan_takes_the_doctors_speed(capsys):
    command("doctor", "model=vit_nano", "dataset=digits", "--seconds=0")
    said, jobs = planned(capsys, "table4", "--scale=smoke", "--seeds=0")
    assert [job[-1] for job in jobs] == ["measured on a CPU", "assumed"]
    (speed,) = json.loads(Path("site.speeds.json").read_text())
    Path("site.speeds.json").write_text(
        json.dumps([speed | {"gpu": "A100", "training": 3600, "evaluation": 0}])
    )
    said, jobs = planned(capsys, "table4", "--scale=smoke", "--seeds=0")
    assert (jobs[0].hours, jobs[0].basis) == (f"{66 * 64:,.1f}", "measured on A100")
    assert jobs[1].basis == "scaled from vit_nano"
    assert "Assumed" not in said


def test_data_keeps_the_papers_cifar_rows(in_process, capsys):
    cut_down_cifar("data/cifar10")
    tables("table7", "--data=CIFAR-10", "--run=local", f"--args={SMALL}")
    assert "not run" not in capsys.readouterr().out
    assert [(path.name, len(list(path.iterdir()))) for path in Path("runs").glob("[!.]*")] == [("cifar10", 9)]
    assert "It has imagenet" in refusal(tables, "table4", "--data=cifar10")


def test_medium_is_imagenet_100_and_a_switch_reaches_only_the_rows_that_have_it(in_process, capsys):
    assert len(set(imagenet100_wnids())) == 100
    image_folder("data/imagenet/train", 1, dict.fromkeys(["n01440764", *imagenet100_wnids()], (9, 9, 9)))
    shutil.copytree("data/imagenet/train", "data/imagenet/val")
    tables("table4", "--scale=medium", "--run=local", f"--args={SMALL} train.batch_size=4")
    assert {result(run)["data"]["classes"] for run in Path("runs/imagenet100").iterdir()} == {100}
    capsys.readouterr()
    tables("table4", "--scale=medium", f"--args={SMALL} train.batch_size=4 model.identity_start=false")
    missing = [
        line.split()[2]
        for line in capsys.readouterr().out.splitlines()
        if "identity_start=false seed" in line
    ]
    assert missing == ["model=localformer_t16", "model=localformer_s14"]
    cells = table(written("results/medium/table4.csv"))
    assert cells["ImageNet-100", "ViT-S/14, average", "Top-1"]["n"] == "1"
    assert "applies only to the rows of localformer_t16, localformer_s14" in cells["Caution", "", ""]["value"]
    assert "No row has a model" in refusal(tables, "table4", "--args=model.merge=raster")
    assert "table4, table6, table7" in refusal(tables, "table8", "--scale=medium")
