"""Write the figures of the manual's tables from the records in results/. Their words stay as they are in docs/."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean, stdev

from localformer.files import write_text

REPO = Path(__file__).parents[1]
RESULTS = REPO / "results"
Row = dict[int, str]  # the cells to write, by column
VIT_CELL = ("CIFAR-10", "ViT-nano, average", "Top-1")  # of Table 4
FULL, POOLED, FIXED = "full attention", "hilbert, window=256, pool=16", "hilbert, window=256, keys=768"


def cells(benchmark: str, labels: str, under: str = "") -> list[str]:
    """The cells after `labels`, in the first row of a benchmark's record that stands below the heading `under`."""
    text = (
        (RESULTS / f"benchmarks/benchmark-{benchmark}.md")
        .read_text()
        .replace("\\", "")
        .partition(f"## {under}")[2]
    )
    return re.findall(rf"^\| {re.escape(labels)} \| (.*) \|$", re.sub(" +", " ", text), re.M)[0].split(" | ")


def median(cell: str) -> str:
    return cell.split()[0]


def read_csv(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((RESULTS / name).read_text().splitlines()))


def with_spread(line: dict[str, str]) -> str:
    return f"{float(line['value']):.2f} ± {float(line['std']):.2f} (n={line['n']})"


def with_interval(line: dict[str, str]) -> str:
    return "{:+z.2f} [{:+z.2f}, {:+z.2f}]".format(*(float(line[key]) for key in ("value", "low95", "high95")))


def accuracy() -> Iterator[Row]:
    for labels in (
        "ours, Muon, 6 epochs",
        "a timm loop, Muon, 6 epochs",
        "that loop, with our settings for a CPU",
        "ours at 4e59f97, AdamW, 30 epochs",
    ):
        yield dict(enumerate(map(median, cells("accuracy", labels)), start=1))


def recipe_scores(root: str, model: str, optimizer: str, precision: str = "bf16") -> list[float]:
    """The scores in results/recipes that are not on held-out images, which chose a recipe."""
    scores = []
    for path in RESULTS.glob(f"recipes/*/{model}-*/result.json"):
        run = json.loads(path.read_text())
        dataset = run["config"]["dataset"]
        found = (Path(dataset["root"]).name, run["config"]["optimizer"]["name"], run["precision"])
        if found == (root, optimizer, precision) and not dataset["holdout"]:
            scores.append(run["miou" if "miou" in run else "top1"])
    return scores


def over_seeds(scores: list[float]) -> str:
    return f"{mean(scores):.2f} ± {stdev(scores):.2f} (n={len(scores)})"


def muon() -> Iterator[Row]:
    [vit] = (
        line
        for line in read_csv("small/table4.csv")
        if (line["block"], line["row"], line["column"]) == VIT_CELL
    )
    yield {2: with_spread(vit), 3: over_seeds(recipe_scores("cifar10-jpeg", "vit_nano", "muon"))}
    for root in ("aerial_crops", "camvid_crops", "aerial"):
        arms = (recipe_scores(root, "localformer_nano", optimizer) for optimizer in ("adamw", "muon"))
        yield dict(enumerate(map(over_seeds, arms), start=2))


def settings() -> Iterator[Row]:
    for labels in (
        "fp32, fused attention, freed memory kept",
        "fp32, unfused attention, freed memory returned",
        "bf16, fused attention, freed memory returned",
        "bf16, unfused attention, freed memory returned",
        "bf16, unfused attention, freed memory kept",
    ):
        steps = (
            cells("settings", labels, f"A training step of {model}") for model in ("vit_nano", "vit_t16")
        )
        yield {column: median(step[-1]) for column, step in enumerate(steps, start=1)}


def speed() -> Iterator[Row]:
    for benchmark, labels in (
        ("cpu", "read, crop, flip, RandAugment, collate"),
        ("cpu", "those, then normalise, erase, mix"),
        ("cpu", "peer, 0 worker(s)"),
        ("cpu", "bare step"),
        ("cpu", "32"),
        ("shards", "up to a uint8 batch"),
        ("ema", "1.02 | 128"),
    ):
        yield {1: cells(benchmark, labels)[-1]}


def scores_of_windows() -> Iterator[Row]:
    for method, scales in ((FULL, (0.7, 1.5)), (POOLED, (0.7, 1.5)), (POOLED, (1, 2)), ("tiles", (1, 2))):
        row = []
        for task, scale in zip(("Aerial", "CamVid"), scales, strict=True):
            seconds, miou, gain, _ = cells("windows-cpu", f"{method} | {scale}", task)
            row += [str(scale), f"{float(seconds):.1f}", median(miou), "" if gain == "-" else gain]
        yield dict(enumerate(row, start=1))


def costs_of_windows() -> Iterator[Row]:
    for method in (FULL, POOLED, FIXED, POOLED.replace("hilbert", "zigzag")):
        _, ratio, mib, cosine = cells("windows-cpu", method, "1120x1120")
        calls = "" if "zigzag" in method else cells("windows-cpu", method, "Operator calls")[0]
        yield {3: mib, 4: calls} | ({} if method == FULL else {1: ratio, 2: median(cosine)})


def resizing_gaps() -> dict[tuple[str, str], tuple[float, float, float]]:
    """Each cell minus each other, with the ends of the interval."""
    gaps = {}
    for line in read_csv("vit_b_extrapolation/comparisons.csv"):
        gap, low, high = (float(line[key]) for key in ("top1", "low95", "high95"))
        gaps[line["cell"], line["minus"]] = gap, low, high
        gaps[line["minus"], line["cell"]] = -gap, -high, -low
    return gaps


def resizing() -> Iterator[Row]:
    lines = read_csv("vit_b_extrapolation/extrapolation.csv")
    top1 = {"{size} {resize} {flatten}".format(**line): line["top1"] for line in lines}
    baseline, gaps = "384 grid hilbert", resizing_gaps()
    along_curves = [f"384 sequence {curve}" for curve in ("hilbert", "morton", "zigzag")]
    for cell in ("224 grid hilbert", baseline, *along_curves):
        gap = "" if cell == baseline else "{:+.1f} [{:+.1f}, {:+.1f}]".format(*gaps[cell, baseline])
        yield {2: top1[cell], 3: gap}


def verdicts() -> Iterator[Row]:
    yield {}  # the first and the last row, on the mathematics and the representations, have no gain
    for claim in read_csv("figures/claims.csv"):
        papers = dict.fromkeys(f"{float(claim[key]):+.2f}" for key in ("papers_least", "papers_greatest"))
        ours = baselines = ""
        if claim["value"]:
            ours = f"{with_interval(claim)}, {claim['epochs']} epochs"
            baselines = f"{float(claim['baseline']):.2f}; {claim['papers_baselines']}"
        yield {
            1: " to ".join(papers),
            2: ours,
            3: claim["includes_papers"],
            4: baselines,
            5: claim["verdict"],
        }
    yield {}


def headline() -> Iterator[Row]:
    lines = [line for line in read_csv("matched/table7.csv") if line["column"] == "Top-1"]
    gains = {line["row"]: line for line in lines if line["block"] == "CIFAR-10: differences"}
    for line in lines:
        if line["block"] == "CIFAR-10":
            gain = gains.get(f"{line['row']}, ViT-nano, zigzag")
            yield {1: with_spread(line), 2: with_interval(gain) if gain else ""}


# Each table by its page and its first heading.
TABLES: dict[tuple[str, str], Callable[[], Iterator[Row]]] = {
    ("speed.md", "Command"): accuracy,
    ("speed.md", "Data"): muon,
    ("speed.md", "Settings"): settings,
    ("speed.md", "Measure"): speed,
    ("large-images.md", "Method"): scores_of_windows,
    ("large-images.md", "Attention"): costs_of_windows,
    ("pretrained.md", "Size"): resizing,
    ("verdicts.md", "The paper claims"): verdicts,
    ("verdicts.md", "Model"): headline,
}


def filled(text: str, heading: str, rows: Iterator[Row]) -> str:
    [body] = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.M)
    lines = []
    for line, row in zip(body.splitlines(), rows, strict=True):
        written = [row.get(column, cell.strip()) for column, cell in enumerate(line.split("|")[1:-1])]
        lines.append("|" + "".join(f" {cell} |" if cell else " |" for cell in written) + "\n")
    return text.replace(body, "".join(lines))


def main() -> None:
    for (name, heading), rows in TABLES.items():
        page = REPO / "docs" / name
        write_text(page, filled(page.read_text(), heading, rows()))


if __name__ == "__main__":
    main()
