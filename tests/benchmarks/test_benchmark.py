"""That the benchmark measures, and that the ways of going faster change no result. No time is asserted."""

import re
from pathlib import Path

import pytest
import torch

from localformer.data.images import FileImages
from tests.support import DIGITS, REPO, assert_same_weights, image_folder, refusal, script, train


def test_the_benchmark_reports_every_contender_with_its_hardware(monkeypatch):
    monkeypatch.setattr("benchmarks.training.LEAST_FILES", 10)
    folder = image_folder("images")
    words = ("--photos", folder, "--cifar", folder, "--parts", "pipeline", "cifar", "--rounds=1", "--steps=1")
    script("scripts/benchmark.py", *words)
    text = Path("results/benchmark-cpu.md").read_text()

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
    rows = re.findall(r"^\| \d+ \|.*\| (\d+) \| \d+ \|$", Path("results/benchmark-scan.md").read_text(), re.M)
    forward, forward_larger, _, training_larger = map(int, rows)
    assert forward == pytest.approx(forward_larger, rel=0.2)
    assert training_larger > 2 * forward_larger


def test_the_page_of_orders_quotes_the_recorded_growth_of_a_scan():
    forward = (REPO / "results/benchmarks/benchmark-scan.md").read_text().split("## ")[1]
    times = {tokens: int(time) for tokens, time in re.findall(r"^\| ([\d,]+) \| (\d+) ", forward, re.M)}
    least = min(times, key=times.get)
    quoted = f"least at {least}, and {times['16,384'] / times[least]:.1f} times that at 16,384"
    assert quoted in " ".join((REPO / "docs/orders.md").read_text().split())


def test_a_part_without_its_data_is_refused():
    assert "--cifar FOLDER" in refusal(script, "scripts/benchmark.py", "--parts", "cifar")


@pytest.mark.parametrize("area", ["null", "[0.5,1]"])
def test_small_images_are_not_decoded_again_each_epoch(monkeypatch, area):
    image, reads = FileImages.image, []
    monkeypatch.setattr(
        FileImages, "image", lambda *given, **named: reads.append(1) or image(*given, **named)
    )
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
