"""`RUN=plan` and `BUDGET`: the runs that are missing, what they will cost, and which of them fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.schema import RunConfig
from localformer.launch.findings import measurements_path, read_measurements
from localformer.launch.jobs import Job, State
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from localformer.runs.sheet import NOTHING, Block, Cell, Sheet
from paper.costs import ASSUMED, ASSUMPTION, Estimator
from paper.layout import Layout, Row
from paper.model_counter import ModelCounter
from paper.plan import Planner


class Comparison(NamedTuple):
    """Two rows of a table, with every seed and every run that they need. A part of it would show nothing."""

    name: str
    runs: frozenset[Path]


def comparisons(layouts: Mapping[str, Layout], plan: Planner) -> Iterator[Comparison]:
    def runs(rows: Iterable[Row]) -> frozenset[Path]:
        return frozenset(plan.jobs(score.arm for row in rows for score in row.scores if score))

    for table, layout in layouts.items():
        for section in layout.sections:
            for first, second in ((section.rows[i], section.rows[j]) for i, j in section.pairs):
                name = f"{table}, {section.title}: {first.name} minus {second.name}"
                yield Comparison(name, runs([first, second]))
            if not section.pairs:  # a screening
                yield Comparison(f"{table}, {section.title}", runs(section.rows))


class Budget:
    def __init__(self, jobs: Sequence[Job], states: Sequence[State], counter: ModelCounter) -> None:
        self.jobs, self.left_out = list(jobs), list[tuple[str, float]]()
        self.states = {job.path: state for job, state in zip(jobs, states, strict=True)}
        configs: dict[Path | None, Any] = {job.path: job.config for job in jobs}
        estimator = Estimator(read_measurements(), counter)
        self.costs = {
            job.path: estimator.training(job.config, _reached(job.path))
            if isinstance(job.config, RunConfig)
            else estimator.evaluation(job.config, configs[job.needs])
            for job in jobs
            if self.states[job.path].name in ("missing", "failed", "pending", "running")
        }

    @property
    def missing(self) -> list[Job]:
        return [job for job in self.jobs if job.path in self.costs]

    def hours(self, runs: Iterable[Path]) -> float:
        return sum(self.costs[path].hours for path in runs if path in self.costs)

    def limit(self, hours: float, wanted: Iterable[Comparison]) -> None:
        """Keep the cheapest comparisons that fit. A run that several share is paid for once."""
        kept, left = frozenset[Path](), list(wanted)
        while left:
            cheapest = min(left, key=lambda each: self.hours(each.runs - kept))
            if self.hours(kept | cheapest.runs) > hours:
                break
            kept |= cheapest.runs
            left.remove(cheapest)
        self.left_out = [(each.name, self.hours(each.runs - kept)) for each in left]
        self.jobs = [job for job in self.jobs if job.path in kept]
        self.costs = {path: cost for path, cost in self.costs.items() if path in kept}

    def waits_for(self, job: Job) -> Path | None:
        return job.needs if job.needs in self.costs else None

    def total(self) -> list[str]:
        left_out = [f"Left out by BUDGET: {name} ({hours:,.1f} more)" for name, hours in self.left_out]
        if not (costs := self.costs.values()):
            return (
                ["No comparison that is missing fits the budget.", *left_out]
                if left_out
                else ["No run is missing."]
            )
        on_gpu, on_cpu = (
            sum(cost.hours for cost in costs if cost.is_on_gpu == each) for each in (True, False)
        )
        disk, peak = sum(cost.disk for cost in costs) / 1e9, sum(cost.peak_disk for cost in costs) / 1e9
        bases = {cost.basis for cost in costs}
        lines = [
            f"In all: {len(costs)} job(s), {sum(cost.flops for cost in costs):.2e} FLOPs of training, "
            f"{on_gpu:,.1f} GPU-hours" + (f" and {on_cpu:,.2f} hours of a CPU." if on_cpu else "."),
            f"Their checkpoints need up to {peak:,.1f} GB while they train, since each run keeps earlier ones, "
            f"and {disk:,.1f} GB at the end.",
        ]
        if ASSUMED in bases:
            lines.append(ASSUMPTION)
        if bases - {ASSUMED}:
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
                Cell(f"{cost.hours:,.1f}", cost.hours),
                cost.basis,
            ]
            for job, cost in zip(self.missing, self.costs.values(), strict=True)
        ]
        columns = ["After", "GMACs", "Train FLOPs", "GPU-hours", "Rate"]
        counted = (
            "GMACs are billions of multiply-adds in one image's forward pass. Training costs three such passes, "
            "or four with activation checkpointing."
        )
        return Sheet(
            title,
            [Block("Missing runs", ["Job", "Run"], columns, rows)] if rows else [],
            [*([counted] if rows else []), *self.total()],
        )

    def _name(self, job: Job) -> str:
        path = job.path.relative_to(job.config.runs_dir)
        return (
            str(path) if isinstance(job.config, RunConfig) else f"evaluation at {vars(job.config)['sizes']}"
        )


def _reached(run: Path) -> int:
    folder = RunFolder(run)
    lines = read_metrics(folder.metrics) if folder.checkpoint.exists() else []
    return int(lines[-1]["step"]) if lines else 0
