"""`localformer-compare`: grouping runs that differ only in the seed, and arranging the groups as tables."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, product
from pathlib import Path
from statistics import median
from typing import Any

from localformer.config.identity import defaults, implied, role
from localformer.config.schema import RunConfig
from localformer.errors import UserError, suggest
from localformer.files import Json
from localformer.reports.cells import Scored, dead_seeds, difference_cell, mean_cell
from localformer.reports.notes import dead_run_note, scored_images, unpooled_note
from localformer.reports.sheet import NOTHING, Block, Cell
from localformer.runs.finding import run_folders
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import EMA, SCORES, format_progress, read_metrics
from localformer.runs.record import Kind, RunRecord, distinct

VERSION_KEYS = ("code", "order")  # an arm (one set of settings) gets a row for each version of these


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
    # What separates this group from others with the same settings, such as different images or code.
    evidence: Json = field(default_factory=dict)

    @property
    def record(self) -> RunRecord:
        return next(iter(self.runs.values())).experiment

    @property
    def settings(self) -> Json:
        """The settings that are not at their default, and the group's `evidence`."""
        return self.record.identity | self.record.scoring | self.evidence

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
    def counted(self) -> list[Run]:
        """The runs that the group's mean covers. An unfinished run has a group of its own."""
        dead = dead_seeds({seed: run.record for seed, run in self.runs.items() if run.record.is_finished})
        return [run for seed, run in self.runs.items() if seed not in dead]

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


def group_runs(runs: list[Run], root: Path) -> tuple[list[Group], list[list[str]]]:
    """The groups, and a row for each run below `root` that does not count: it is dead, or repeats a seed."""
    by_settings: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_settings[json.dumps([run.experiment.identity, run.experiment.scoring], sort_keys=True)].append(run)
    groups, left_out = [], []
    for alike in by_settings.values():
        found: list[Group] = []
        for run in alike:
            seed, group = (
                run.record.training.seed,
                next((each for each in found if _belongs(run, each)), None),
            )
            if group is None:
                found.append(Group({seed: run}))
            elif (first := group.runs.setdefault(seed, run)) is not run:
                left_out.append([str(run.folder.path), "left out", f"the same run as {first.folder.path}"])
        _note_evidence(found)
        groups += found
    for group in groups:
        dead = [
            group.runs[seed] for seed in sorted(dead_seeds({s: run.record for s, run in group.runs.items()}))
        ]
        left_out += [
            [str(run.folder.path.relative_to(root)), "dead", dead_run_note(run.record)] for run in dead
        ]
    return groups, left_out


def _belongs(run: Run, group: Group) -> bool:
    """Whether `run` can be pooled with every member. One member is not enough: old formats recorded fewer facts."""
    return not any(each.pooling_differences(run.record) for each in distinct(group.records))


def _note_evidence(groups: Sequence[Group]) -> None:
    for group, other in permutations(groups, 2):
        for ours, theirs in product(distinct(group.records), distinct(other.records)):
            found = ours.without_seed().differences(theirs.without_seed())
            has_other_code = any(each.kind is Kind.CODE for each in found)  # which explains another order too
            for _, key, value, _ in (
                each for each in found if not (has_other_code and each.kind is Kind.ORDER)
            ):
                short = hashlib.sha256(repr(value).encode()).hexdigest()[:8]
                group.evidence.setdefault(key, value if len(str(value)) <= 20 else short)


def versions_by_arm(groups: Sequence[Group]) -> list[list[Group]]:
    arms: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        arms[group.arm].append(group)
    return list(arms.values())


def code_notes(groups: Sequence[Group]) -> Iterator[str]:
    """A note for each arm whose seeds are split over several rows because their code differs."""
    for versions in versions_by_arm(groups):
        config = versions[0].record.training
        if note := unpooled_note(
            f"{config.model.name} along {config.flatten.name}", [each.records for each in versions]
        ):
            yield note


SHORT_KEYS = ("model", "flatten", "dataset", "optimizer")  # short for KEY.name
MAX_COLUMNS = 3  # of settings in one table, where the user does not choose them
# Runs that differ in these stand in separate tables, unless --by names one.
NEVER_COMPARED = ("task", "dataset.name", "dataset.root", "dataset.holdout", "dataset.subset_classes")


@dataclass(frozen=True)
class Panel:
    """Groups that differ only in `keys`."""

    title: str
    keys: Sequence[str]
    groups: Sequence[Group]

    @property
    def columns(self) -> list[str]:
        """The keys. The model's switches share a column if there are several, since most rows set few of them."""
        switches = [key for key in self.keys if key.startswith("model.") and key != "model.name"]
        if len(switches) < 2 or len(self.keys) <= MAX_COLUMNS:
            return list(self.keys)
        return [*(key for key in self.keys if key not in switches), "switches"]

    def label(self, group: Group) -> list[str]:
        own = [shown(group.value(key)) for key in self.columns if key in self.keys]
        if "switches" not in self.columns:
            return own
        merged = [key for key in self.keys if key not in self.columns and key in group.settings]
        return [
            *own,
            " ".join(f"{key.removeprefix('model.')}={shown(group.value(key))}" for key in merged) or NOTHING,
        ]


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def full_key(key: str) -> str:
    return f"{key}.name" if key in SHORT_KEYS else key


def differing_keys(groups: Sequence[Group]) -> list[str]:
    names = [f"{key}.name" for key in SHORT_KEYS]  # they come first
    keys = dict.fromkeys([*names, *(key for group in groups for key in group.known_keys())])
    return [key for key in keys if len({shown(group.settings.get(key)) for group in groups}) > 1]


def arrange(groups: Sequence[Group], by: Sequence[str]) -> list[Panel]:
    """Rows differ in the keys of `by`. Any other difference makes another panel, so that nothing is pooled."""
    known = {key for group in groups for key in group.known_keys()}
    by = list(dict.fromkeys(map(full_key, by)))
    for key in by:
        if key not in known:
            raise UserError(
                f"--by {key}: give a setting of these runs other than the seed.{suggest(key, known)} "
                f"They differ in: {', '.join(differing_keys(groups)) or 'nothing but the seed'}."
            )
    settings = [key for key in differing_keys(groups) if key not in VERSION_KEYS]
    apart = [key for key in settings if (key not in by if by else key in NEVER_COMPARED)]
    panels = []
    for members in _split(groups, apart):
        more = [key for key in differing_keys(members) if key not in VERSION_KEYS]
        # A mixed folder: runs of one recipe share a table, whose rows are models and orders.
        recipe = [key for key in more if not key.startswith(("model.", "flatten."))]
        more = recipe if not by and len(more) > MAX_COLUMNS and recipe != more else []
        panels += [make_panel(alike, [*apart, *more], by) for alike in _split(members, more)]
    return sorted(panels, key=lambda panel: panel.title)


def _split(groups: Sequence[Group], keys: Sequence[str]) -> list[list[Group]]:
    parts: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        parts[shown([group.settings.get(key) for key in keys])].append(group)
    return list(parts.values())


def make_panel(groups: Sequence[Group], shared: Sequence[str], keys: Sequence[str] = ()) -> Panel:
    """A panel titled with the groups' values of the `shared` keys. `keys` defaults to all keys that differ."""
    differing = differing_keys(groups)
    settings = [key for key in keys or differing if key not in VERSION_KEYS] or ["model.name"]
    keys = [*settings, *(key for key in VERSION_KEYS if key in (*differing, *keys))]
    title = ", ".join(
        f"{key}={shown(groups[0].value(key))}" for key in shared if groups[0].value(key) is not None
    )
    newest_first = sorted(groups, key=lambda group: group.began, reverse=True)
    rows = sorted(newest_first, key=lambda group: [_sort_key(group.value(key)) for key in settings])
    return Panel(title or groups[0].value("dataset.name"), keys, rows)


def _sort_key(value: object) -> tuple[float, str]:
    """Numbers by their size, and text by the alphabet. Zigzag, the usual baseline, comes first."""
    if isinstance(value, int | float):
        return float(value), ""
    return 0, "" if value in (None, "zigzag") else shown(value)


def read_baseline(text: str | None, panels: Sequence[Panel]) -> Json:
    """The settings that mark a baseline, from VALUE or KEY=VALUE, or several of them with commas."""
    marks: Json = {}
    if text is None:
        return marks
    cells = [(key, group.value(key)) for panel in panels for key in panel.keys for group in panel.groups]
    for part in [text] if "[" in text else text.split(","):
        name, _, value = part.strip().rpartition("=")
        found = {key: each for key, each in cells if full_key(name) in ("", key) and _matches(each, value)}
        if len(found) != 1:
            choices = ", ".join(sorted({f"{key}={shown(each)}" for key, each in cells}))
            raise UserError(f"--baseline {part} fits {len(found)} settings. Choose one of: {choices}.")
        marks |= found
    return marks


def _matches(value: object, text: str) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return float(text) == value
        except ValueError:
            return False
    return shown(value).casefold() == text.casefold()


NO_BASELINE = "no baseline"


def baseline_notes(panels: Sequence[Panel], marks: Json) -> Iterator[str]:
    """Why some rows have no difference."""
    named = ",".join(f"{key}={shown(value)}" for key, value in marks.items())
    for panel in panels:
        if any(_baseline_of(group, panel, marks) is None for group in panel.groups):
            count = len(versions_by_arm(_marked(panel, marks)))
            others = ", ".join(key for key in panel.keys if key not in (*marks, *VERSION_KEYS))
            yield (
                f"{panel.title}: {count} rows have {named}, and none or several of them match a row with {NO_BASELINE} "
                f"in {others}. Train that baseline, or add those settings to --baseline, with commas."
                if count
                else f"{panel.title}: there is {NO_BASELINE}, since no row of this table has {named}."
            )


def _marked(panel: Panel, marks: Json) -> list[Group]:
    return [each for each in panel.groups if all(each.value(key) == value for key, value in marks.items())]


def _baseline_of(group: Group, panel: Panel, marks: Json) -> Group | None:
    """The arm that matches `marks` and is otherwise like `group`, or else the only match. With no marks, the first.

    Among that arm's versions, the one with the same code as `group` is chosen, or else the newest.
    """
    marked = _marked(panel, marks)
    others = [key for key in panel.keys if key not in (*marks, *group.evidence, *VERSION_KEYS)]
    alike = [
        each for each in marked if all(each.settings.get(key) == group.settings.get(key) for key in others)
    ]
    choices = [versions_by_arm(alike), versions_by_arm(marked)] if marks else [versions_by_arm(marked)[:1]]
    if (versions := next((arms[0] for arms in choices if len(arms) == 1), None)) is None:
        return None
    same_code = (each for each in versions if not each.record.other_code(group.record, shared_only=True))
    return versions[0] if group.arm == versions[0].arm else next(same_code, versions[0])


# A result's key, with its column's name, its unit and its format.
COSTS = {
    "parameters": ("params (M)", 1e6, ".3g"),
    "multiply_adds": ("GMACs", 1e9, ".3g"),
    "images_per_second": ("images/s", 1, ",.0f"),
}
ABOUT_COSTS = (
    "GMACs are billions of multiply-adds in one image's forward pass. images/s is the median speed of training, on "
    "whatever hardware and under whatever load each run had."
)


def with_costs(scores: Block, panel: Panel) -> Block:
    """Add the cost columns to `scores`. A cost that a row's runs did not record is shown as "-"."""

    def cost(group: Group, key: str, unit: float, style: str) -> str | Cell:
        values = [run.record.details[key] / unit for run in group.runs.values() if key in run.record.details]
        return Cell(format(median(values), style), median(values)) if values else NOTHING

    rows = [
        [*row, *(cost(group, key, unit, style) for key, (_, unit, style) in COSTS.items())]
        for row, group in zip(scores.rows, panel.groups, strict=True)
    ]
    return replace(scores, columns=[*scores.columns, *(name for name, _, _ in COSTS.values())], rows=rows)


def block(panel: Panel, marks: Json) -> Block:
    score = SCORES[panel.groups[0].record.score_key]
    has_ema = any(group.scores(EMA) for group in panel.groups)
    rows: list[list[str | Cell]] = []
    for group in panel.groups:
        baseline = _baseline_of(group, panel, marks)
        row: list[str | Cell] = [*panel.label(group), mean_cell(group.scores())]
        if baseline is None or baseline is group:
            row += ["baseline" if baseline is group else NO_BASELINE, NOTHING]
        else:
            is_long = len(panel.columns) > 2 and not marks  # without marks, a table has one baseline
            named = ["baseline"] if is_long else [text for text in panel.label(baseline) if text != NOTHING]
            row += [difference_cell(group.scores(), baseline.scores()), ", ".join(named)]
        if has_ema:
            row.append(mean_cell(group.scores(EMA)) if group.scores(EMA) else NOTHING)
        rows.append(row)
    columns = [score, "difference", "from", *([f"{score} with EMA"] if has_ema else [])]
    images = scored_images(run.record for group in panel.groups for run in group.runs.values())
    return Block(panel.title, panel.columns, columns, rows, images)
