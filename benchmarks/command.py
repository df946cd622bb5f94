"""Measure our pipeline and loop against timm's and against the bare step. Run it on idle cores."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import compare_commands
from benchmarks.cpu import compare_settings, measure_muon
from benchmarks.pipeline import compare_pipelines, measure_growth
from benchmarks.recipes import compare_recipes
from benchmarks.scan import measure_scan
from benchmarks.shards import compare_layouts, measure_index
from benchmarks.training import compare_ema, compare_loops, compare_steps
from localformer.cli.settings import compose
from localformer.errors import reporting_errors, require
from localformer.files import claim_report, write_text
from localformer.provenance.software import software
from localformer.reports.sheet import Block, Sheet
from localformer.reports.writing import as_markdown, as_text
from localformer.training.ranks import Ranks

# On a CPU they take hours, so they run only when they are named.
GPU_PARTS = ("imagenet", "recipes", "windows")
CPU_PARTS = ("settings",)
APART = ("shards", "ema", "scan", "recipes", "settings", "accuracy")  # each has its own record
SCRIPTS = ("curves", "windows")  # each is scripts/benchmark_PART.py, with further options and its own record
PARTS = ("pipeline", "growth", "cifar", "step", "imagenet", *APART, *SCRIPTS)


def measure(given: argparse.Namespace, gpu: bool) -> Iterator[Block]:
    def settings(batch: int, *overrides: str) -> Any:
        """As the peer trains. On a CPU that is in fp32, since timm's fused attention is slow there in bf16."""
        shared = ["optimizer=adamw", f"train.precision={'auto' if gpu else 'fp32'}"]
        return compose("train_cls", [f"train.batch_size={batch}", *shared, *overrides])

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader worker
    if "pipeline" in given.parts:
        yield compare_pipelines(settings(96), given.photos, given.rounds, given.steps or 5)
    if "growth" in given.parts:
        yield measure_growth(settings(96), given.photos, min(given.rounds, 3))
    if "shards" in given.parts:
        yield compare_layouts(settings(96), given.photos, given.rounds, given.steps or 5)
        yield measure_index()
    torch.set_num_threads(threads)
    if "cifar" in given.parts:
        nano = settings(128, "model=localformer_nano", "dataset=cifar10_folder")
        yield compare_loops(nano, given.cifar, given.rounds, given.steps or (200 if gpu else 30))
    if "step" in given.parts:
        config = settings(given.batch or (128 if gpu else 32), "train.precision=auto")
        yield compare_steps(config, given.rounds, given.steps or (20 if gpu else 1))
    if "ema" in given.parts:
        million = ("model=localformer_nano", "dataset=cifar10", "+model.extra.embed_dim=176")
        yield compare_ema(settings(128, *million), given.rounds, given.steps or (100 if gpu else 5))
    if "scan" in given.parts:
        yield from measure_scan(given.rounds)
    if "settings" in given.parts:
        yield from compare_settings(given.rounds)
        yield from measure_muon(given.rounds)
    if "accuracy" in given.parts:
        yield compare_commands(given.cifar.absolute().parent, given.commands, given.epochs)
    if "recipes" in given.parts:
        yield compare_recipes(given.rounds, given.steps or 3)
    if "imagenet" in given.parts:
        for model in ("localformer_t16", "localformer_s14"):
            config = settings(256 if gpu else 4, f"model={model}")
            yield compare_loops(config, given.photos, given.rounds, given.steps or (40 if gpu else 2))


def record(given: argparse.Namespace, gpu: bool, target: Path, lacking: list[str]) -> None:
    rounds = f"{given.rounds} interleaved rounds (at most 3 for growth)"
    if given.parts == ["accuracy"]:
        rounds = f"{given.commands} round(s), with the seeds from 0"
    notes = [
        f"A cell is the median of {rounds}, with the least and the greatest. A ratio is taken within each round.",
        "Hardware: "
        + ", ".join(f"{key} {value}" for key, value in Ranks.alone().hardware().items() if value),
        f"Commit {(used := software())['commit']}; " + ", ".join(map(" ".join, used["versions"].items())),
        *(f"Not measured: {reason}" for reason in lacking),
    ]
    print(*notes, sep="\n", flush=True)
    blocks = []
    for block in measure(given, gpu):
        blocks.append(block)
        print("\n" + as_text(Sheet("", [block])), end="", flush=True)
    write_text(target, as_markdown(Sheet("Benchmark", blocks, notes)))
    print(f"\nWrote {target}")


def main() -> None:
    data, gpu = Path(os.environ.get("LOCALFORMER_DATA") or "data"), torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, default=data / "imagenet/val", help="class folders of full-size JPEGs"
    )
    parser.add_argument(
        "--cifar",
        type=Path,
        default=data / "cifar10-jpeg/train",
        help="class folders of CIFAR-10, beside val/",
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        help="by default all whose data is there: imagenet, recipes and windows on a GPU, settings on a CPU",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="in one measurement")
    parser.add_argument("--batch", type=int, help="of the part step")
    parser.add_argument(
        "--commands", type=int, default=1, help="the rounds of the part accuracy, each a seed"
    )
    parser.add_argument("--epochs", type=int, help="shortens the commands of the part accuracy, for a trial")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--overwrite", action="store_true", help="also write over files that are not its own")
    given = parser.parse_args()
    if not given.photos.is_dir() and given.photos == parser.get_default("photos"):
        given.photos = data / "imagenet-sample/val"
    folders = dict.fromkeys(("pipeline", "growth", "imagenet", "shards"), "photos")
    folders |= dict.fromkeys(("cifar", "accuracy"), "cifar")
    usual = [part for part in PARTS if part not in (CPU_PARTS if gpu else GPU_PARTS)]
    lacking = {
        part: f"{part} needs class folders in {getattr(given, key)}. Give --{key} FOLDER."
        for part, key in folders.items()
        if part in (given.parts or usual) and not getattr(given, key).is_dir()
    }
    with reporting_errors():
        require(not (given.parts and lacking), " ".join(lacking.values()))
        for name in ("rounds", "steps", "batch", "commands", "epochs"):
            require(vars(given)[name] is None or vars(given)[name] > 0, f"--{name} must be at least 1.")
        require(gpu or "recipes" not in (given.parts or ()), "recipes needs a GPU. Choose other parts.")
        given.parts = given.parts or [part for part in usual if part not in lacking]
        parts, out, device = given.parts, given.out.expanduser(), "cuda" if gpu else "cpu"
        records = {
            f"benchmark-{device}.md": [part for part in parts if part not in (*APART, *SCRIPTS)],
            **{f"benchmark-{part}.md": [part] for part in APART if part in parts},
        }
        for name, own in records.items():
            if own:
                with claim_report(out / name, "benchmark", given.overwrite, endings=[""]):
                    record(
                        argparse.Namespace(**vars(given) | {"parts": own}),
                        gpu,
                        out / name,
                        [*lacking.values()],
                    )
    for part in SCRIPTS:
        if part in parts:
            script = Path(__file__).parents[1] / "scripts" / f"benchmark_{part}.py"
            words = [f"--out={out}", *(["--overwrite"] if given.overwrite else [])]
            if status := subprocess.run([sys.executable, script, *words]).returncode:
                raise SystemExit(status)
