"""The manual's figures of speed, windows, resizing and segmentation are those of the records that it links."""

import re

import pytest

from manual import (
    FIXED,
    FULL,
    POOLED,
    RESULTS,
    TABLES,
    cells,
    filled,
    median,
    over_seeds,
    recipe_scores,
    resizing_gaps,
)
from tests.support import REPO, result


def page(name):
    return " ".join((REPO / "docs" / name).read_text().split())


def missing(name, phrases):
    return [phrase for phrase in phrases if phrase not in page(name)]


@pytest.mark.parametrize(("name", "heading"), TABLES)
def test_a_table_is_as_make_manual_writes_it(name, heading):
    text = (REPO / "docs" / name).read_text()
    assert filled(text, heading, TABLES[name, heading]()) == text


def test_speed():
    _, with_ema, averaging, _ = cells("ema", "1.02 | 128")
    index = re.search(
        r"files: (\d+) MB, at its peak (\d+) MB", (RESULTS / "benchmarks/benchmark-cpu.md").read_text()
    )
    phrases = [
        f"takes {median(averaging)} ms of a step of {median(with_ema)} ms",
        "takes {} MB, and {} MB at its peak".format(*index.groups()),
        "shards takes {} MB, and {} MB at its peak".format(*cells("shards", "1,281,167")[1:]),
    ]
    assert missing("speed.md", phrases) == []


def test_the_readme_repeats_the_time_to_accuracy():
    top1, ours, _ = map(median, cells("accuracy", "ours, Muon, 6 epochs"))
    loop = median(cells("accuracy", "a timm loop, Muon, 6 epochs")[1])
    phrases = [f"scores {float(top1):.1f} on CIFAR-10 in [{ours} seconds", f"same recipe takes {loop}."]
    assert missing("../README.md", phrases) == []


def test_muon_and_bf16():
    steps = ("Muon", "AdamW", "the same, without our emulation", "Muon with AVX2 alone")
    muon, adamw, slow, emulated = (median(cells("settings", step)[0]) for step in steps)
    gaps = (cells("settings", optimizer)[0] for optimizer in ("muon", "adamw"))
    [camvid] = recipe_scores("camvid", "vit_nano", "muon")
    phrases = [
        f"takes {muon} ms, where AdamW's takes {adamw} ms",
        f"would take {slow} ms, so we compute them on fp32 kernels in {emulated} ms",
        "by {} of their norm, and by {} with AdamW".format(*gaps),
        f"scores {camvid:.1f} mIoU with Muon",
        over_seeds(recipe_scores("cifar10-jpeg", "vit_nano", "muon", "fp32")) + " in fp32",
    ]
    assert missing("speed.md", phrases) == []


def test_the_speed_of_curves():
    def ms(row, under="Sorting"):
        return median(cells("curves", row, under)[0])

    order, _, points = map(median, cells("curves", "hilbertsfc 0.5.1"))
    batches = [
        median(cells("curves", tensor)[-1])
        for tensor in (
            "[64, 14, 14, 192], dims=(1, 2)",
            "[64, 192, 14, 14], dims=(2, 3)",
            "[2, 8, 14, 14, 768], dims=(1, 2, 3)",
        )
    ]
    one, _, ratio = (float(median(cell)) for cell in cells("curves", "[1, 14, 14, 192], dims=(1, 2)"))
    phrases = [
        f"| {ms('hilbert', 'A 2048')} ms.",
        f"needs {order} ms |",
        f"| {ms('hilbert, integers of 10 bits')} to {ms('hilbert, real and uniform')} ms",
        f"`argsort` takes {ms('argsort of as many random int64 keys')} ms.",
        f"`hilbertsfc` takes {points} ms |",
        f"| {ms('hilbert, real and clustered')} and {ms('hilbert, real, in 8 clouds')} ms",
        f"| {min(batches)} to {max(batches)} times",
        f"takes {1000 * one:.0f} µs, which is {ratio:.0f} times",
    ]
    assert missing("curves.md", phrases) == []


def test_the_costs_of_windows():
    (_, _, full_mib), (_, speed, mib) = (
        cells("windows-cpu", arm, "A training step") for arm in (FULL, FIXED)
    )
    memory = int(mib.replace(",", "")) / int(full_mib.replace(",", ""))
    small, large = (float(cells("windows-cpu", f"{POOLED} | {count}")[0]) for count in ("25,600", "250,000"))
    phrases = [
        f"{float(median(speed)):.1f} times as fast, in {memory:.1f} times the memory",
        f"{small:.1f} s for 25,600 tokens, and {large:.1f} s for 250,000",
    ]
    assert missing("large-images.md", phrases) == []


def test_resizing():
    gap = resizing_gaps()["384 sequence hilbert", "384 sequence zigzag"]
    assert "by {:.1f} points [{:.1f}, {:.1f}]".format(*gap) in page("pretrained.md")
    assert "{:+.1f} [{:+.1f}, {:+.1f}]".format(*gap) in page("verdicts.md")


def test_segmentation():
    localformer, vit = map(result, sorted(RESULTS.glob("records/seg_folder/*")))
    aerial = result(RESULTS / "aerial")
    phrases = [
        f"scores {localformer['miou']:.1f} mIoU and the ViT {vit['miou']:.1f}",
        f"about {(localformer['wall_seconds'] + vit['wall_seconds']) / 120:.0f} minutes",
        f"scores {aerial['miou']:.1f} mIoU on {aerial['num_images']} images",
    ]
    assert missing("segmentation.md", phrases) == []
