"""That the benchmark measures, and that the ways of going faster change no result. No time is asserted."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.accuracy import ADAMW_COMMIT
from tests.support import (
    DIGITS,
    REPO,
    assert_same_weights,
    command,
    image_folder,
    need,
    refusal,
    script,
    train,
    unpadded,
)


def test_the_benchmark_reports_every_contender_with_its_hardware(monkeypatch):
    monkeypatch.setattr("benchmarks.training.LEAST_FILES", 10)
    folder = image_folder("images")
    words = ("--photos", folder, "--cifar", folder, "--parts", "pipeline", "cifar", "--rounds=1", "--steps=1")
    script("scripts/benchmark.py", *words)
    text = unpadded("results/benchmark-cpu.md")

    def medians(row):
        line = re.search(rf"^\| {row}[^|]*(\|.*)", text, re.MULTILINE)[1]
        return [float(each.replace(",", "")) for each in re.findall(r"\| ([\d,.]+) \(", line)]

    # With one round, a ratio is that of the two rates beside it, as far as those are rounded.
    ours = medians("ours")[0]
    pairs = [medians(row) for row in ("read, crop", "those, then")]
    pairs += [[ours, *medians(row)] for row in ("peer", "bare step")]
    for own, theirs, ratio in pairs:
        assert (own - 0.5) / (theirs + 0.5) - 0.005 <= ratio <= (own + 0.5) / (theirs - 0.5) + 0.005
    assert "Hardware: cpu" in text


def test_the_memory_of_a_scan_grows_in_proportion_to_the_tokens(monkeypatch):
    monkeypatch.setattr("benchmarks.scan.TOKENS", (64, 256))
    script("scripts/benchmark.py", "--parts=scan", "--rounds=1")
    rows = re.findall(r"^\| \d+ \|.*\| (\d+) \| \d+ \|$", unpadded("results/benchmark-scan.md"), re.M)
    forward, forward_larger, _, training_larger = map(int, rows)
    assert forward == pytest.approx(forward_larger, rel=0.2)
    assert training_larger > 2 * forward_larger


def test_the_page_of_orders_quotes_the_recorded_growth_of_a_scan():
    forward = unpadded(REPO / "results/benchmarks/benchmark-scan.md").split("## ")[1]
    times = {tokens: int(time) for tokens, time in re.findall(r"^\| ([\d,]+) \| (\d+) ", forward, re.M)}
    least = min(times, key=times.get)
    quoted = f"least at {least}, and {times['16,384'] / times[least]:.1f} times that at 16,384"
    assert quoted in " ".join((REPO / "docs/orders.md").read_text().split())


def test_time_to_accuracy_runs_each_command_to_its_score():
    has_history = subprocess.run(["git", "cat-file", "-e", ADAMW_COMMIT], cwd=REPO).returncode == 0
    need(has_history, "needs the repository's history")
    image_folder("cifar/train", 43, size=(32, 32))
    image_folder("cifar/val", 2, size=(32, 32))
    script("scripts/benchmark.py", "--cifar=cifar/train", "--parts=accuracy", "--epochs=1")
    text = unpadded("results/benchmark-accuracy.md")
    rows = re.findall(r"^\| [^|]+ \| ([\d.]+) \(.*?\) \| (\d+) \(.*?\) \| (\S+)", text, re.M)
    (_, ours, _), *others = rows
    assert len(others) == 3
    assert all(0 <= float(score) <= 100 for score, _, _ in rows)
    for _, seconds, ratio in others:
        assert (int(seconds) - 0.5) / (int(ours) + 0.5) - 0.005 <= float(ratio)
        assert float(ratio) <= (int(seconds) + 0.5) / (int(ours) - 0.5) + 0.005


def test_only_a_command_changes_how_memory_is_freed():
    """glibc counts the blocks that it has mapped one by one. It returns those to the system when they are freed."""
    need(platform.libc_ver()[0] == "glibc", "needs glibc")
    program = """
import ctypes, sys, timm, torch, localformer, localformer.models
from localformer.cli.commands import train_cls

class Counts(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_int * 10)]

def maps_a_large_tensor():
    (libc := ctypes.CDLL(None)).mallinfo.restype = Counts
    before, tensor = libc.mallinfo().counts[3], torch.empty(2**26)
    return libc.mallinfo().counts[3] > before

timm.create_model("vit_nano")(torch.zeros(1, 3, 32, 32))
imported = maps_a_large_tensor()
train_cls()
print(imported, maps_a_large_tensor())
"""
    words = [sys.executable, "-c", program, *DIGITS, "train.max_steps=1"]
    assert subprocess.run(words, capture_output=True, text=True).stdout.split()[-2:] == ["True", "False"]


def count_reads(monkeypatch):
    opened, reads = Image.open, []
    monkeypatch.setattr(Image, "open", lambda *given, **named: reads.append(1) or opened(*given, **named))
    return reads


def test_small_images_with_masks_are_not_decoded_again_each_step(monkeypatch):
    for number in range(6):
        for kind, pixels in (("images", np.full((32, 32, 3), 40 * number)), ("masks", np.eye(32))):
            Path("pairs", kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"pairs/{kind}/{number}.png")
    reads, counts = count_reads(monkeypatch), []
    words = ("model=vit_nano", "dataset=seg_folder", "dataset.root=pairs", "dataset.num_classes=2")
    for steps in (1, 3):
        command(
            "train_seg", *words, "dataset.image_size=32", "dataset.scale=[32,32]", f"train.max_steps={steps}"
        )
        counts.append(len(reads) - sum(counts))
    assert counts[0] == counts[1] > 0


def test_a_part_without_its_data_is_refused():
    assert "--cifar FOLDER" in refusal(script, "scripts/benchmark.py", "--parts", "cifar")


@pytest.mark.parametrize("area", ["null", "[0.5,1]"])
def test_small_images_are_not_decoded_again_each_epoch(monkeypatch, area):
    reads = count_reads(monkeypatch)
    words = ("model=vit_nano", "dataset=folder", f"dataset.root={image_folder('images')}")
    for epochs in (1, 3):
        train(*words, f"augment.crop_area={area}", f"train.epochs={epochs}")
        reads.append(0)
    assert reads[: len(reads) // 2] == reads[len(reads) // 2 :] != [0]


@pytest.mark.parametrize("model", ["localformer_nano", "mixer_nano", "fpn_mlp_nano", "swin_nano"])
def test_activation_checkpointing_keeps_less_and_changes_no_weight(model):
    kept = {"false": [], "true": []}
    for choice, sizes in kept.items():
        words = (f"model={model}", "model.drop_path=0.2", f"train.activation_checkpointing={choice}")
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=sizes: s.append(x.numel()) or x, lambda x: x
        ):
            train(DIGITS[1], *words, "train.max_steps=3", f"run_dir={choice}")
    assert_same_weights("true", "false")
    assert sum(kept["true"]) < sum(kept["false"]) / 2
