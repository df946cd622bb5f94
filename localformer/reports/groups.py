"""Reading a folder of runs, and grouping those that differ only in the seed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, product
from pathlib import Path
from typing import Any, TypeVar

from localformer.config.identity import defaults, implied, role
from localformer.config.schema import RunConfig
from localformer.errors import UserError
from localformer.files import Json
from localformer.reports.cells import Scored, dead_seeds
from localformer.reports.notes import dead_run_note, unpooled_note
from localformer.reports.sheet import NOTHING
from localformer.runs.finding import run_folders
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_progress, read_metrics
from localformer.runs.record import Kind, RunRecord, distinct

Item = TypeVar("Item")
Rows = list[list[str]]  # for each run that does not count: its folder, its state and a detail
VERSION_KEYS = ("code", "order")  # an arm (one set of settings) gets a row for each version of these


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    record: RunRecord

    @cached_property
    def experiment(self) -> RunRecord:
        return self.record.without_seed()

    @property
    def settings(self) -> Json:
        return self.experiment.identity | self.experiment.scoring

    @property
    def has_failed(self) -> bool:
        return bool(self.record.collapse or self.folder.read_failure())


@dataclass
class Group:
    """Runs that differ in nothing but the seed."""

    runs: dict[int, Run]
    # What separates this group from others with the same settings, such as different images or code.
    evidence: Json = field(default_factory=dict)

    @property
    def record(self) -> RunRecord:
        return next(iter(self.runs.values())).experiment

    @property
    def settings(self) -> Json:
        """The settings that are not at their default, and the group's `evidence`."""
        return next(iter(self.runs.values())).settings | self.evidence

    def value(self, key: str) -> Any:
        if key in VERSION_KEYS and key not in self.evidence:
            return self.record.version.digest if key == "code" and self.record.version else NOTHING
        return self.settings.get(key, implied(self.record.config, key))

    @property
    def records(self) -> list[RunRecord]:
        return [run.record for run in self.runs.values()]

    @property
    def began(self) -> str:
        return max(each.began for each in self.records)

    @property
    def arm(self) -> str:
        """A key for the group's settings, the same for all versions of the code and of the order."""
        return shown({key: value for key, value in sorted(self.settings.items()) if key not in VERSION_KEYS})

    def known_keys(self) -> list[str]:
        config = self.record.config
        keys = [key for key in defaults(config) if key != "seed" and role(config.task, key) != "runtime"]
        return [*keys, *self.settings]

    @property
    def dead(self) -> set[int]:
        """The seeds that the group's mean leaves out. An unfinished run has a group of its own."""
        return dead_seeds({seed: run.record for seed, run in self.runs.items() if run.record.is_finished})

    @property
    def counted(self) -> list[Run]:
        dead = self.dead
        return [run for seed, run in self.runs.items() if seed not in dead]

    def scores(self, prefix: str = "") -> dict[int, Scored]:
        """By seed. With the prefix `EMA`, those of the averaged weights, if there are any."""
        key = prefix + self.record.score_key
        records = {seed: run.record for seed, run in self.runs.items() if key in run.record.details}
        return {seed: Scored(each.details[key], each) for seed, each in records.items()}


def read_runs(root: Path) -> tuple[list[Run], Rows]:
    """The training runs below `root`, and a row for each that does not count."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the folder of your runs, such as runs.")
    runs, others = [], []
    for folder in run_folders(root):
        name = str(folder.path.relative_to(root))
        try:
            if (record := folder.read_result()) is None:
                record = folder.read_record()
                others.append([name, *_unfinished(folder)])
            elif record.collapse:
                record = replace(record, is_finished=False)  # it is drawn, and not counted
                others.append([name, "collapsed", str(record.collapse)])
            if record and isinstance(record.config, RunConfig):  # else it is an evaluation
                runs.append(Run(folder, record))
        except (UserError, OSError) as error:
            others.append([name, "damaged", str(error)])
    if not runs and not others:
        raise UserError(f"There is no run in {root}. Give the folder of your runs, such as runs.")
    return runs, others


def _unfinished(folder: RunFolder) -> tuple[str, str]:
    reached = format_progress(read_metrics(folder.metrics)) or "not started"
    if folder.is_claimed():
        return "running", reached
    if failure := folder.read_failure():
        return "failed", failure.splitlines()[0]
    return "unfinished", f"{reached}; it was given to SLURM" if folder.submission.exists() else reached


def group_runs(runs: list[Run], root: Path) -> tuple[list[Group], Rows]:
    """The groups, and a row for each run below `root` that does not count: it is dead, or repeats a seed."""
    by_settings = split_by(runs, lambda run: json.dumps(run.settings, sort_keys=True))
    groups, left_out = [], []
    for alike in by_settings.values():
        found: list[Group] = []
        for run in alike:
            seed = run.record.training.seed
            group = next((each for each in found if _belongs(run, each)), None)
            if group is None:
                found.append(Group({seed: run}))
            elif (first := group.runs.setdefault(seed, run)) is not run:
                left_out.append([str(run.folder.path), "left out", f"the same run as {first.folder.path}"])
        _note_evidence(found)
        groups += found
    dead = (group.runs[seed] for group in groups for seed in sorted(group.dead))
    left_out += [[str(run.folder.path.relative_to(root)), "dead", dead_run_note(run.record)] for run in dead]
    return groups, left_out


def _belongs(run: Run, group: Group) -> bool:
    """Whether `run` can be pooled with every member. One member is not enough: old formats recorded fewer facts."""
    return not any(each.pooling_differences(run.record) for each in distinct(group.records))


def _note_evidence(groups: Sequence[Group]) -> None:
    for group, other in permutations(groups, 2):
        for ours, theirs in product(distinct(group.records), distinct(other.records)):
            found = ours.without_seed().differences(theirs.without_seed())
            if any(each.kind is Kind.CODE for each in found):  # which explains another order too
                found = [each for each in found if each.kind is not Kind.ORDER]
            for _, key, value, _ in found:
                short = hashlib.sha256(repr(value).encode()).hexdigest()[:8]
                group.evidence.setdefault(key, value if len(str(value)) <= 20 else short)


def split_by(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return parts


def versions_by_arm(groups: Sequence[Group]) -> list[list[Group]]:
    return list(split_by(groups, lambda group: group.arm).values())


def code_notes(groups: Sequence[Group]) -> Iterator[str]:
    """A note for each arm whose seeds are split over several rows because their code differs."""
    for versions in versions_by_arm(groups):
        config = versions[0].record.training
        subject = f"{config.model.full_name} along {config.flatten.name}"
        if note := unpooled_note(subject, [each.records for each in versions]):
            yield note


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
