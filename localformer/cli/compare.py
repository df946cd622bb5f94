"""`make compare` and `localformer-compare`."""

import argparse
from pathlib import Path

from localformer.errors import reporting_errors, require
from localformer.files import claim_report
from localformer.inputs import Today
from localformer.reports.comparison import (
    ABOUT_COSTS,
    Group,
    Run,
    arrange,
    baseline_notes,
    block,
    code_notes,
    group_runs,
    read_baseline,
    read_runs,
    with_costs,
)
from localformer.reports.notes import HOW_TO_READ, seeds_and_hardware, shortfalls
from localformer.reports.selection import select, selection_sheet
from localformer.reports.sheet import Block, Sheet, as_text, write_sheet


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Compare a folder's runs, grouped by the settings in which they differ.",
        epilog="Example: localformer-compare runs --by flatten --baseline zigzag",
    )
    option = parser.add_argument
    option("runs", type=Path, help="a folder of runs, searched to any depth")
    option(
        "--by", nargs="+", default=[], metavar="KEY", help="the settings that rows differ in; by default all"
    )
    option(
        "--baseline", metavar="VALUE", help="VALUE or KEY=VALUE of the row to subtract; by default the first"
    )
    option("--select", nargs="+", metavar="KEY", help="choose these settings on a sweep with dataset.holdout")
    option("--seeds", type=int, default=5, metavar="N", help="with --select: fresh seeds to test the choice")
    option(
        "--reference",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="DeiT's log.txt or timm's summary.csv, to draw beside the learning curves",
    )
    option("--out", type=Path, metavar="FOLDER", help="where the files go; by default the folder of runs")
    option("--overwrite", action="store_true", help="also overwrite files that this command did not write")
    return parser.parse_args()


def main() -> None:
    given = read_options()
    with reporting_errors():
        runs, others = read_runs(given.runs.expanduser())
        today = Today()
        runs = [Run(run.folder, today.marked(run.record)) if run.record.is_finished else run for run in runs]
        groups, uncounted = group_runs(
            [run for run in runs if run.record.is_finished], given.runs.expanduser()
        )
        rows = [*others, *uncounted]
        left_out = (
            [Block("Not counted", ["Run", "State"], ["Detail"], rows, is_for_a_paper=False)] if rows else []
        )
        stem = (given.out or given.runs).expanduser() / ("selection" if given.select else "comparison")
        with claim_report(stem, "localformer-compare", given.overwrite):
            unfinished = [run for run in runs if not run.record.is_finished]
            if given.select:
                choose(given, groups, [run for run in unfinished if run.has_failed], left_out, stem)
            else:
                compare(
                    given,
                    groups,
                    [Group({run.record.training.seed: run}) for run in unfinished],
                    left_out,
                    stem,
                )


def compare(
    given: argparse.Namespace, groups: list[Group], unfinished: list[Group], left_out: list[Block], stem: Path
) -> None:
    from localformer.reports.plots import plot_curves, read_reference  # matplotlib is slow to import

    references = [read_reference(path) for path in given.reference]
    panels = arrange(groups, given.by) if groups else []
    marks = read_baseline(given.baseline, panels) if groups else {}
    counted = [run.record for group in groups for run in group.counted]
    notes = [
        HOW_TO_READ,
        ABOUT_COSTS,
        *seeds_and_hardware(counted),
        *code_notes(groups),
        *baseline_notes(panels, marks),
    ]
    sheet = Sheet(
        "Comparison of runs",
        [*(with_costs(block(panel, marks), panel) for panel in panels), *left_out],
        notes,
        " ".join(shortfalls(counted)),
    )
    write_sheet(sheet, stem)
    print(as_text(sheet), flush=True)
    is_drawn = plot_curves(
        arrange([*groups, *unfinished], given.by) if unfinished else panels, references, stem
    )
    print(f"Wrote {stem}.md, .tex and .csv" + (", and the curves as .png and .pdf" if is_drawn else ""))


def choose(
    given: argparse.Namespace, groups: list[Group], failed: list[Run], left_out: list[Block], stem: Path
) -> None:
    require(
        not (given.by or given.reference),
        "--select makes its own rows and figure. Drop --by and --reference.",
    )
    require(1 <= given.seeds <= 100, "--seeds takes a number from 1 to 100.")
    selection = select(groups, failed, given.select, given.seeds)
    sheet = selection_sheet(selection, given.runs, given.baseline)
    sheet.blocks += left_out
    write_sheet(sheet, stem)
    print(as_text(sheet), flush=True)

    from localformer.reports.plots import plot_selection

    plot_selection(selection, stem)
    print(f"Wrote {stem}.md, .tex and .csv, and the figure as .png and .pdf")


if __name__ == "__main__":
    main()
