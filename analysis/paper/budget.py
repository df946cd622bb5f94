"""`RUN=plan` and `BUDGET`: the runs that are missing, what they will cost, and which of them fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.schema import RunConfig
from localformer.launch.findings import measurements_path
from localformer.launch.jobs import Job, survey
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from localformer.runs.sheet import NOTHING, Block, Cell, Sheet
from localformer.runs.source import Snapshot
from paper.costs import ASSUMED, ASSUMPTION, FROM_RECORDS, RECORDED, Cost, Estimator
from paper.layout import Layout, Row, Section
from paper.plan import Planner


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
        snapshot: Snapshot | None = None,
    ) -> None:
        self.plan, self.left_out = plan, list[tuple[str, float]]()
        self.sections = [(table, each) for table, layout in forecast.items() for each in layout.sections]
        self.jobs = list(ready)  # to start now
        foreseen = plan.jobs(arm for _, section in self.sections for arm in section.arms())
        jobs = {job.path: job for job in (*ready, *(job for job, _ in foreseen.values()))}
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

    def sheet(self, title: str) -> Sheet:
        numbers = {job.path: str(number) for number, job in enumerate(self.missing, start=1)}
        rows: list[list[str | Cell]] = [
            [
                numbers[job.path],
                self._name(job),
                numbers[needed] if (needed := self.waits_for(job)) else NOTHING,
                Cell(f"{cost.multiply_adds / 1e9:.2f}", cost.multiply_adds),
                Cell(f"{cost.flops:.2e}", cost.flops) if cost.flops else NOTHING,
                Cell(f"{cost.hours:,.{1 if cost.is_on_gpu else 2}f}", cost.hours),
                cost.basis,
            ]
            for job, cost in ((job, self.costs[job.path]) for job in self.missing)
        ]
        unit = "GPU-hours" if all(cost.is_on_gpu for cost in self.costs.values()) else "Hours"
        blocks = [
            Block("Missing runs", ["Job", "Run"], ["After", "GMACs", "Train FLOPs", unit, "Rate"], rows),
            Block("Later rounds", ["For", "Needed"], ["Jobs", unit], list(self._later_rounds())),
        ]
        counted = (
            "GMACs are billions of multiply-adds in one image's forward pass. Training costs three such passes, "
            "or four with activation checkpointing."
        )
        return Sheet(
            title,
            [block for block in blocks if block.rows],
            [*([counted] if rows else []), *self.total()],
        )

    def _name(self, job: Job) -> str:
        path = job.path.relative_to(job.config.runs_dir)
        return (
            str(path) if isinstance(job.config, RunConfig) else f"evaluation at {vars(job.config)['sizes']}"
        )


def _hours(costs: Sequence[Cost]) -> str:
    on_gpu, on_cpu = ([cost.hours for cost in costs if cost.is_on_gpu == each] for each in (True, False))
    parts = {f"{sum(on_gpu):,.1f} GPU-hours": on_gpu, f"{sum(on_cpu):,.2f} hours of a CPU core": on_cpu}
    return " and ".join(text for text, hours in parts.items() if hours)


def _reached(run: Path) -> int:
    folder = RunFolder(run)
    lines = read_metrics(folder.metrics) if folder.checkpoint.exists() else []
    return int(lines[-1]["step"]) if lines else 0
