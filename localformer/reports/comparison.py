"""`localformer-compare`: arranging groups of runs as tables, each row with its baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from localformer.errors import UserError, suggest
from localformer.files import Json
from localformer.reports.cells import difference_cell, mean_cell
from localformer.reports.groups import VERSION_KEYS, Group, shown, split_by, versions_by_arm
from localformer.reports.notes import scored_images
from localformer.reports.sheet import NOTHING, Block, Cell
from localformer.runs.metrics import EMA, SCORES
from localformer.runs.record import Kind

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
        switches = " ".join(f"{key.removeprefix('model.')}={shown(group.value(key))}" for key in merged)
        return [*own, switches or NOTHING]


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
    return list(split_by(groups, lambda group: shown([group.settings.get(key) for key in keys])).values())


def make_panel(groups: Sequence[Group], shared: Sequence[str], keys: Sequence[str] = ()) -> Panel:
    """A panel titled with the groups' values of the `shared` keys. `keys` defaults to all keys that differ."""
    differing = differing_keys(groups)
    settings = [key for key in keys or differing if key not in VERSION_KEYS] or ["model.name"]
    keys = [*settings, *(key for key in VERSION_KEYS if key in (*differing, *keys))]
    values = {key: groups[0].value(key) for key in shared}
    title = ", ".join(f"{key}={shown(value)}" for key, value in values.items() if value is not None)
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
    same_order = (each for each in versions if not each.record.differences(group.record, Kind.ORDER))
    same_code = (each for each in same_order if not each.record.other_code(group.record, shared_only=True))
    return versions[0] if group.arm == versions[0].arm else next(same_code, versions[0])


# A result's key, with its column's name, its unit and its format.
COSTS = {
    "parameters": ("params (M)", 1e6, ".3g"),
    "multiply_adds": ("GMACs", 1e9, ".3g"),
    "images_per_second": ("images/s", 1, ",.0f"),
}
ABOUT_GMACS = "GMACs are billions of multiply-adds in one image's forward pass."
ABOUT_SPEED = (
    "images/s is the median speed of training, on whatever hardware and under whatever load each run had."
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


def for_paper(scores: Block) -> Block:
    """Without the speed, and without naming the baseline if there is only one."""
    has_one_baseline = sum(row[len(scores.labels) + 1] == "baseline" for row in scores.rows) <= 1
    return scores.without("images/s", *(["from"] if has_one_baseline else []))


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
