"""The figures of `localformer-compare`: learning curves, also beside DeiT's or timm's, and a selection."""

import csv
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from localformer.errors import UserError
from localformer.files import Json
from localformer.plotting import PALETTE, figure, wrapped
from localformer.reports.cells import counted
from localformer.reports.comparison import Panel
from localformer.reports.groups import shown
from localformer.reports.names import readable
from localformer.reports.selection import Candidate, Screening, Selection
from localformer.runs.metrics import SCORES, Line, read_metrics, series
from localformer.text import read_lines

# Maps DeiT's and timm's metric names to ours.
KEYS = {"train_loss": "loss", "test_acc1": "top1", "eval_top1": "top1"}


class Reference(NamedTuple):
    name: str
    series: dict[str, dict[float, float]]  # for "loss" and "top1", the value after each epoch


def read_reference(path: Path) -> Reference:
    """Read a DeiT or timm log. Both count epochs from 0 and repeat some on a resume; an epoch's last line wins."""
    lines = read_lines("--reference", path.expanduser())
    series: dict[str, dict[float, float]] = {key: {} for key in KEYS.values()}
    try:
        for row in _rows(lines):
            for theirs, ours in KEYS.items():
                if row.get(theirs) not in (None, "", theirs):  # timm repeats its header
                    series[ours][_number(row, "epoch") + 1] = _number(row, theirs)
        if not all(0 <= top1 <= 100 for top1 in series["top1"].values()):
            raise ValueError("a top-1 is not from 0 to 100")
        if not series["top1"]:
            raise ValueError("it has no test_acc1, and no eval_top1 in its first line")
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(
            f"Cannot read --reference {path} ({error}). Give DeiT's log.txt, with epoch and test_acc1 in each "
            "line, or timm's summary.csv, with the columns epoch and eval_top1."
        ) from error
    in_order = {key: dict(sorted(each.items())) for key, each in series.items()}
    return Reference("/".join(path.parts[-2:]), in_order)


def _rows(lines: list[str]) -> list[Json]:
    if objects := [json.loads(line) for line in lines if line.startswith("{")]:
        return objects
    # A spreadsheet saves with the separator of its region.
    separator = max(",;\t", key="".join(lines[:1]).count)
    return list(csv.DictReader((line.lower().replace(" ", "") for line in lines), delimiter=separator))


def _number(row: Json, key: str) -> float:
    if row.get(key) in (None, ""):
        raise ValueError(f"a line has no {key}")
    return float(str(row[key]).replace(",", "."))  # some regions write a decimal comma


MAX_PANELS = 12
LINE_STYLES = ("-", "--", ":", "-.")


def plot_curves(panels: Sequence[Panel], references: Sequence[Reference], stem: Path) -> bool:
    """Draw the learning curves. Returns False if no run has a metrics.jsonl."""
    if not (drawn := list(filter(_has_metrics, panels))[:MAX_PANELS]):
        return False
    with figure(stem, size=(9, 2.8 * len(drawn))) as page:
        for (loss, score), panel in zip(page.subplots(len(drawn), 2, squeeze=False), drawn, strict=True):
            _draw_panel(loss, score, panel, references)
    return True


def _has_metrics(panel: Panel) -> bool:
    return any(run.folder.metrics.exists() for group in panel.groups for run in group.runs.values())


def _draw_panel(loss: Axes, score: Axes, panel: Panel, references: Sequence[Reference]) -> None:
    first = panel.groups[0].record
    for number, group in enumerate(panel.groups):
        seeds = [read_metrics(run.folder.metrics) for run in group.counted]
        runs = f"n={len(seeds)}" if group.record.is_finished else f"seed {min(group.runs)}, unfinished"
        label = wrapped(f"{', '.join(panel.label(group))} ({runs})", 36)
        _draw(loss, seeds, "loss", number, label)
        _draw(score, seeds, group.record.score_key, number, label)
    for number, (name, found) in enumerate(references if first.score_key == "top1" else ()):
        style = LINE_STYLES[(number + 1) % len(LINE_STYLES)]
        for axes, points in ((loss, found["loss"]), (score, found["top1"])):
            axes.plot(list(points), list(points.values()), style, color="0.4", label=wrapped(name, 36))
    split = "held-out" if first.is_held_out else "validation"
    loss.set(title=wrapped(panel.title, 50), xlabel="epoch", ylabel="training loss")
    score.set(xlabel="epoch", ylabel=f"{split} {SCORES[first.score_key]} (%)")
    score.legend(title=wrapped(", ".join(panel.columns), 36), loc="upper left", bbox_to_anchor=(1, 1))


def _draw(axes: Axes, seeds: list[list[Line]], key: str, number: int, label: str) -> None:
    by_epoch: dict[float, list[float]] = defaultdict(list)
    for epoch, value in (point for lines in seeds for point in series(lines, key)):
        by_epoch[epoch].append(value)
    most = max(map(len, by_epoch.values()), default=0)
    # Only the epochs that every seed has logged are drawn.
    epochs = sorted(epoch for epoch, values in by_epoch.items() if len(values) == most)
    values = np.array([by_epoch[epoch] for epoch in epochs]).reshape(len(epochs), max(most, 1))
    colour, style = PALETTE[number % len(PALETTE)], LINE_STYLES[number // len(PALETTE) % len(LINE_STYLES)]
    marker = "." if len(epochs) < 40 else None
    axes.plot(epochs, values.mean(1), style, color=colour, label=label, marker=marker)
    axes.fill_between(epochs, values.min(1), values.max(1), color=colour, alpha=0.15, linewidth=0)


def plot_selection(selection: Selection, stem: Path) -> None:
    candidates, score = selection.candidates, SCORES[selection.labels.groups[0].record.score_key]
    count = len(selection.keys) + any(each.confirmed for each in candidates)
    with figure(stem, size=(3.2 * count + 1.4, 2.8)) as page:
        panels = page.subplots(1, count, squeeze=False)[0]
        for index, key in enumerate(selection.keys):
            _draw_sweep(panels[index], [each.screening for each in candidates], index)
            panels[index].set(xlabel=readable(key), ylabel=f"held-out {score} (%)")
            panels[index].set_title("The sweep, with each choice ringed")
        title = wrapped(readable(", ".join(selection.labels.columns)), 24)
        page.legend(*panels[0].get_legend_handles_labels(), title=title, loc="outside right upper")
        if count > len(selection.keys):
            _draw_confirmed(panels[-1], candidates)
            panels[-1].set(ylabel=f"test {score} (%)", title="The choices: fresh seeds, and their mean")


def _draw_sweep(axes: Axes, screenings: Sequence[Screening], index: int) -> None:
    """Plot the score against the setting at `index`, taking the best value of any other setting at each point."""
    tried = list(dict.fromkeys(values[index] for each in screenings for values in each.scores))
    is_numeric = all(type(value) in (int, float) for value in tried)
    x = {value: value if is_numeric else i for i, value in enumerate(tried)}
    for number, each in enumerate(screenings):
        points: dict[float, float] = {}
        for values in sorted(each.scores, key=each.mean):
            points[x[values[index]]] = each.mean(values)
        colour = PALETTE[number % len(PALETTE)]
        axes.plot(*zip(*sorted(points.items()), strict=True), ".-", color=colour, label=wrapped(each.arm, 24))
        axes.plot(x[each.best[index]], each.mean(each.best), "o", color=colour, ms=9, fillstyle="none")
    if is_numeric and 0 < 4 * min(tried) <= max(tried):
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(list(x.values()), [shown(value) for value in x])


def _draw_confirmed(axes: Axes, candidates: Sequence[Candidate]) -> None:
    for number, each in enumerate(candidates):
        if each.confirmed:
            values = [score.value for score in counted(each.confirmed.scores()).values()]
            colour = PALETTE[number % len(PALETTE)]
            axes.plot([number] * len(values), values, ".", color=colour, alpha=0.6)
            axes.hlines(statistics.fmean(values), number - 0.25, number + 0.25, color=colour)
    axes.set_xticks(range(len(candidates)), [wrapped(each.screening.arm, 14) for each in candidates])
    axes.set_xlim(-0.6, len(candidates) - 0.4)
