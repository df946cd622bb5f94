"""Why the order matters to a scan: its top-1 against two measures of an order, and its gap by epoch."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from scipy.stats import spearmanr

from drawing.command import drawing, options
from localformer.cli.settings import composing
from localformer.curves import order
from localformer.curves.names import in_turn
from localformer.curves.orders import Numbers, of_seed
from localformer.errors import require
from localformer.files import claim_report
from localformer.measures import degrid, straightness
from localformer.plotting import PALETTE, figure
from localformer.reports.cells import Scored, difference_cell
from localformer.reports.sheet import Cell
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics, series
from localformer.text import write_csv
from paper.order_arms import SCALES, all_mixers
from paper.order_benchmark import Benchmark
from paper.plan import Planner
from paper.results import Results, Seeds

GRID = (8, 8)  # a nano's patches on CIFAR-10
MEASURES: dict[str, Callable[[Numbers], float]] = {
    "straightness": lambda indices: straightness(indices, GRID),
    "DeGrid": lambda indices: float(degrid(indices, GRID).mean()),
}


class Point(NamedTuple):
    curves: str
    scores: list[float]  # one for each seed
    measures: dict[str, float]  # the mean over the seeds' orders, and over several curves

    @classmethod
    def of(cls, curves: str, seeds: Seeds) -> "Point":
        orders = [order(name, *GRID) for seed in seeds for name in in_turn(of_seed(curves, seed))]
        measures = {name: fmean(map(measure, orders)) for name, measure in MEASURES.items()}
        return cls(curves, [run.score for run in seeds.values()], measures)


def finished_runs(runs: Path) -> dict[str, dict[str, Seeds]]:
    """By mixer and order, as `make orders SCALE=small` finds them."""
    with composing("train_cls"):
        found = Results(plan := Planner(lambda _: [], runs))
        mixers = [each for each in all_mixers(SCALES["small"]) if each.key in ("plain_scan", "epochs12")]
        benchmark = Benchmark(SCALES["small"], mixers, lambda arm: [*map(found.of(arm).get, plan.seeds(arm))])
        require(benchmark.sweep.read(mixers[0]), "The plain scan has no learning rate yet. Run make orders.")
        return {
            mixer.key: {
                curves: seeds
                for curves in mixer.orders
                if (seeds := found.of(benchmark.confirmed(mixer, curves)))
            }
            for mixer in mixers
        }


def draw_measures(points: list[Point], stem: Path) -> None:
    means = [fmean(point.scores) for point in points]
    with figure(stem, size=(8.5, 3)) as page:
        panels = page.subplots(1, len(MEASURES), sharey=True)
        for axes, name in zip(panels, MEASURES, strict=True):
            values = [round(point.measures[name], 6) for point in points]  # so that equal values tie
            for number, (point, value, mean) in enumerate(zip(points, values, means, strict=True)):
                colour = PALETTE[number % len(PALETTE)]
                axes.plot([value] * len(point.scores), point.scores, "_", c=colour, ms=6)
                axes.plot(value, mean, "os^Dv<>"[number % 7], c=colour, ms=5, label=point.curves)
            correlation = spearmanr(values, means).statistic
            axes.set(
                xlabel=name, title=f"Spearman's correlation is {correlation:+.2f} over {len(points)} orders"
            )
        panels[0].set_ylabel("the plain scan's top-1 (%)")
        handles, labels = panels[0].get_legend_handles_labels()
        page.legend(handles, labels, loc="outside right center", title="means; a dash is a seed")
    rows = [
        [point.curves, len(point.scores), *(f"{value:.3f}" for value in (mean, *point.measures.values()))]
        for point, mean in zip(points, means, strict=True)
    ]
    write_csv(stem.with_suffix(".csv"), ["order", "seeds", "top1", *map(str.lower, MEASURES)], rows)


def draw_gap(arms: dict[str, Seeds], stem: Path) -> None:
    by_epoch: dict[str, dict[float, dict[int, Scored]]] = {curve: {} for curve in arms}
    with figure(stem, size=(7, 2.8)) as page:
        scores, gap = page.subplots(1, 2)
        for colour, (curve, seeds) in zip(PALETTE, arms.items(), strict=False):
            for seed, run in seeds.items():
                points = series(read_metrics(RunFolder(Path(str(run.folder))).metrics), "top1")
                require(points, f"{run.folder} has no metrics.jsonl, so it has no learning curve.")
                label = curve if seed == min(seeds) else None
                scores.plot(*zip(*points, strict=True), c=colour, lw=0.8, label=label)
                for epoch, top1 in points:
                    by_epoch[curve].setdefault(epoch, {})[seed] = Scored(top1, run)
        hilbert, rows = by_epoch["hilbert"], by_epoch["zigzag"]
        cells = {
            epoch: difference_cell(hilbert[epoch], rows[epoch]) for epoch in sorted(hilbert.keys() & rows)
        }
        lines = [(epoch, cell.value, *cell.ends) for epoch, cell in cells.items() if isinstance(cell, Cell)]
        epochs, means, lows, highs = zip(*lines, strict=True)
        gap.axhline(0, color="0.7", linewidth=0.8)
        gap.fill_between(epochs, lows, highs, color=PALETTE[2], alpha=0.2, linewidth=0)
        gap.plot(epochs, means, "o-", c=PALETTE[2], ms=3)
        scores.set(xlabel="epoch", ylabel="the plain scan's test top-1 (%)")
        scores.legend(title="one line for each seed")
        gap.set(xlabel="epoch", ylabel="hilbert minus zigzag, with 95% interval")
    rounded = [[f"{value:.2f}" for value in line] for line in lines]
    write_csv(stem.with_suffix(".csv"), ["epoch", "hilbert_minus_zigzag", "low95", "high95"], rounded)


def main() -> None:
    parser = options(__doc__, "scans")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="yours replace the project's records")
    given = parser.parse_args()
    with drawing(given) as stem:
        runs = finished_runs(given.runs)
        draw_measures([Point.of(*each) for each in runs["plain_scan"].items()], stem)
        longer = runs["epochs12"]
        if len(longer) < 2 or len(longer["hilbert"].keys() & longer["zigzag"]) < 2:
            print("The gap by epoch needs the runs of: make orders SCALE=small MIXERS=epochs12 RUN=local")
            return
        with claim_report(gap := stem.with_name(f"{stem.name}-gap"), "figure", given.overwrite):
            draw_gap(longer, gap)
        print(f"Wrote {gap}.csv {gap}.pdf {gap}.png")


if __name__ == "__main__":
    main()
