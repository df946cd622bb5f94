"""Filling a layout with what the runs scored: means, paired differences, and what a reader must know of them."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from localformer.errors import UserError
from localformer.launch.state import result_of
from localformer.runs.record import Kind, RunRecord
from localformer.runs.sheet import NOTHING, Block, Cell, Sheet
from localformer.runs.summaries import (
    HOW_TO_READ,
    Scored,
    difference_cell,
    mean_cell,
    scored_images,
    seeds_and_hardware,
    shortfalls,
)
from paper.layout import Arm, Layout, Score, Section
from paper.plan import Planner
from paper.records import read_record

COMPARED = ("top1", "miou")
Results = dict[Arm, dict[int, RunRecord]]  # by seed
NOT_POOLED = (Kind.DATA, Kind.SCORED_IMAGES, Kind.MODEL)


def fill(layout: Layout, plan: Planner, papers: Layout | None, with_papers: bool = True) -> Sheet:
    """`papers` is the same table at paper scale, if `layout` is at another. Its figures then stand apart."""
    results: Results = {arm: {} for arm in layout.arms()}
    found, left_out, borrowed = dict[Path, RunRecord](), dict[Path, str](), set[Path]()
    for path, (job, _) in (jobs := plan.jobs(results)).items():
        try:
            if own := result_of(job.config):
                found[path] = own
            elif recorded := read_record(job.config):
                found[path] = recorded
                borrowed.add(path)
        except UserError as error:
            left_out[path] = str(error)
    for arm, by_seed in results.items():
        paths = {seed: path for seed in plan.seeds(arm) if found.get(path := plan.job(arm, seed).path)}
        for seed in sorted(paths, key=lambda seed: paths[seed] in borrowed):  # the user's own runs come first
            record = found[paths[seed]]
            if unlike := [
                d for kept in by_seed.values() for d in kept.facts.differences(record.facts, *NOT_POOLED)
            ]:
                left_out[paths[seed]] = (
                    f"{paths[seed]} has other {unlike[0].kind.value} than its row's other seeds."
                )
            else:
                by_seed[seed] = record
    notes = [f"Left out: {reason}" for reason in left_out.values()]
    blocks = [
        block
        for section in layout.sections
        for block in _ours(section, results, with_papers and papers is None)
    ]
    if papers is None:
        blocks += layout.quoted
    else:
        blocks += [_theirs(section) for section in papers.sections if section.is_the_papers]
    records = [record for path, record in found.items() if path not in left_out]
    notes += [*layout.notes, *_provenance(records)]
    if count := len(borrowed - left_out.keys()):
        notes.append(
            f"{count} of these results are the project's records, in results/records, and "
            f"{len(records) - count} are yours. With RUN you train your own, which replace the records."
        )
    commands = [command for path, (_, command) in jobs.items() if not found.get(path)]
    return Sheet(layout.title, blocks, notes, " ".join(_cautions(records)), commands)


def values_by_seed(score: Score, results: Results) -> dict[int, Scored]:
    def value(scores: Mapping[str, Any]) -> float:
        if score.cell is not None:
            scores = next(
                row for row in scores["cells"] if (row["size"], row["resize"], row["flatten"]) == score.cell
            )
        return float(scores[score.key])

    return {seed: Scored(value(result.details), result) for seed, result in results[score.arm].items()}


def _mean(score: Score, results: Results) -> Cell | str:
    cell = mean_cell(values_by_seed(score, results))
    if score.key == "parameters" and isinstance(cell, Cell):
        return Cell(f"{cell.value / 1e6:.2f}", cell.value / 1e6)
    return cell


def _papers_difference(first: Score, second: Score) -> str:
    return f"{Decimal(first.paper) - Decimal(second.paper):+}" if first.paper and second.paper else NOTHING


def _ours(section: Section, results: Results, with_papers: bool) -> Iterator[Block]:
    """The section's scores, then its comparisons. The paper's figure follows each of ours."""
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
        for result in results[score.arm].values()
    )
    yield Block(section.title, section.labels, names(section.columns), rows, images)

    if not section.pairs:
        return
    compared = [i for i, score in enumerate(section.rows[0].scores) if score and score.key in COMPARED]
    rows = []
    for first, second in ((section.rows[i], section.rows[j]) for i, j in section.pairs):
        scores = [(first.scores[i], second.scores[i]) for i in compared]
        cells = [
            (
                difference_cell(values_by_seed(a, results), values_by_seed(b, results)),
                _papers_difference(a, b),
            )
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
    yield from (f"Ours: {line}" for line in seeds_and_hardware(records))
    if any(record.config.dataset.name == "cifar10_folder" for record in records):
        yield "CIFAR-10 was read from image files. If they are JPEG, it scores a little under the original."


def _cautions(records: Sequence[RunRecord]) -> Iterator[str]:
    versions: dict[str, set[tuple[int, int, str]]] = {}
    for record in records:
        if "train" in (data := record.facts.data or {}):
            dataset = record.config.dataset
            name = dataset.name
            if share := getattr(dataset, "holdout", 0):  # its counts differ on purpose
                name += f" with {share:g} held out"
            versions.setdefault(name, set()).add((data["train"], data["val"], data["digest"]))
    if skipped := {name for record in records for name in (record.facts.data or {}).get("skipped", ())}:
        yield f"Some runs skipped unreadable images, {len(skipped)} in all."
    for name, seen in versions.items():
        if len(seen) > 1:
            yield f"These runs saw {len(seen)} different copies of {name}, so they may not be comparable."
    yield from shortfalls(records)
