"""Which result stands for each seed of a table's arm: the user's own of one version, or else our record."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from localformer.config.schema import RunConfig
from localformer.errors import UserError
from localformer.launch.jobs import Job
from localformer.reports.cells import dead_seeds
from localformer.reports.notes import unpooled_note
from localformer.runs.again import KEPT
from localformer.runs.folder import RunFolder
from localformer.runs.record import Kind, RunRecord, distinct
from localformer.runs.reuse import matching_result
from paper.layout import Arm, Evaluation
from paper.plan import Planner, lineage, shown
from paper.records import read_record

Seeds = dict[int, RunRecord]


@dataclass
class Results:
    plan: Planner
    uses_records: bool = True
    ended: set[Path] = field(default_factory=set)  # the jobs that need not be run, by their folders
    borrowed: set[Path | None] = field(default_factory=set)  # the folders of the records that count
    notes: list[str] = field(default_factory=list)  # on what is left out
    _chosen: dict[Arm, Seeds] = field(default_factory=dict)
    _lost: dict[Arm, set[int]] = field(default_factory=dict)  # the seeds that were run, and do not count

    def of(self, arm: Arm) -> Seeds:
        """The arm's own dead seeds are among these, since a cell leaves them out and says so."""
        if arm not in self._chosen:
            self._chosen[arm] = self._choose(arm)
        return self._chosen[arm]

    def _choose(self, arm: Arm) -> Seeds:
        *earlier, _ = lineage(arm)
        parents, lost = (self.of(earlier[-1]), self._lost[earlier[-1]]) if earlier else ({}, set())
        jobs = {seed: self.plan.job(arm, seed) for seed in self.plan.seeds(arm)}
        self.ended |= {job.path for seed, job in jobs.items() if seed in lost}
        jobs = {seed: job for seed, job in jobs.items() if seed not in lost}
        versions: list[Seeds] = []
        for seed, job in jobs.items():
            for result in self._own(job, parents.get(seed), isinstance(arm, Evaluation)):
                if (version := next((each for each in versions if _pools(result, each)), None)) is None:
                    versions.append(version := {})
                version.setdefault(seed, result)
        versions.sort(
            key=lambda seeds: (len(seeds), max(each.began for each in seeds.values())), reverse=True
        )
        chosen, run = dict(versions[0]) if versions else {}, {seed for each in versions for seed in each}
        self._note_left_out(versions)
        self.ended |= {jobs[seed].path for seed in run}
        for seed in (
            sorted(jobs.keys() - run) if self.uses_records and not self.plan.has_own_root(arm) else ()
        ):
            chosen |= self._borrowed(seed, jobs[seed], chosen)
        self._lost[arm] = lost | (run - chosen.keys()) | dead_seeds(chosen)
        return dict(sorted(chosen.items()))

    def _own(self, job: Job, parent: RunRecord | None, lies_in_parent: bool) -> Iterator[RunRecord]:
        """Of every version. `parent` is the result that counts for the run that the job needs."""
        home = parent.folder if parent and parent.folder not in self.borrowed else None
        path = home / job.path.name if home and lies_in_parent else job.path
        faults, is_found = [], False
        for folder in with_earlier_runs(path):
            try:
                if result := matching_result(job.config, RunFolder(folder), home):
                    is_found = True
                    yield (
                        self.plan.today.marked(result, job.config)
                        if isinstance(job.config, RunConfig)
                        else result
                    )
            except UserError as error:
                faults.append(f"Left out: {error}")
        self.notes += [] if is_found else faults[:1]

    def _borrowed(self, seed: int, job: Job, chosen: Seeds) -> Seeds:
        try:
            record = read_record(job.config)
        except UserError:  # it was made from other weights or images than the user's run would be
            return {}
        if record and not _pools(record, chosen):
            self.notes.append(f"Left out: our record of {job.path.name}, which was not made like your seeds.")
        elif record:
            self.ended.add(job.path)
            self.borrowed.add(record.folder)
            return {seed: record}
        return {}

    def _note_left_out(self, versions: list[Seeds]) -> None:
        """The first version counts."""
        for seeds in versions[1:]:
            for run in seeds.values():
                unlike = [each for kept in versions[0].values() for each in kept.pooling_differences(run)]
                kind = unlike[0].kind if unlike else Kind.CODE
                self.notes.append(
                    f"Left out: {shown(Path(str(run.folder)))} has other {kind.value} than the seeds that count."
                )
        if len(versions) > 1:
            subject = (
                Path(str(next(iter(versions[0].values())).folder)).name.rpartition("-seed")[0]
                or "An evaluation"
            )
            self.notes += filter(None, [unpooled_note(subject, [list(each.values()) for each in versions])])


def _pools(result: RunRecord, seeds: Seeds) -> bool:
    return not any(each.pooling_differences(result) for each in distinct(seeds.values()))


def with_earlier_runs(path: Path) -> list[Path]:
    """The folder `path`, and then its earlier runs that were moved aside."""
    return [path, *sorted(path.parent.glob(f"{glob.escape(path.name)}{KEPT}[0-9]*"))]
