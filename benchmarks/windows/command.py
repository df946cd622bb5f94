"""Measure attention in windows against full attention, shrinking and tiles. It goes on where it stopped."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.windows.arms import FULL, TILES, Arm, extractor_for
from benchmarks.windows.classifier import compare_labels
from benchmarks.windows.datasets import aerial, camvid, imagenet
from benchmarks.windows.passes import compare_passes, compare_steps, count_calls, large_images, time_plans
from benchmarks.windows.probe import compare_scores
from benchmarks.windows.records import Records, Row
from benchmarks.windows.report import blocks, draw
from localformer.config.options import check_windows
from localformer.errors import UserError, reporting_errors
from localformer.files import claim_report, write_text
from localformer.machine import cores, cpu_name
from localformer.provenance.software import software
from localformer.reports.sheet import Sheet
from localformer.reports.writing import as_markdown, as_text
from localformer.text import write_csv

PARTS = ("passes", "calls", "step", "plan", "camvid", "aerial")
MATE = Path("/usr/share/backgrounds/mate")
METHOD = (
    "In the passes, seconds and speed are medians and the cosine is a mean, each with the least and the greatest. "
    "Speed is full attention's time over the row's, on the same image. The first at a size includes the plan.",
    "Cosine compares each patch's last feature with full attention's. Calls are those of torch's operators, without "
    "views. The batch size is 1.",
    "Peak MiB counts the tensors that a pass allocates, without the weights and the input.",
    "In the tasks, seconds are the mean for an image. Each row fits its own logistic regression to each half of the "
    "images, and scores it on the other half, at the same pixels as every other row. Brackets are 95% intervals "
    "from resampling the images, and the differences are paired.",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def options() -> argparse.ArgumentParser:
    data = Path(os.environ.get("LOCALFORMER_DATA") or "data")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--parts",
        nargs="+",
        choices=[*PARTS, "imagenet"],
        help="by default all whose data is there, but imagenet",
    )
    photos = [MATE / "nature", MATE / "abstract/Elephants_5640x3172.jpg"]
    add("--photos", nargs="+", type=Path, default=photos, help="large images, or folders of them")
    add(
        "--sizes",
        nargs="+",
        type=positive,
        default=[560, 1120, 2240],
        help="no image is enlarged to reach one",
    )
    add("--counts", nargs="+", type=positive, default=[2, 10, 1], help="the most images, for each size")
    add("--source", default="hf:facebook/dinov2-small", help="the ViT of the passes and of the probe")
    add("--window", type=positive, default=256, help="the tokens in a window")
    add("--keys", type=positive, default=768, help="the fixed budget of a window")
    add("--step-model", default="localformer_s14", help="the model of the training step")
    add(
        "--step-size", type=positive, default=1120, help="its image size, and that at which calls are counted"
    )
    add("--rounds", type=positive, default=1, help="of the training step")
    add("--plan-sides", nargs="+", type=positive, default=[160, 500], help="of the grids to plan, in patches")
    add("--camvid", type=Path, default=data / "camvid", help="CamVid, as for segmentation")
    add("--camvid-count", type=positive, default=8, help="frames drawn from each of its two splits")
    add("--aerial", type=Path, default=data / "aerial", help="the images of Dubai, in `Tile N` folders")
    add("--aerial-count", type=positive, default=12, help="images drawn for each half")
    add("--classifier", default="hf:google/vit-base-patch16-224", help="a ViT with ImageNet's classes")
    add("--imagenet", type=Path, default=data / "imagenet-sample/val", help="ImageNet's class folders")
    add("--imagenet-count", type=positive, default=100, help="images drawn from them")
    add("--cache", type=Path, default=Path("runs/benchmark-windows"), help="delete it to measure again")
    add("--out", type=Path, default=Path("results"), help="the folder to write to")
    parser.add_argument("--overwrite", action="store_true", help="also write over files that are not its own")
    return parser


def measure(
    given: argparse.Namespace, images: dict[int, list[Path]], records: Records, device: torch.device
) -> Iterator[Row]:
    readers = {"camvid": (camvid, given.camvid_count), "aerial": (aerial, given.aerial_count)}
    datasets = [
        read(getattr(given, part), count) for part, (read, count) in readers.items() if part in given.parts
    ]
    labelled = imagenet(given.imagenet, given.imagenet_count) if "imagenet" in given.parts else {}
    pooled, fixed = Arm("windows", given.window, pool=16), Arm("windows", given.window, keys=given.keys)
    if "passes" in given.parts:
        patch = extractor_for(FULL, given.source, device).patch
        if uneven := [size for size in images if size % patch]:
            raise UserError(f"--sizes must be multiples of the patch size, {patch}, and {uneven[0]} is not.")
        arms = [pooled, fixed, replace(pooled, curve="zigzag")]
        for size, paths in images.items():
            yield from compare_passes(records, given.source, paths, size, arms, device)
    if "calls" in given.parts:
        yield from count_calls(records, given.source, given.step_size, [FULL, pooled, fixed], device)
    if "step" in given.parts:
        yield from compare_steps(
            records, given.step_model, given.step_size, [FULL, fixed], given.rounds, device
        )
    if "plan" in given.parts:
        yield from time_plans(records, given.plan_sides, [pooled, fixed])
    for dataset in datasets:
        yield from compare_scores(records, given.source, dataset, [FULL, pooled, TILES], device)
    yield from compare_labels(records, given.classifier, labelled, device)


def lacking_data(given: argparse.Namespace, images: dict[int, list[Path]]) -> dict[str, str]:
    lacking = {
        part: f"{part} needs the folder {getattr(given, part)}. Give --{part} FOLDER."
        for part in ("camvid", "aerial", "imagenet")
        if not getattr(given, part).is_dir()
    }
    if not any(images.values()):
        lacking["passes"] = (
            f"passes needs images of at least {min(images)} pixels a side. "
            "Install Debian's mate-backgrounds, or give --photos FOLDER."
        )
    return {part: reason for part, reason in lacking.items() if part in (given.parts or PARTS)}


def main(argv: list[str] | None = None) -> None:
    given = options().parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stem = given.out.expanduser() / f"benchmark-windows-{device.type}"
    with reporting_errors(), claim_report(stem, "benchmark", given.overwrite):
        check_windows(given.window, 0, given.keys)
        if len(given.counts) != len(given.sizes):
            raise UserError(f"--counts needs one number for each of the {len(given.sizes)} in --sizes.")
        counts = dict(zip(given.sizes, given.counts, strict=True))
        images = {size: large_images(given.photos, size, count) for size, count in counts.items()}
        lacking = lacking_data(given, images)
        if given.parts and lacking:
            raise UserError(" ".join(lacking.values()))
        given.parts = given.parts or [part for part in PARTS if part not in lacking]
        gpu = f", {torch.cuda.get_device_name()}" if device.type == "cuda" else ""
        allocator = sorted(f"{key}={value}" for key, value in os.environ.items() if key.startswith("MALLOC_"))
        setup = {
            "hardware": f"{cpu_name()}, cores {cores()}, threads {torch.get_num_threads()}{gpu}",
            "software": ", ".join(f"{name} {software()['versions'][name]}" for name in ("torch", "timm")),
            "allocator": " ".join(allocator) or "the default settings",
            "source": given.source,
            "precision": "bf16 autocast" if device.type == "cuda" else "fp32",
        }
        rows = list(measure(given, images, Records(given.cache.expanduser(), setup), device))
        notes = [*METHOD, *(f"{key.capitalize()}: {value}" for key, value in setup.items())]
        if "passes" in given.parts:
            for size, paths in images.items():
                names = ", ".join(path.name for path in paths) or "none is large enough"
                notes.append(f"Images at {size}, each cut to its central square: {names}")
        draw(rows, stem)
        notes.append("Commits: " + ", ".join(dict.fromkeys(str(row["commit"]) for row in rows)))
        notes += [f"Not measured: {reason}" for reason in lacking.values()]
        sheet = Sheet("Attention in windows", list(blocks(rows)), notes)
        write_text(stem.with_suffix(".md"), as_markdown(sheet))
        header = list(dict.fromkeys(key for row in rows for key in row))
        write_csv(stem.with_suffix(".csv"), header, ([row.get(key) for key in header] for row in rows))
        print("\n" + as_text(sheet), "\nWrote", *sorted(stem.parent.glob(f"{stem.name}.*")))
