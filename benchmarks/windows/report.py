"""The tables and the figure of the benchmark of windows, from its measurements."""

import statistics
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import ratio, spread
from benchmarks.windows.arms import FULL, TILES
from benchmarks.windows.records import Row
from localformer.intervals import paired_difference
from localformer.plotting import PALETTE, curve_colour, figure
from localformer.reports.sheet import NOTHING, Block, Cell

TASKS = {"aerial": "Aerial images", "camvid": "CamVid"}
RESAMPLINGS = 2000


def grouped(rows: Sequence[Row], *keys: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(itemgetter(*keys)(row), []).append(row)
    return groups


def column(rows: Sequence[Row], key: str) -> list[Any]:
    return [row[key] for row in rows]


def blocks(rows: Sequence[Row]) -> Iterator[Block]:
    parts = grouped(rows, "part")
    yield from (_scores(title, parts[task]) for task, title in TASKS.items() if task in parts)
    for size, own in grouped(parts.get("pass", []), "size").items():
        arms = grouped(own, "arm")
        title = f"{size}x{size}: {own[0]['tokens']:,} tokens, n = {len(arms[str(FULL)])}"
        table = [
            [*costs, _mean(column(each, "cosine"))]
            for costs, each in zip(_costs(arms), arms.values(), strict=True)
        ]
        yield Block(title, ["Attention"], ["Seconds", "Speed", "Peak MiB", "Cosine"], table)
    if calls := parts.get("calls"):
        counts = [
            [row["arm"], f"{row['calls']:,}", f"{row['calls'] / calls[0]['calls']:.2f}"] for row in calls
        ]
        title = "Operator calls of a pass at {size}x{size}".format(**calls[0])
        yield Block(title, ["Attention"], ["Calls", "Over full attention"], counts)
    if steps := parts.get("step"):
        arms = grouped(steps, "arm")
        title = "A training step of {model} at {size}x{size}, n = {n}".format(
            **steps[0], n=len(arms[str(FULL)])
        )
        yield Block(title, ["Attention"], ["Seconds", "Speed", "Peak MiB"], _costs(arms))
    if plans := parts.get("plan"):
        seconds = [[row["arm"], f"{row['tokens']:,}", f"{row['seconds']:.2f}"] for row in plans]
        yield Block("Both plans of a new size, n = 1", ["Attention", "Tokens"], ["Seconds"], seconds)
    if labelled := parts.get("imagenet"):
        yield _labels(grouped(labelled, "arm"))


def _mean(values: Sequence[float]) -> Cell:
    mean = statistics.fmean(values)
    return Cell(f"{mean:.3f} ({min(values):.3f} to {max(values):.3f})", mean, n=len(values))


def _costs(arms: dict[str, list[Row]]) -> list[list[str | Cell]]:
    seconds = {arm: column(own, "seconds") for arm, own in arms.items()}
    return [
        [
            arm,
            spread(seconds[arm], 1),
            ratio(seconds[str(FULL)], seconds[arm]),
            f"{max(column(own, 'mib')):,.0f}",
        ]
        for arm, own in arms.items()
    ]


def mious(images: Sequence[Row]) -> np.ndarray:
    """The mIoU in percent, and then that of each resampling of the images. Every arm gets the same ones."""
    count = len(images)
    drawn = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLINGS)
    both, either = (
        np.vstack([np.ones(count), drawn]) @ np.array([row[key].split() for row in images], float)
        for key in ("both", "either")
    )
    return 100 * (both / either.clip(min=1)).sum(1) / (either > 0).sum(1).clip(min=1)


def _interval(values: np.ndarray, sign: str = "") -> Cell:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return Cell(
        f"{values[0]:{sign}.1f} [{low:{sign}.1f}, {high:{sign}.1f}]", values[0], low95=low, high95=high
    )


def _scores(title: str, rows: Sequence[Row]) -> Block:
    points = grouped(rows, "arm", "scale")
    scores = {point: mious(own) for point, own in points.items()}
    shrunk = max(point for point in points if point[0] == str(FULL))
    windows = next(arm for arm, _ in points if arm not in (str(FULL), str(TILES)))

    def gap(point: Any, other: Any) -> str | Cell:
        return (
            _interval(scores[point] - scores[other], "+") if other in scores and other != point else NOTHING
        )

    table: list[list[str | Cell]] = [
        [
            *(point[0], f"{point[1]:g}", f"{statistics.fmean(column(own, 'seconds')):.2f}"),
            *(_interval(scores[point]), gap(point, shrunk), gap(point, (windows, point[1]))),
        ]
        for point, own in points.items()
    ]
    columns = ["Seconds", "mIoU", f"Minus full attention at {shrunk[1]:g}", "Minus windows at this scale"]
    return Block(
        f"{title}: a linear probe, n = {len(points[shrunk])}", ["Attention", "Scale"], columns, table
    )


def _labels(arms: dict[str, list[Row]]) -> Block:
    full, table = arms[str(FULL)], []
    right = {arm: [100 * each for each in column(own, "accuracy")] for arm, own in arms.items()}
    for arm, own in arms.items():
        gap = paired_difference(right[arm], right[str(FULL)])
        change = f"{gap.mean:+.1f}" + (f" ({gap.low:+.1f} to {gap.high:+.1f})" if gap.low is not None else "")
        same = statistics.fmean(a["predicted"] == b["predicted"] for a, b in zip(own, full, strict=True))
        top1 = statistics.fmean(right[arm])
        table.append([arm, f"{top1:.1f}", NOTHING if own is full else change, f"{100 * same:.1f}"])
    columns = ["Top-1", "Change (95% interval)", "Same class as full attention"]
    return Block(f"ImageNet sample, n = {len(full)}", ["Attention"], columns, table)


def draw(rows: Sequence[Row], stem: Path) -> None:
    """For each task, the score against the time. Each point is one scale."""
    parts = grouped(rows, "part")
    if not (tasks := [task for task in TASKS if task in parts]):
        return
    styles = {str(FULL): ("full attention", "black"), str(TILES): ("tiles", PALETTE[2])}
    with figure(stem, size=(3.7 * len(tasks), 3.1)) as page:
        for axes, task in zip(page.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
            for arm, own in grouped(parts[task], "arm").items():
                label, colour = styles.get(arm, ("windows", curve_colour("hilbert")))
                points, offset = grouped(own, "scale"), (-14, 4) if arm == str(TILES) else (4, -9)
                seconds = [statistics.fmean(column(each, "seconds")) for each in points.values()]
                cells = [_interval(mious(each)) for each in points.values()]
                axes.plot(
                    seconds, [cell.value for cell in cells], "o-", color=colour, markersize=4, label=label
                )
                for scale, time, cell in zip(points, seconds, cells, strict=True):
                    axes.vlines(time, cell.low95, cell.high95, colour, linewidth=0.6, alpha=0.6)
                    axes.annotate(
                        f"{scale:g}", (time, cell.value), offset, textcoords="offset points", color=colour
                    )
            axes.set(title=f"{TASKS[task]}, n = {len(own) // len(points)}", xlabel="Seconds an image")
            axes.set(ylabel="mIoU of a linear probe", xlim=(0, None))
        page.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
