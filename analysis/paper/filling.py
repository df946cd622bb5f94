"""Filling a layout with what the runs scored: means, paired differences, and what a reader must know of them."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from localformer.reports.cells import (
    NOT_RUN,
    Scored,
    chance_marks,
    dead_seeds,
    difference_cell,
    mean_cell,
    with_code_marks,
)
from localformer.reports.notes import (
    HOW_TO_READ,
    caption,
    dead_run_note,
    scored_images,
    seeds_and_hardware,
    shortfalls,
)
from localformer.reports.sheet import NOTHING, Block, Cell, Sheet
from localformer.runs.record import RunRecord
from paper.layout import Arm, Layout, Score, Section, unnumbered
from paper.plan import Planner, lineage
from paper.printed import for_paper
from paper.results import Results, Seeds

COMPARED = ("top1", "miou")


def fill(layout: Layout, plan: Planner, papers: Layout | None, with_papers: bool = True) -> Sheet:
    """`papers` is the same table at paper scale, if `layout` is at another. Its figures then stand apart."""
    results, jobs = Results(plan), plan.jobs(layout.arms())
    filled = [(each, [*_measured(each, results, with_papers and papers is None)]) for each in layout.sections]
    blocks = [block for _, both in filled for block in both]
    if papers is None:
        blocks += layout.quoted
    else:
        blocks += [_theirs(section) for section in papers.sections if section.is_the_papers]
    rows = [results.of(arm) for last in layout.arms() for arm in lineage(last)]
    dead = {row[seed].folder: row[seed] for row in rows for seed in dead_seeds(row)}
    counted = {each.folder: each for row in rows for each in row.values() if each.folder not in dead}
    records = list(counted.values())
    notes = [*dict.fromkeys(results.notes), *layout.remarks, *layout.notes, *_provenance(records)]
    printed_notes = [*layout.notes, *_about_images(records)]
    if count := len(results.borrowed & counted.keys()):
        printed_notes.append(f"The Localformer project's records give {count} of the {len(records)} results.")
        notes.append(
            f"{count} of these results are the project's records, in results/records, and "
            f"{len(records) - count} are yours. With RUN you train your own, which replace the records."
        )
    has_collapsed = any(each.collapse for each in dead.values())
    cautions = [
        *(f"{path.name} was rescued. {plan.rescues[path]}" for path in jobs if path in plan.rescues),
        *(f"{path.name} is not counted. {dead_run_note(run)}" for path, run in dead.items() if path),
        *(["make status prints the command that rescues a collapsed run."] if has_collapsed else []),
        *_cautions(records),
    ]
    commands = [command for path, (_, command) in jobs.items() if path not in results.ended]
    # A paper leaves out the screening, unless there is nothing else yet.
    shown = [(section, both) for section, both in filled if not section.is_screening] or filled
    scored = [each for section, _ in shown for arm in section.arms() for each in results.of(arm).values()]
    printed = Sheet(
        caption(unnumbered(layout.title), scored),
        [for_paper(section, *both) for section, both in shown],
        printed_notes,
    )
    return Sheet(layout.title, blocks, notes, " ".join(cautions), commands, for_paper=printed)


def _marked(cell: Cell | str, results: Results, *arms: Arm) -> Cell | str:
    """With what a cell of these arms cannot see: their rescues, and the runs that they start from or score."""
    plan, parents = results.plan, [[results.of(each) for each in lineage(arm)[:-1]] for arm in arms]
    seeds = [{plan.job(each, seed).path for each in lineage(arm)} for arm in arms for seed in plan.seeds(arm)]
    rescued = sum(not paths.isdisjoint(plan.rescues) for paths in seeds)
    marks = chance_marks(*(row for rows in parents for row in rows))
    if not isinstance(cell, Cell):
        return ", ".join(marks) if cell == NOT_RUN and any("collapsed" in mark for mark in marks) else cell
    for rows in zip(*parents, strict=False):
        cell = with_code_marks(cell, *(row.values() for row in rows))
    return cell.marked(*marks, *([f"{rescued} rescued"] if rescued else []))


def values_by_seed(score: Score, seeds: Seeds) -> dict[int, Scored]:
    def value(scores: Mapping[str, Any]) -> float:
        if score.cell is not None:
            keys = ("size", "resize", "flatten")[: len(score.cell)]
            scores = next(row for row in scores["cells"] if tuple(row[key] for key in keys) == score.cell)
        return float(scores[score.key])

    return {seed: Scored(value(result.details), result) for seed, result in seeds.items()}


def _mean(score: Score, results: Results) -> Cell | str:
    cell = mean_cell(values_by_seed(score, results.of(score.arm)))
    if score.key == "parameters" and isinstance(cell, Cell):
        return Cell(f"{cell.value / 1e6:.2f}", cell.value / 1e6)
    return _marked(cell, results, score.arm)


def _difference(first: Score, second: Score, results: Results) -> Cell | str:
    cell = difference_cell(*(values_by_seed(score, results.of(score.arm)) for score in (first, second)))
    return _marked(cell, results, first.arm, second.arm)


def _papers_difference(first: Score, second: Score) -> str:
    return f"{Decimal(first.paper) - Decimal(second.paper):+}" if first.paper and second.paper else NOTHING


def _measured(section: Section, results: Results, with_papers: bool) -> Iterator[Block]:
    """The section's scores, then its comparisons. The paper's figure follows each measured one."""
    kept = slice(2 if with_papers else 1)

    def names(columns: Sequence[str]) -> list[str]:
        return [
            name for column in columns for name in (column, f"paper's {column[0].lower()}{column[1:]}")[kept]
        ]

    rows: list[list[str | Cell]] = []
    for row in section.rows:
        cells: list[Sequence[str | Cell]] = [
            (_mean(s, results), s.paper or NOTHING) if s else (NOTHING, NOTHING) for s in row.scores
        ]
        rows.append([*row.labels, *(cell for both in cells for cell in both[kept])])
    images = scored_images(
        result
        for row in section.rows
        for score in row.scores
        if score
        for result in results.of(score.arm).values()
    )
    yield Block(section.title, section.labels, names(section.columns), rows, images)

    if not section.pairs:
        return
    compared = [i for i, score in enumerate(section.rows[0].scores) if score and score.key in COMPARED]
    rows = []
    for first, second in ((section.rows[i], section.rows[j]) for i, j in section.pairs):
        scores = [(first.scores[i], second.scores[i]) for i in compared]
        cells = [
            (_difference(a, b, results), _papers_difference(a, b))
            if a and b and (a.arm, a.cell) != (b.arm, b.cell)
            else (NOTHING, NOTHING)
            for a, b in scores
        ]
        rows.append([first.name, second.name, *(cell for both in cells for cell in both[kept])])
    yield Block(
        f"{section.title}: differences",
        ["This", "minus this"],
        names([section.columns[i] for i in compared]),
        rows,
        images,
    )


def _theirs(section: Section) -> Block:
    rows = [
        [*row.labels, *(score.paper if score and score.paper else NOTHING for score in row.scores)]
        for row in section.rows
        if any(score and score.paper for score in row.scores)
    ]
    return Block(
        f"The paper's figures, for its own models: {section.title}", section.labels, section.columns, rows
    )


def _provenance(records: Sequence[RunRecord]) -> Iterator[str]:
    yield f"{HOW_TO_READ} The paper reports single runs."
    yield from seeds_and_hardware(records)
    yield from _about_images(records)


def _about_images(records: Sequence[RunRecord]) -> Iterator[str]:
    if any(record.config.dataset.name == "cifar10_folder" for record in records):
        yield "CIFAR-10 was read from image files. If they are JPEG, it scores a little under the original."


def _cautions(records: Sequence[RunRecord]) -> Iterator[str]:
    versions: dict[str, set[tuple[int, int, str]]] = {}
    for record in records:
        if "train" in (data := record.facts.data or {}):
            dataset = record.config.dataset
            name = str(dataset.name)
            if share := getattr(dataset, "holdout", 0):  # its counts differ on purpose
                name += f" with {share:g} held out"
            versions.setdefault(name, set()).add((data["train"], data["val"], data["digest"]))
    if skipped := {name for record in records for name in (record.facts.data or {}).get("skipped", ())}:
        yield f"Some runs skipped unreadable images, {len(skipped)} in all."
    for name, seen in versions.items():
        if len(seen) > 1:
            yield f"These runs saw {len(seen)} different copies of {name}, so they may not be comparable."
    yield from shortfalls(records)
