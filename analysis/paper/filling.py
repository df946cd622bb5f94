"""Filling a layout with what the runs scored: means, paired differences, and what a reader must know of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Any

from localformer.errors import UserError
from localformer.launch.jobs import Job, result_of
from localformer.runs.record import RunRecord
from localformer.runs.sheet import (
    HOW_TO_READ,
    NOTHING,
    Block,
    Cell,
    Scored,
    Sheet,
    chance_marks,
    dead_run_note,
    dead_seeds,
    difference_cell,
    mean_cell,
    other_code_notes,
    scored_images,
    seeds_and_hardware,
    shortfalls,
)
from localformer.runs.source import OtherCode
from paper.layout import Arm, Layout, Score, Section
from paper.plan import Planner, lineage
from paper.records import read_record

COMPARED = ("top1", "miou")
Results = dict[Arm, dict[int, RunRecord]]  # by seed


@dataclass
class Found:
    """The results of a table's jobs, by their folders."""

    counted: dict[Path, RunRecord] = field(default_factory=dict)
    borrowed: set[Path] = field(default_factory=set)  # those that are the project's records
    collapsed: dict[Path, str] = field(default_factory=dict)
    dead: dict[Path, str] = field(default_factory=dict)  # near chance, beside a seed that learned
    left_out: dict[Path, str] = field(default_factory=dict)
    other_code: list[OtherCode] = field(default_factory=list)  # between the user's own runs

    def read(self, job: Job) -> None:
        try:
            if (own := result_of(job.config)) and own.collapse:
                self.collapsed[job.path] = own.collapse
            elif own:
                self.counted[job.path] = own
            elif job.needs not in self.collapsed and (recorded := read_record(job.config)):
                self.counted[job.path] = recorded
                self.borrowed.add(job.path)
        except UserError as error:
            self.left_out[job.path] = str(error)

    def pool(self, paths: Mapping[int, Path]) -> dict[int, RunRecord]:
        """One row's seeds, as far as they are alike. The user's own runs come first."""
        pooled: dict[int, RunRecord] = {}
        for seed, path in sorted(paths.items(), key=lambda item: item[1] in self.borrowed):
            if (record := self.counted.get(path)) is None:
                continue
            if unlike := [each for kept in pooled.values() for each in kept.pooling_differences(record)]:
                self.left_out[path] = f"{path} has other {unlike[0].kind.value} than its row's other seeds."
                if path not in self.borrowed:
                    self.other_code += filter(None, (kept.other_code(record) for kept in pooled.values()))
            else:
                pooled[seed] = record
        return pooled

    def by_seed(self, paths: Mapping[int, Path]) -> dict[int, RunRecord]:
        return {seed: self.counted[path] for seed, path in paths.items() if path in self.counted}

    def compare(self, section: Section, results: Results) -> None:
        """Note the code that keeps the user's rows from being subtracted."""
        records = [self.counted[path] for path in self.borrowed]
        for pair in section.pairs:
            for scores in zip(*(section.rows[row].scores for row in pair), strict=True):
                runs = [results[score.arm].values() if score else () for score in scores]
                for first, second in product(*runs):
                    if first not in records and second not in records:
                        self.other_code += filter(None, [first.other_code(second, shared_only=True)])


def fill(layout: Layout, plan: Planner, papers: Layout | None, with_papers: bool = True) -> Sheet:
    """`papers` is the same table at paper scale, if `layout` is at another. Its figures then stand apart."""
    found, jobs = Found(), plan.jobs(layout.arms())
    for job, _ in jobs.values():
        found.read(job)
    results: Results = {}
    marks: dict[Arm, list[str]] = {}
    for arm in layout.arms():
        # A dead seed of the arm itself stays in `results`, where the cells leave it out and say so.
        *parents, own = (
            {seed: plan.job(each, seed).path for seed in plan.seeds(arm)} for each in lineage(arm)
        )
        inherited = [found.by_seed(paths) for paths in parents]
        lost = {seed for row in inherited for seed in dead_seeds(row)}
        results[arm] = found.pool({seed: path for seed, path in own.items() if seed not in lost})
        marks[arm] = [*_marks([*parents, own], plan, found), *chance_marks(*inherited)]
        for paths, row in zip([*parents, own], [*inherited, results[arm]], strict=True):
            found.dead |= {paths[seed]: dead_run_note(row[seed]) for seed in dead_seeds(row)}
    for section in layout.sections:
        found.compare(section, results)
    notes = [f"Left out: {reason}" for reason in found.left_out.values()]
    notes += other_code_notes(found.other_code, plan.runs)
    blocks = [
        block
        for section in layout.sections
        for block in _ours(section, results, marks, with_papers and papers is None)
    ]
    if papers is None:
        blocks += layout.quoted
    else:
        blocks += [_theirs(section) for section in papers.sections if section.is_the_papers]
    records = [record for path, record in found.counted.items() if path not in found.left_out]
    notes += [*layout.notes, *_provenance(records)]
    if count := len(found.borrowed - found.left_out.keys()):
        notes.append(
            f"{count} of these results are the project's records, in results/records, and "
            f"{len(records) - count} are yours. With RUN you train your own, which replace the records."
        )
    cautions = [
        *(f"{path.name} was rescued. {plan.rescues[path]}" for path in jobs if path in plan.rescues),
        *(f"{path.name} is not counted. {how}" for path, how in (found.collapsed | found.dead).items()),
        *(["make status prints the command that rescues a collapsed run."] if found.collapsed else []),
        *_cautions(records),
    ]
    ended = found.counted.keys() | found.collapsed.keys()
    commands = [command for path, (_, command) in jobs.items() if path not in ended]
    return Sheet(layout.title, blocks, notes, " ".join(cautions), commands)


def _marks(runs: Sequence[Mapping[int, Path]], plan: Planner, found: Found) -> list[str]:
    """How many of an arm's seeds collapsed or were rescued. `runs` has the arm's own, and those that they need."""
    seeds = [{paths[seed] for paths in runs} for seed in runs[0]]
    counts = {
        "collapsed": sum(not paths.isdisjoint(found.collapsed) for paths in seeds),
        "rescued": sum(not paths.isdisjoint(plan.rescues) for paths in seeds),
    }
    return [f"{count} {word}" for word, count in counts.items() if count]


def values_by_seed(score: Score, results: Results) -> dict[int, Scored]:
    def value(scores: Mapping[str, Any]) -> float:
        if score.cell is not None:
            keys = ("size", "resize", "flatten")[: len(score.cell)]
            scores = next(row for row in scores["cells"] if tuple(row[key] for key in keys) == score.cell)
        return float(scores[score.key])

    return {seed: Scored(value(result.details), result) for seed, result in results[score.arm].items()}


def _mean(score: Score, results: Results, marks: list[str]) -> Cell | str:
    cell = mean_cell(values_by_seed(score, results))
    if score.key == "parameters" and isinstance(cell, Cell):
        return Cell(f"{cell.value / 1e6:.2f}", cell.value / 1e6)
    return _marked(cell, marks)


def _marked(cell: Cell | str, marks: list[str]) -> Cell | str:
    if isinstance(cell, Cell):
        return cell.marked(*marks)
    return ", ".join(marks) if any("collapsed" in mark for mark in marks) else cell


def _papers_difference(first: Score, second: Score) -> str:
    return f"{Decimal(first.paper) - Decimal(second.paper):+}" if first.paper and second.paper else NOTHING


def _ours(
    section: Section, results: Results, marks: Mapping[Arm, list[str]], with_papers: bool
) -> Iterator[Block]:
    """The section's scores, then its comparisons. The paper's figure follows each of ours."""
    kept = slice(2 if with_papers else 1)

    def names(columns: Sequence[str]) -> list[str]:
        return [
            name for column in columns for name in (column, f"paper's {column[0].lower()}{column[1:]}")[kept]
        ]

    rows: list[list[str | Cell]] = []
    for row in section.rows:
        cells: list[Sequence[str | Cell]] = [
            (_mean(s, results, marks[s.arm]), s.paper or NOTHING) if s else (NOTHING, NOTHING)
            for s in row.scores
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
                _marked(
                    difference_cell(values_by_seed(a, results), values_by_seed(b, results)),
                    [*marks[a.arm], *marks[b.arm]],
                ),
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
