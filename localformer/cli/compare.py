"""`make compare` and `localformer-compare`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from localformer.errors import UserError, reporting_errors, require
from localformer.files import claim_report
from localformer.inputs import Today
from localformer.reports.comparison import (
    ABOUT_GMACS,
    ABOUT_SPEED,
    arrange,
    baseline_notes,
    block,
    for_paper,
    read_baseline,
    with_costs,
)
from localformer.reports.groups import Group, Rows, Run, code_notes, group_runs, read_runs
from localformer.reports.names import read_names
from localformer.reports.notes import HOW_TO_READ, caption, seeds_and_hardware, shortfalls
from localformer.reports.selection import select, selection_sheet
from localformer.reports.sheet import Block, Sheet
from localformer.reports.writing import as_text, write_sheet


def read_options() -> Namespace:
    parser = ArgumentParser(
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
    option(
        "--names",
        nargs="+",
        default=[],
        metavar="VALUE=NAME",
        help="what the table calls a value or a setting",
    )
    option("--out", type=Path, metavar="FOLDER", help="where the files go; by default the folder of runs")
    option("--overwrite", action="store_true", help="also overwrite files that this command did not write")
    return parser.parse_args()


def main() -> None:
    given = read_options()
    with reporting_errors():
        given.names = read_names(given.names)
        runs, others = read_runs(root := given.runs.expanduser())
        today = Today()
        finished = [Run(run.folder, today.marked(run.record)) for run in runs if run.record.is_finished]
        unfinished = [run for run in runs if not run.record.is_finished]
        groups, uncounted = group_runs(finished, root)
        stem = (given.out or root).expanduser() / ("selection" if given.select else "comparison")
        with claim_report(stem, "localformer-compare", given.overwrite):
            work = choose if given.select else compare
            work(given, groups, unfinished, [*others, *uncounted], stem)


def compare(given: Namespace, groups: list[Group], unfinished: list[Run], left_out: Rows, stem: Path) -> None:
    from localformer.reports.plots import plot_curves, read_reference  # matplotlib is slow to import

    references = [read_reference(path) for path in given.reference]
    panels = arrange(groups, given.by) if groups else []
    marks = read_baseline(given.baseline, panels) if groups else {}
    counted = [run.record for group in groups for run in group.counted]
    notes = [
        HOW_TO_READ,
        f"{ABOUT_GMACS} {ABOUT_SPEED}",
        *seeds_and_hardware(counted),
        *code_notes(groups),
        *baseline_notes(panels, marks),
    ]
    blocks = [with_costs(block(panel, marks), panel) for panel in panels]
    title, caution = "Comparison of runs", " ".join(shortfalls(counted))
    printed = Sheet(
        caption(title, counted, names_model=True), [*map(for_paper, blocks)], [ABOUT_GMACS], caution
    )
    report(Sheet(title, blocks, notes, caution, for_paper=printed), given.names, left_out, stem)
    alone = [Group({run.record.training.seed: run}) for run in unfinished]
    is_drawn = plot_curves(arrange([*groups, *alone], given.by) if alone else panels, references, stem)
    print(f"Wrote {stem}.md, .tex and .csv" + (", and the curves as .png and .pdf" if is_drawn else ""))


def choose(given: Namespace, groups: list[Group], unfinished: list[Run], left_out: Rows, stem: Path) -> None:
    if given.by or given.reference:
        raise UserError("--select makes its own rows and figure. Drop --by and --reference.")
    require(1 <= given.seeds <= 100, "--seeds takes a number from 1 to 100.")
    selection = select(groups, [run for run in unfinished if run.has_failed], given.select, given.seeds)
    report(selection_sheet(selection, given.runs, given.baseline), given.names, left_out, stem)

    from localformer.reports.plots import plot_selection

    plot_selection(selection, stem)
    print(f"Wrote {stem}.md, .tex and .csv, and the figure as .png and .pdf")


def report(sheet: Sheet, names: dict[str, str], left_out: Rows, stem: Path) -> None:
    sheet.names = names
    if left_out and sheet.for_paper:
        sheet.blocks.append(Block("Not counted", ["Run", "State"], ["Detail"], left_out))
        states = Counter(state for _, state, _ in left_out)
        counts = ", ".join(f"{n} {state}" for state, n in states.items())
        sheet.for_paper.notes.append(f"Runs that do not count: {counts}.")
    write_sheet(sheet, stem)
    print(as_text(sheet), flush=True)


if __name__ == "__main__":
    main()
