"""Choosing a setting on held-out images, so that fresh seeds can confirm it on the test set.

`localformer-compare --select` and the project's own study both choose here.
"""

import shlex
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from localformer.errors import require, suggest
from localformer.reports.cells import Scored, counted, mean_cell, with_code_marks
from localformer.reports.comparison import (
    Panel,
    block,
    differing_keys,
    for_paper,
    full_key,
    make_panel,
    read_baseline,
)
from localformer.reports.groups import VERSION_KEYS, Group, Run, code_notes, shown, split_by, versions_by_arm
from localformer.reports.names import readable
from localformer.reports.notes import HOW_TO_READ, caption, scored_images, seeds_and_hardware, shortfalls
from localformer.reports.sheet import NOTHING, Block, Cell, Sheet
from localformer.runs.metrics import SCORES
from localformer.runs.record import Kind, RunRecord

Values = tuple[Any, ...]  # one for each of the settings that are chosen
NOT_HELD_OUT = (
    "A choice that is made on test scores inflates them, so settings are chosen only on held-out images. "
    "Repeat the sweep with dataset.holdout=0.1."
)


@dataclass(frozen=True)
class Screening:
    """The held-out scores of one arm (see `Candidate`), by the values that were tried and then by seed."""

    arm: str
    keys: Sequence[str]
    scores: Mapping[Values, Mapping[int, Scored]]
    failures: Mapping[Values, Collection[int]] = field(default_factory=dict)  # the seeds that gave no score

    def __post_init__(self) -> None:
        require(all(each.is_held_out for each in self.records), NOT_HELD_OUT)

    @property
    def records(self) -> list[RunRecord]:
        return [each.record for seeds in self.scores.values() for each in seeds.values()]

    @property
    def trials(self) -> set[tuple[Values, int]]:
        return {(values, seed) for values in self.scores for seed in self.seeds(values)}

    def mean(self, values: Values) -> float:
        scores = self.scores[values]
        return statistics.fmean(each.value for each in (counted(scores) or scores).values())

    @property
    def best(self) -> Values:
        """The values with the best mean, among those with the largest share of seeds that learned. Ties: the first."""
        return max(self.scores, key=lambda values: (self._share_that_learned(values), self.mean(values)))

    def _share_that_learned(self, values: Values) -> float:
        runs = [each.record for each in self.scores[values].values()]
        return sum(not (run.collapse or run.is_near_chance) for run in runs) / len(self.seeds(values))

    def seeds(self, values: Values) -> set[int]:
        return {*self.scores[values], *self.failures.get(values, ())}

    def edges(self) -> Iterator[str]:
        """The settings whose best value is the least or the greatest that was tried."""
        for index, (key, best) in enumerate(zip(self.keys, self.best, strict=True)):
            tried = {values[index] for values in self.scores}
            is_a_range = len(tried) > 1 and all(type(value) in (int, float) for value in tried)
            if is_a_range and best in (min(tried), max(tried)) and best != 0:  # nothing lies below 0
                yield f"{key}={best:g}"


def cautions(screenings: Sequence[Screening]) -> Iterator[str]:
    """Warnings about what makes a comparison of these arms less reliable."""
    edges = [(each.arm, ", ".join(each.edges())) for each in screenings]
    if at_edge := [f"{arm} ({settings})" for arm, settings in edges if settings]:
        yield f"The best value lies at the edge of the grid, so a better one may lie beyond it: {'; '.join(at_edge)}."
    every_trial = {trial for each in screenings for trial in each.trials}
    if fewer := [each.arm for each in screenings if each.trials != every_trial]:
        yield f"The arms had different grids or seeds, which favours those with more. Tried less: {'; '.join(fewer)}."


def first_fresh_seed(screened: Collection[int]) -> int:
    """The next multiple of 10, so that no seed both chooses and confirms."""
    return max(screened) // 10 * 10 + 10


@dataclass(frozen=True)
class Candidate:
    """An arm: the groups that differ only in the chosen settings."""

    screening: Screening
    chosen: Group  # its best one, on held-out images
    confirmed: Group | None  # the same settings on the whole training set, with fresh seeds


@dataclass(frozen=True)
class Selection:
    keys: Sequence[str]
    labels: Panel  # its keys are the settings in which the arms differ
    candidates: Sequence[Candidate]
    fresh_seeds: range
    notes: Sequence[str]  # on the versions of the code


def select(groups: Sequence[Group], failed: Sequence[Run], keys: Sequence[str], seeds: int) -> Selection:
    keys = list(dict.fromkeys(map(full_key, keys)))
    versions = versions_by_arm([group for group in groups if group.record.is_held_out])
    held_out = [_without_version(max(each, key=_preference)) for each in versions]
    require(held_out, f"None of these runs was made with dataset.holdout. {NOT_HELD_OUT}")
    swept = [key for key in differing_keys(held_out) if key != "dataset.holdout"]
    for key in keys:
        require(
            key in swept,
            f"--select {key}: the held-out runs do not sweep that.{suggest(key, swept)} "
            f"They differ in: {', '.join(swept) or 'nothing but the seed'}.",
        )
    arms: list[list[Group]] = []
    for group in make_panel(held_out, (), keys).groups:
        arm = next((each for each in arms if _differ_only_in(each[0], group, keys)), None)
        if arm is None:
            arms.append([group])
        else:
            arm.append(group)
    firsts = [arm[0] for arm in arms]
    others = [key for key in differing_keys(firsts) if key not in keys]
    labels = make_panel(firsts, (), others or ["model.name"])
    used = {seed for group in held_out for seed in group.runs}
    used |= {run.record.training.seed for run in failed if run.record.is_held_out}
    candidates = []
    for arm in sorted(arms, key=lambda arm: labels.groups.index(arm[0])):
        tried = {tuple(_hashable(group.value(key)) for key in keys): group for group in arm}
        require(
            len(tried) == len(arm),
            f"Runs of the same settings differ in {', '.join(key for group in arm for key in group.evidence)}, so "
            "they cannot be one sweep. localformer-compare shows them. Move the unwanted ones away.",
        )
        scores = {values: group.scores() for values, group in tried.items()}
        failures = {values: _failed_seeds(group, failed) for values, group in tried.items()}
        screening = Screening(", ".join(labels.label(arm[0])), keys, scores, failures)
        chosen = tried[screening.best]
        candidates.append(Candidate(screening, chosen, _confirmed(chosen, groups, used)))
    first = first_fresh_seed(used)
    return Selection(keys, labels, candidates, range(first, first + seeds), list(code_notes(groups)))


def _preference(group: Group) -> tuple[int, str]:
    """The sort key among versions of the code: the most seeds wins, and then the newest."""
    return len(group.runs), group.began


def _without_version(group: Group) -> Group:
    evidence = {key: value for key, value in group.evidence.items() if key not in VERSION_KEYS}
    return replace(group, evidence=evidence)


def _failed_seeds(group: Group, failed: Sequence[Run]) -> set[int]:
    alike = (run for run in failed if not run.experiment.differences(group.record, Kind.SETTING, Kind.CODE))
    return {run.record.training.seed for run in alike} - group.runs.keys()


def _hashable(value: object) -> object:
    return shown(value) if isinstance(value, list) else value


def _differ_only_in(first: Group, second: Group, keys: Sequence[str]) -> bool:
    kinds = [Kind.SETTING, Kind.SCORING, Kind.DATA, Kind.SKIPPED, Kind.SCORED_IMAGES]
    if not any(key.startswith(("model.", "flatten.", "init", "dataset.image_size")) for key in keys):
        kinds.append(Kind.WEIGHTS)
    return all(each.key in keys for each in first.record.differences(second.record, *kinds))


def _confirmed(chosen: Group, groups: Sequence[Group], used: set[int]) -> Group | None:
    kinds = Kind.SETTING, Kind.SCORING, Kind.WEIGHTS
    found = [
        replace(group, runs=fresh)
        for group in groups
        if not group.record.is_held_out
        and [each.key for each in chosen.record.differences(group.record, *kinds)] == ["dataset.holdout"]
        and (fresh := {seed: run for seed, run in group.runs.items() if seed not in used})
    ]
    return max(found, key=_preference, default=None)


def selection_sheet(selection: Selection, runs: Path, baseline: str | None) -> Sheet:
    confirmed = [each.confirmed for each in selection.candidates if each.confirmed]
    keys = [*selection.labels.keys, *selection.keys]
    datasets = split_by(confirmed, lambda group: group.value("dataset.name"))
    panels = [Panel(f"{name}: the choices on fresh seeds", keys, groups) for name, groups in datasets.items()]
    marks = read_baseline(baseline, [selection.labels])
    screenings = [each.screening for each in selection.candidates]
    screened = [record for each in screenings for record in each.records]
    tested = [record for group in confirmed for record in group.records]
    sweep, blocks = _screened(selection), [block(panel, marks) for panel in panels]
    notes = [HOW_TO_READ, *seeds_and_hardware([*screened, *tested]), *selection.notes]
    if selection.notes:
        notes.append("Of an arm's versions, the one with the most seeds counts, and then the newest.")
    caution = " ".join([*cautions(screenings), *shortfalls([*screened, *tested])])
    printed = Sheet(caption("The sweep that chooses each arm's settings", screened), [sweep], [], caution)
    if tested:
        grid = zip(selection.keys, *(values for each in screenings for values in each.scores), strict=True)
        tried = "; ".join(
            f"{readable(key)} from {', '.join(dict.fromkeys(map(shown, values)))}" for key, *values in grid
        )
        note = f"Each arm's settings were chosen on {sweep.images}, with other seeds: {tried}."
        title = caption("Each arm at its chosen settings", tested)
        printed = Sheet(title, [*map(for_paper, blocks)], [note], caution)
    commands = (_command(each, selection.fresh_seeds, runs) for each in selection.candidates)
    return Sheet(
        "Choices on held-out images, and their confirmation",
        [sweep, *blocks],
        notes,
        caution,
        list(filter(None, commands)),
        "To confirm the choices on fresh seeds and the whole training set, run these. Then repeat this command.",
        printed,
    )


def _screened(selection: Selection) -> Block:
    rows: list[list[str | Cell]] = [
        [
            *selection.labels.label(each.chosen),
            *map(shown, values),
            _screened_cell(each, values),
            "yes" if values == each.screening.best else NOTHING,
        ]
        for each in selection.candidates
        for values in each.screening.scores
    ]
    score = SCORES[selection.labels.groups[0].record.score_key]
    images = scored_images(group.record for group in selection.labels.groups)
    return Block("The sweep", [*selection.labels.columns, *selection.keys], [score, "chosen"], rows, images)


def _screened_cell(candidate: Candidate, values: Values) -> Cell | str:
    """The cell of one sweep point, marked if its code differs from that of the chosen point."""
    scores, failed = candidate.screening.scores[values], candidate.screening.failures.get(values)
    if not isinstance(cell := mean_cell(scores), Cell):
        return cell
    cell = with_code_marks(cell, (each.record for each in scores.values()), candidate.chosen.records)
    return cell.marked(f"{len(failed)} failed") if failed else cell


def _command(candidate: Candidate, seeds: range, runs: Path) -> str | None:
    """The command that trains the chosen settings with the fresh seeds that are still missing."""
    done = candidate.confirmed.runs if candidate.confirmed else {}
    if not (missing := [seed for seed in seeds if seed not in done][: max(len(seeds) - len(done), 0)]):
        return None
    run = next(iter(candidate.chosen.runs.values()))
    config = run.record.config
    words = [
        "localformer-train-seg" if config.task == "segmentation" else "localformer-train-cls",
        *("-m", "--config-path", str(run.folder.path), "--config-name", "config"),
        *([f"imports=[{','.join(config.imports)}]"] if config.imports else []),
        *(["launcher=slurm"] if config.launcher == "slurm" else []),
        *("dataset.holdout=0", f"seed={','.join(map(str, missing))}"),
        f"runs_dir='{runs}'" if "," in str(runs) else f"runs_dir={runs}",
    ]
    return shlex.join(words)
