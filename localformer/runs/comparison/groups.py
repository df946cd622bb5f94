"""Reading a folder's runs, and grouping those that differ in nothing but the seed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, permutations, product
from pathlib import Path
from typing import Any

from localformer.config.identity import defaults, implied, role
from localformer.config.schema import RunConfig
from localformer.errors import UserError
from localformer.runs.changes import OtherCode
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_progress, read_metrics
from localformer.runs.paths import run_folders
from localformer.runs.record import RunRecord
from localformer.runs.summaries import Scored, other_code_notes


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    record: RunRecord

    @cached_property
    def experiment(self) -> RunRecord:
        return self.record.without_seed()

    @property
    def has_failed(self) -> bool:
        return bool(self.record.collapse or self.folder.read_failure())


@dataclass
class Group:
    """Runs that differ in nothing but the seed."""

    runs: dict[int, Run]
    # What tells it from groups of the same settings, such as other images or other code.
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def record(self) -> RunRecord:
        return next(iter(self.runs.values())).experiment

    @property
    def settings(self) -> dict[str, Any]:
        """Without those at their default."""
        return self.record.identity | self.record.scoring | self.evidence

    def value(self, key: str) -> Any:
        return self.settings.get(key, implied(self.record.config, key))

    def known_keys(self) -> list[str]:
        config = self.record.config
        keys = [key for key in defaults(config) if key != "seed" and role(config.task, key) != "runtime"]
        return [*keys, *self.settings]

    def scores(self, prefix: str = "") -> dict[int, Scored]:
        """By seed. With the prefix `EMA`, those of the averaged weights, if there are any."""
        key, records = prefix + self.record.score_key, {seed: run.record for seed, run in self.runs.items()}
        return {
            seed: Scored(each.details[key], each) for seed, each in records.items() if key in each.details
        }


def read_runs(root: Path) -> tuple[list[Run], list[list[str]]]:
    """The training runs below `root`, and for each that does not count its folder, state and detail."""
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


def group_runs(runs: list[Run]) -> tuple[list[Group], list[list[str]]]:
    """The groups, and a row for each run that repeats a seed of its group, which must not count twice."""
    by_settings: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_settings[json.dumps([run.experiment.identity, run.experiment.scoring], sort_keys=True)].append(run)
    groups, repeats = [], []
    for alike in by_settings.values():
        found: list[Group] = []
        for run in alike:
            seed, group = run.record.config.seed, next((each for each in found if _belongs(run, each)), None)
            if group is None:
                found.append(Group({seed: run}))
            elif (first := group.runs.setdefault(seed, run)) is not run:
                repeats.append([str(run.folder.path), "left out", f"the same run as {first.folder.path}"])
        _note_evidence(found)
        groups += found
    return groups, repeats


def _belongs(run: Run, group: Group) -> bool:
    """It is compared with every member, since an early format recorded fewer facts."""
    return not any(each.experiment.differences(run.experiment) for each in group.runs.values())


def _note_evidence(groups: Sequence[Group]) -> None:
    for group, other in permutations(groups, 2):
        for ours, theirs in product(group.runs.values(), other.runs.values()):
            for _, key, value, _ in ours.experiment.differences(theirs.experiment):
                short = hashlib.sha256(repr(value).encode()).hexdigest()[:8]
                group.evidence.setdefault(key, value if len(str(value)) <= 20 else short)


def code_notes(groups: Sequence[Group], runs: Path) -> list[str]:
    """What keeps rows of one table apart, if that is their code."""
    return other_code_notes(_code_differences(groups), runs)


def _code_differences(groups: Sequence[Group]) -> Iterator[OtherCode]:
    for first, second in combinations(groups, 2):
        are_seeds = first.record.identity == second.record.identity
        if found := first.record.other_code(second.record, shared_only=not are_seeds):
            yield found
