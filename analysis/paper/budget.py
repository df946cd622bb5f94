"""`RUN=plan` and `BUDGET`: the runs that are missing, what they will cost, and which of them fit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.schema import RunConfig
from localformer.launch.findings import measurements_path
from localformer.launch.jobs import Job, survey
from localformer.provenance.source import Snapshot
from localformer.reports.sheet import NOTHING, Block, Cell, Sheet
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from paper.costs import ASSUMED, ASSUMPTION, FROM_RECORDS, RECORDED, Cost, Estimator
from paper.layout import Layout, Row, Score, Section
from paper.plan import Planner, lineage
from paper.resources import Site

ADDITION = "(ours)"
COUNTED = (
    "GMACs are billions of multiply-adds in one image's forward pass. Training costs three such passes, or four with "
    "activation checkpointing, less the branches that stochastic depth skips."
)


class Comparison(NamedTuple):
    """Two rows of a table, with every seed and every run that they need. A part of it would show nothing."""

    name: str
    runs: frozenset[Path]


def comparisons(sections: Sequence[tuple[str, Section]], plan: Planner) -> list[Comparison]:
    """`sections` have their tables' names. A screening is part of the comparisons whose settings it chooses."""

    def runs(section: Section, rows: Iterable[Row]) -> frozenset[Path]:
        arms = [score.arm for row in rows for score in row.scores if score]
        return frozenset(plan.jobs([*section.after, *arms]))

    found = [
        Comparison(
            f"{table}, {section.title}: {first.name} minus {second.name}", runs(section, [first, second])
        )
        for table, section in sections
        for first, second in ((section.rows[i], section.rows[j]) for i, j in section.pairs)
    ]
    needed = frozenset().union(*(each.runs for each in found))
    unpaired = (Comparison(f"{table}, {each.title}", runs(each, each.rows)) for table, each in sections)
    return [*found, *(each for each in unpaired if not each.runs <= needed)]


class Budget:
    """The cost of `forecast`, which has all rounds of each table. Only the jobs in `ready` are chosen already."""

    def __init__(
        self,
        ready: Sequence[Job],
        forecast: Mapping[str, Layout],
        plan: Planner,
        estimator: Estimator,
        site: Site,
        snapshot: Snapshot | None = None,
    ) -> None:
        self.plan, self.site, self.left_out = plan, site, list[tuple[str, float]]()
        self.sections = [(table, each) for table, layout in forecast.items() for each in layout.sections]
        self.jobs = list(ready)  # to start now
        foreseen = plan.jobs(arm for _, section in self.sections for arm in section.arms())
        jobs = {job.path: job for job in (*ready, *(job for job, _ in foreseen.values()))}
        self.foreseen = list(jobs.values())
        self.states = dict(zip(jobs, survey(list(jobs.values()), snapshot), strict=True))
        configs: dict[Path | None, Any] = {path: job.config for path, job in jobs.items()}
        self.costs = {
            path: estimator.training(job.config, 0 if self.states[path].is_redone else _reached(path))
            if isinstance(job.config, RunConfig)
            else estimator.evaluation(job.config, configs[job.needs])
            for path, job in jobs.items()
            if self.states[path].name in ("missing", "failed", "pending", "running")
        }
        self.certain = set(
            plan.jobs(arm for _, each in self.sections if not each.condition for arm in each.arms())
        )
        self.certain |= {job.path for job in ready}

    @property
    def missing(self) -> list[Job]:
        return [job for job in self.jobs if job.path in self.costs]

    def hours(self, runs: Iterable[Path]) -> float:
        return sum(self.costs[path].hours for path in runs if path in self.costs)

    def limit(self, hours: float) -> None:
        """Keep the cheapest comparisons that fit. A run that several share is paid for once."""
        certain = [(table, section) for table, section in self.sections if not section.condition]
        kept, left = frozenset[Path](), comparisons(certain, self.plan)
        while left:
            cheapest = min(left, key=lambda each: self.hours(each.runs - kept))
            if self.hours(kept | cheapest.runs) > hours:
                break
            kept |= cheapest.runs
            left.remove(cheapest)
        self.left_out = [(each.name, self.hours(each.runs - kept)) for each in left]
        self.jobs = [job for job in self.jobs if job.path in kept]
        self.costs = {path: cost for path, cost in self.costs.items() if path in kept}

    def _later_rounds(self) -> Iterator[list[str | Cell]]:
        """A row for each section that has runs which are not chosen yet. A run counts in its first section."""
        seen = {job.path for job in self.jobs}
        for table, section in sorted(self.sections, key=lambda each: bool(each[1].condition)):
            if runs := (self.plan.jobs(section.arms()).keys() & self.costs.keys()) - seen:
                seen |= runs
                hours = Cell(f"{self.hours(runs):,.1f}", self.hours(runs))
                yield [f"{table}, {section.title}", section.condition or "certain", str(len(runs)), hours]

    def waits_for(self, job: Job) -> Path | None:
        return job.needs if job.needs in self.costs else None

    def total(self) -> list[str]:
        left_out = [f"Left out by BUDGET: {name} ({hours:,.1f} more)" for name, hours in self.left_out]
        if not (costs := [cost for path, cost in self.costs.items() if path in self.certain]):
            return (
                ["No comparison that is missing fits the budget.", *left_out]
                if left_out
                else ["No run is missing."]
            )
        disk, peak = sum(cost.disk for cost in costs) / 1e9, sum(cost.peak_disk for cost in costs) / 1e9
        bases = {cost.basis for cost in costs}
        lines = [
            f"In all: {len(costs)} job(s), {sum(cost.flops for cost in costs):.2e} FLOPs of training, "
            f"{_hours(costs)}.",
            self._time_until_done(costs),
            f"Their checkpoints need up to {peak:,.1f} GB while they train, since each run keeps earlier ones, "
            f"and {disk:,.1f} GB at the end.",
        ]
        if later := len(costs) - len(self.missing):
            lines.append(
                f"That includes {later} job(s) of later rounds, whose settings the earlier rounds choose."
            )
        if possible := [cost for path, cost in self.costs.items() if path not in self.certain]:
            lines.append(
                f"Depending on the results, up to {len(possible)} more job(s) follow: {_hours(possible)}."
            )
        if RECORDED in bases:
            lines.append(FROM_RECORDS)
        if ASSUMED in bases:
            lines.append(ASSUMPTION)
        if bases - {ASSUMED, RECORDED}:
            lines.append(
                f"The doctor's speeds are in {measurements_path()}. Other models are scaled by their FLOPs."
            )
        return [*lines, *left_out]

    def _time_until_done(self, costs: Sequence[Cost]) -> str:
        hours = sum(cost.hours for cost in costs)
        if not any(cost.is_on_gpu for cost in costs):
            return f"The nanos of RUN=local run side by side, so eight cores are done in about {_duration(hours / 8)}."
        now = {job.path for job in self.missing}
        later = [job for job in self.foreseen if job.path in self.certain & self.costs.keys() - now]
        done = self.site.hours_until_done([self.missing, later], self.costs)
        return (
            f"RUN=slurm is done in {_duration(done)}, with up to {self.site.most.throttle} jobs at once and no wait in "
            f"the queue. One GPU takes {_duration(hours)}."
        )

    def sheet(self, title: str, marks_additions: bool) -> Sheet:
        """A job stands under the first row that needs it. `marks_additions` is for the paper's own scale."""
        unit = "GPU-hours" if all(cost.is_on_gpu for cost in self.costs.values()) else "Hours"
        missing, places = {job.path: job for job in self.missing}, self._places()
        titles = [f"{table}, {section.title}" for table, section in self.sections]
        listed = sorted(missing, key=lambda path: titles.index(places[path][0]))
        numbers = {path: str(number) for number, path in enumerate(listed, start=1)}
        of_papers = self._of_papers()
        rows: dict[str, list[list[str | Cell]]] = defaultdict(list)
        for path, number in numbers.items():
            job, cost, (section, name, seed) = missing[path], self.costs[path], places[path]
            slurm = self.site.request(job.config, cost)
            rows[section].append(
                [
                    number,
                    f"{name} {ADDITION}" if marks_additions and path not in of_papers else name,
                    str(seed),
                    numbers[needed] if (needed := self.waits_for(job)) else NOTHING,
                    Cell(f"{cost.multiply_adds / 1e9:.2f}", cost.multiply_adds),
                    Cell(f"{cost.flops:.2e}", cost.flops) if cost.flops else NOTHING,
                    Cell(f"{cost.hours:,.{1 if cost.is_on_gpu else 2}f}", cost.hours),
                    f"{slurm.nodes * slurm.gpus} GPU(s), {slurm.time}",
                    cost.basis,
                ]
            )
        columns = ["Seed", "After", "GMACs", "Train FLOPs", unit, "Asks SLURM for", "Rate"]
        blocks = [Block(section, ["Job", "Row"], columns, each) for section, each in rows.items()]
        blocks.append(Block("Later rounds", ["For", "Needed"], ["Jobs", unit], list(self._later_rounds())))
        notes = [COUNTED] if rows else []
        if marks_additions and (added := missing.keys() - of_papers):
            notes.append(
                f"{ADDITION} marks the {len(added)} job(s) that we add to the paper: {self.hours(added):,.1f} hours."
            )
        return Sheet(title, [block for block in blocks if block.rows], [*notes, *self.total()])

    def _cells(self) -> Iterator[tuple[str, Section, Row, str, Score]]:
        for table, section in self.sections:
            for row in section.rows:
                for column, score in zip(section.columns, row.scores, strict=True):
                    if score:
                        yield table, section, row, column, score

    def _places(self) -> dict[Path, tuple[str, str, int]]:
        """Each job's section, name and seed. A row with several runs names each by its column."""
        places: dict[Path, tuple[str, str, int]] = {}
        for steps, role in enumerate(("", ", its start", ", its pretraining")):  # for runs that have no row
            for table, section, row, column, score in self._cells():
                has_several = len({each.arm for each in row.scores if each}) > 1
                name = f"{row.name}: {column[0].lower()}{column[1:]}" if has_several else row.name
                for arm, seed in product(lineage(score.arm)[::-1][steps:][:1], self.plan.seeds(score.arm)):
                    place = f"{table}, {section.title}", name + role, seed
                    places.setdefault(self.plan.job(arm, seed).path, place)
        return places

    def _of_papers(self) -> set[Path]:
        """The jobs behind the figures that the paper reports."""
        cells = self._cells()
        return set(
            self.plan.jobs(score.arm for _, each, *_, score in cells if each.is_the_papers and score.paper)
        )


def _duration(hours: float) -> str:
    if hours < 1:
        return f"{math.ceil(60 * hours)} minute(s)"
    return f"{hours:.1f} hours" if hours < 24 else f"{hours / 24:,.1f} days"


def _hours(costs: Sequence[Cost]) -> str:
    on_gpu, on_cpu = ([cost.hours for cost in costs if cost.is_on_gpu == each] for each in (True, False))
    parts = {f"{sum(on_gpu):,.1f} GPU-hours": on_gpu, f"{sum(on_cpu):,.2f} hours of a CPU core": on_cpu}
    return " and ".join(text for text, hours in parts.items() if hours)


def _reached(run: Path) -> int:
    folder = RunFolder(run)
    lines = read_metrics(folder.metrics) if folder.checkpoint.exists() else []
    return int(lines[-1]["step"]) if lines else 0
