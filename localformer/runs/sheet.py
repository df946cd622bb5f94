"""A table of results: the cells that summarise seeds, their notes, and its forms as text, Markdown, LaTeX and CSV."""

import math
import re
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from localformer.config.identity import OWN_DATA
from localformer.config.schema import RunConfig
from localformer.errors import first_few
from localformer.files import Json, write_text
from localformer.runs.chance import Chance
from localformer.runs.record import Kind, RunRecord, distinct
from localformer.runs.versions import accept_command, changes, other_code
from localformer.text import latex, markdown, write_csv


class Cell(NamedTuple):
    """A table cell's text and the numbers behind it. A cell without numbers is a plain string instead."""

    text: str
    value: float
    std: float | None = None
    low95: float | None = None
    high95: float | None = None
    n: int | None = None
    marks: tuple[str, ...] = ()  # short warnings about the cell's runs. `text` ends with them
    notes: tuple[str, ...] = ()  # they explain its marks, below the table

    def marked(self, *marks: str) -> "Cell":
        return self._replace(text=", ".join([self.text, *marks]), marks=(*self.marks, *marks))

    @property
    def ends(self) -> tuple[float, float]:
        """The ends of the interval, or NaN without one, which a plot leaves out."""
        return (
            (math.nan, math.nan) if self.low95 is None or self.high95 is None else (self.low95, self.high95)
        )


NUMBERS = ("value", "std", "low95", "high95", "n")  # of a cell


@dataclass(frozen=True)
class Block:
    title: str
    labels: Sequence[str]  # the names of the leading columns, which say what a row is
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    images: str = ""  # a description of the images that were scored
    is_for_a_paper: bool = True  # else LaTeX has it only as a comment

    @property
    def caption(self) -> list[str]:
        return [self.title, *([f"Scored on {self.images}."] if self.images else [])]

    def texts(self) -> list[list[str]]:
        body = [[cell if isinstance(cell, str) else cell.text for cell in row] for row in self.rows]
        return [[*self.labels, *self.columns], *body]


@dataclass
class Sheet:
    title: str
    blocks: list[Block]
    notes: list[str] = field(default_factory=list)
    caution: str = ""  # printed above the tables
    commands: list[str] = field(default_factory=list)  # those that fill the missing cells
    to_fill: str = "To fill the missing cells, run the first command, or the others in this order:"

    def all_notes(self) -> list[str]:
        """The notes of the cells, each with the rows that have it, and then the sheet's own."""
        rows: dict[str, dict[str, None]] = defaultdict(dict)
        for block in self.blocks:
            for row in block.rows:
                for note in (note for cell in row if isinstance(cell, Cell) for note in cell.notes):
                    rows[note][f"({', '.join(map(str, row[: len(block.labels)]))})"] = None
        return [
            *(f"In the row(s) {first_few(list(names), 6, ', ')}: {note}" for note, names in rows.items()),
            *self.notes,
        ]


NOTHING = "-"
WIDTH = 110  # of a terminal
# These are in characters of \scriptsize, about 4 pt each. A two-column paper's page is at least 480 pt wide.
LATEX_WIDTH = 116
LATEX_WORDS = 28  # a longer text is wrapped


def as_text(sheet: Sheet) -> str:
    parts = [sheet.title, textwrap.fill(sheet.caution, WIDTH)]
    for block in sheet.blocks:
        caption = [textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in block.caption]
        parts.append("\n".join([*caption, _text_table(block)]))
    parts.append("\n".join(_text_note(note) for note in sheet.all_notes()))
    if sheet.commands:
        parts.append("\n  ".join([sheet.to_fill, *sheet.commands]))
    return "\n\n".join(filter(None, parts)) + "\n"


def _text_note(note: str) -> str:
    """A command on its last line is not wrapped, so that it can be pasted."""
    text, _, command = note.partition("\n  ")
    wrapped = textwrap.fill(
        f"- {text}", WIDTH, break_long_words=False, break_on_hyphens=False, subsequent_indent="  "
    )
    return f"{wrapped}\n    {command}" if command else wrapped


def _text_table(block: Block) -> str:
    """Columns of words are wrapped until the table fits a terminal. Numbers never are.

    If that is not enough, the last columns go into a second table.
    """
    texts, tables = block.texts(), []
    full = [max(1, *map(len, column)) for column in zip(*texts, strict=True)]
    least = [
        max([min(width, 18), *(len(cell.text) for row in block.rows if isinstance(cell := row[i], Cell))])
        for i, width in enumerate(full)
    ]
    for columns in _fitting_columns([width + 2 for width in least], len(block.labels), WIDTH + 2):
        widths = {i: full[i] for i in columns}
        for _ in range(sum(widths.values()) + 2 * (len(columns) - 1) - WIDTH):
            loosest = max(columns, key=lambda i: widths[i] - least[i])
            widths[loosest] = max(widths[loosest] - 1, least[loosest])
        rows = [[textwrap.fill(row[i], widths[i]) for i in columns] for row in texts]
        rows.insert(1, ["-" * width for width in widths.values()])
        sides = ["left" if i < len(block.labels) else "right" for i in columns]
        tables.append(tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True))
    return "\n\n".join(tables)


def as_markdown(sheet: Sheet) -> str:
    parts = [f"# {markdown(sheet.title)}", sheet.caution and f"> {markdown(sheet.caution)}"]
    for block in sheet.blocks:
        rows = [[markdown(text) for text in row] for row in block.texts()]
        rows.insert(1, ["---"] * len(block.labels) + ["--:"] * len(block.columns))
        title, *more = map(markdown, block.caption)
        parts += [f"## {title}", *more, "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    parts.append("\n".join(f"- {markdown(note)}" for note in sheet.all_notes()))
    if sheet.commands:  # indented, since no character can end such a block
        parts += [sheet.to_fill, textwrap.indent("\n".join(sheet.commands), "    ")]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(sheet: Sheet) -> str:
    """For \\input. It needs no package."""
    lines = [
        rf"\noindent\textbf{{{latex(sheet.title)}}}\par",
        sheet.caution and latex(sheet.caution) + r"\par",
    ]
    for block in sheet.blocks:
        if block.is_for_a_paper:
            lines += _latex_table(block)
        else:
            lines += [f"% {latex(', '.join(row))}" for row in [[block.title], *block.texts()[1:]]]
    lines += [rf"{{\footnotesize\noindent {latex(note)}\par}}" for note in sheet.all_notes()]
    return "\n".join(filter(None, lines)) + "\n"


def _latex_table(block: Block) -> list[str]:
    """With words in place of keys, and one n for the table where all its cells share it."""
    counts = {cell.n for row in block.rows for cell in row if isinstance(cell, Cell) and cell.n}
    shared = counts.pop() if len(counts) == 1 else None
    names = [readable(name) for name in (*block.labels, *block.columns)]
    rows = [[name[:1].upper() + name[1:] for name in names], *block.rows]
    cells = [[_latex_cell(cell, shared) for cell in row] for row in rows]
    notes = [*block.caption[1:], *([f"n = {shared} in every cell."] if shared else [])]
    lines = [
        rf"\begin{{center}}\scriptsize\setlength{{\tabcolsep}}{{3pt}} {latex(readable(block.title))}\par",
        latex(" ".join(notes)),
    ]
    widths = [max(width for _, width in column) + 2 for column in zip(*cells, strict=True)]
    for columns in _fitting_columns(widths, len(block.labels), LATEX_WIDTH):
        head, *body = (" & ".join(row[i][0] for i in columns) + r" \\" for row in cells)
        sides = "".join("l" if i < len(block.labels) else "r" for i in columns)
        lines += [
            rf"\par\smallskip\begin{{tabular}}{{{sides}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
        ]
        lines.append(r"\end{tabular}")
    return [*lines, r"\end{center}"]


def _latex_cell(cell: str | Cell, shared_n: int | None) -> tuple[str, int]:
    """Its LaTeX and its width."""
    if isinstance(cell, Cell):
        text = cell.text.replace(f" (n={shared_n})", "")
        return re.sub(r"-(?=\d)", "$-$", latex(text)), len(text)
    if len(cell) > LATEX_WORDS:
        return rf"\parbox[t]{{{4 * LATEX_WORDS}pt}}{{\raggedright {latex(cell)}\strut}}", LATEX_WORDS
    return latex(cell), len(cell)


def _fitting_columns(widths: Sequence[int], labels: int, most: int) -> list[list[int]]:
    """Split the columns of a wide table into several tables. Each repeats the label columns."""
    parts = [list(range(labels))]
    for column in range(labels, len(widths)):
        if len(parts[-1]) > labels and sum(widths[i] for i in (*parts[-1], column)) > most:
            parts.append(list(range(labels)))
        parts[-1].append(column)
    return parts


def _csv_rows(sheet: Sheet) -> Iterator[list[object]]:
    """One line for each cell."""
    for block in sheet.blocks:
        count = len(block.labels)
        for row in block.rows:
            for column, cell in zip(block.columns, row[count:], strict=True):
                if cell != NOTHING:
                    is_text = isinstance(cell, str)
                    numbers = [cell, *[None] * 4] if is_text else [getattr(cell, name) for name in NUMBERS]
                    rounded = [round(x, 6) if isinstance(x, float) else x for x in numbers]
                    label, marks = (
                        ", ".join(map(str, row[:count])),
                        "" if isinstance(cell, str) else "; ".join([*cell.marks, *cell.notes]),
                    )
                    yield [block.title, label, column, *rounded, block.images, marks]
    if sheet.caution:
        yield ["Caution", "", "", sheet.caution, *[None] * 6]


def write_sheet(sheet: Sheet, stem: Path) -> None:
    write_text(stem.with_suffix(".md"), as_markdown(sheet))
    write_text(stem.with_suffix(".tex"), as_latex(sheet))
    write_csv(
        stem.with_suffix(".csv"), ["block", "row", "column", *NUMBERS, "images", "marks"], _csv_rows(sheet)
    )


WORDS = {
    "flatten.name": "order",
    "optimizer.lr": "learning rate",
    "optimizer.warmup_lr": "first learning rate",
    "optimizer.min_lr": "last learning rate",
    "train.ema": "EMA decay",
    "train.max_steps": "steps",
    "continue_from": "continued from",
}
_KEY = re.compile(
    r"\b(?:continue_from|(?:model|flatten|dataset|optimizer|train|augment|head|test)(?:\.\w+)+)(?==|,|$)"
)


def readable(text: str) -> str:
    """Replace each config key in `text` by words: `train.batch_size` becomes "batch size"."""
    return _KEY.sub(lambda key: WORDS.get(key[0]) or _words(key[0]), text)


def _words(key: str) -> str:
    group, _, rest = key.partition(".")
    return group if rest == "name" else re.sub(r"[._]", " ", rest.removeprefix("extra."))


class Interval(NamedTuple):
    mean: float
    low: float | None  # of the 95% interval; None with a single pair
    high: float | None
    n: int


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The mean of `first - second`, with Student's t interval over the pairs."""
    gaps = [a - b for a, b in zip(first, second, strict=True)]
    mean, count = statistics.fmean(gaps), len(gaps)
    if count < 2:
        return Interval(mean, None, None, count)
    from scipy.special import stdtrit  # slow to import, and an empty table does not need it

    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin, count)


NOT_RUN = "not run"
OTHER_IMAGES = "scored on different images"
OTHER_CODE = "other code"
ACCEPTED = "accepted change"
ABOUT_ACCEPTED = "It rests on a change of the code that localformer-accept has declared harmless."
NO_SPREAD = "Every seed gave the same difference, which shows no spread and so gives no interval. Add seeds."
HOW_TO_READ = (
    "Scores are in percent. A cell is the mean ± standard deviation over n seeds, and a difference has its "
    "95% interval, paired by seed."
)


FAR = 4  # standard deviations


class Scored(NamedTuple):
    value: float
    record: RunRecord  # of the run or the evaluation that gave the value


def dead_seeds(by_seed: Mapping[int, RunRecord]) -> set[int]:
    """The seeds left out of means: those that collapsed, and those near chance and far below the seeds that learned."""
    collapsed = {seed for seed, each in by_seed.items() if each.collapse}
    sound = {
        seed: each
        for seed, each in by_seed.items()
        if isinstance(each.config, RunConfig) and seed not in collapsed
    }
    others = [each for each in sound.values() if not each.is_near_chance]
    if not any(each.chance.is_beaten(each.score) for each in others):
        return collapsed
    scores = [each.score for each in others]
    mean = statistics.fmean(scores)
    # A few seeds can agree by luck, so the spread is at least the error of one score on this many images.
    spread = max(statistics.stdev(scores) if others[1:] else 0, Chance(mean, others[0].chance.images).error)
    is_dead = (
        seed for seed, each in sound.items() if each.is_near_chance and mean - each.score > FAR * spread
    )
    return collapsed.union(is_dead)


def counted(by_seed: Mapping[int, Scored]) -> dict[int, Scored]:
    dead = dead_seeds({seed: each.record for seed, each in by_seed.items()})
    return {seed: each for seed, each in by_seed.items() if seed not in dead}


def chance_marks(*rows: Mapping[int, RunRecord]) -> list[str]:
    """The marks that count the collapsed, dead and near-chance seeds in `rows`."""
    dead = [dead_seeds(row) for row in rows]
    near = [{seed for seed, each in row.items() if each.is_near_chance} for row in rows]
    collapsed = sum(bool(each.collapse) for row in rows for each in row.values())
    counts = {
        "collapsed": collapsed,
        "dead and left out": sum(map(len, dead)) - collapsed,
        "near chance": sum(len(seeds - left_out) for seeds, left_out in zip(near, dead, strict=True)),
    }
    return [f"{count} {words}" for words, count in counts.items() if count]


def _marks(*rows: Mapping[int, Scored]) -> list[str]:
    return chance_marks(*({seed: each.record for seed, each in row.items()} for row in rows))


def _records(by_seed: Mapping[int, Scored]) -> list[RunRecord]:
    return [each.record for each in counted(by_seed).values()]


def mean_cell(by_seed: Mapping[int, Scored]) -> Cell | str:
    if not (values := [each.value for each in counted(by_seed).values()]):
        return ", ".join(_marks(by_seed)) or NOT_RUN
    if not _on_same_images(by_seed.values()):
        return OTHER_IMAGES
    mean, count = statistics.fmean(values), len(values)
    spread = statistics.stdev(values) if count > 1 else None
    text = f"{mean:.2f}{'' if spread is None else f' ± {spread:.2f}'} (n={count})"
    return with_code_marks(Cell(text, mean, spread, n=count).marked(*_marks(by_seed)), _records(by_seed))


def difference_cell(first: Mapping[int, Scored], second: Mapping[int, Scored]) -> Cell | str:
    """`first` minus `second`, over the seeds that count in both."""
    if not (first and second):
        return NOT_RUN
    if not _on_same_images([*first.values(), *second.values()]):
        return OTHER_IMAGES
    if not (seeds := sorted(counted(first).keys() & counted(second).keys())):
        return "no seed in common"
    mean, low, high, count = paired_difference(*([side[s].value for s in seeds] for side in (first, second)))
    # Scores are counts, so the gaps can be equal by luck.
    if low is not None and high is not None and high - low < 1e-9:
        low = high = None
    interval = "" if low is None else f" [{low:+z.2f}, {high:+z.2f}]"
    cell = Cell(f"{mean:+z.2f}{interval} (n={count})", mean, None, low, high, count)
    if low is None and count > 1:
        cell = cell._replace(notes=(NO_SPREAD,))
    return with_code_marks(cell.marked(*_marks(first, second)), _records(first), _records(second))


def dead_run_note(result: RunRecord) -> str:
    return result.collapse or (
        f"It ended at {result.score:.2f}, where chance is {result.chance.score:.2f}, far below the seeds that learned."
    )


def with_code_marks(cell: Cell, *rows: Iterable[RunRecord]) -> Cell:
    """Mark a number whose runs are outdated, differ in their code, or rely on a change that was declared harmless."""
    seeds = [list(row) for row in rows]
    versions = [[each.version for each in distinct(row) if each.version] for row in seeds]
    pairs = list(product(*versions)) if len(rows) == 2 else []
    found = [code for there, here in pairs if (code := other_code(there, here, shared_only=True))]
    is_accepted = (
        any(len({each.digest for each in row}) > 1 for row in versions)
        or any("resumed_with" in each.details for row in seeds for each in row)
        or (not found and any(changes(there.code, here.code, shared_only=True) for there, here in pairs))
    )
    marks = {OTHER_CODE: bool(found), ACCEPTED: is_accepted}
    notes = [f"The two sides were made with other code. What differs: {code}." for code in found]
    notes += [ABOUT_ACCEPTED] if is_accepted else []
    records = [each for row in seeds for each in row]
    outdated = [each.outdated for each in records if each.outdated]
    marks |= {each.mark: True for each in outdated}
    notes += [*(each.note for each in outdated), *_library_notes(records)]
    marked = cell.marked(*(mark for mark, holds in marks.items() if holds and mark not in cell.marks))
    return marked._replace(notes=tuple(dict.fromkeys([*cell.notes, *notes])))


def _library_notes(records: Sequence[RunRecord]) -> Iterator[str]:
    for library in ("torch", "timm"):
        versions = sorted({each.details.get("versions", {}).get(library) for each in records} - {None})
        if len(versions) > 1:
            yield f"Its runs were made under different versions of {library}: {', '.join(versions)}."


def unpooled_note(subject: str, versions: Sequence[Sequence[RunRecord]]) -> str | None:
    """If different code keeps an arm's seeds from being pooled, a note with the command that would pool them."""
    found = [code for first, second in combinations(versions, 2) if (code := first[0].other_code(second[0]))]
    if not found:
        return None
    command = accept_command(run.version for runs in versions for run in runs if run.version)
    return (
        f"{subject}: seeds of other code are not pooled. What differs: {'; '.join(dict.fromkeys(map(str, found)))}. "
        f"again=true trains them anew. Only if the change cannot affect a result, this pools them:\n  {command}"
    )


def _on_same_images(scores: Iterable[Scored]) -> bool:
    return not any(
        first.facts.differences(second.facts, Kind.SCORED_IMAGES)
        for first, second in combinations(distinct(each.record for each in scores), 2)
    )


def scored_images(results: Iterable[RunRecord]) -> str:
    """Describe the scored images, for a table's caption."""
    return " and ".join(dict.fromkeys(map(_scored_images, results)))


def _scored_images(result: RunRecord) -> str:
    dataset, scores = result.config.dataset, result.details.get("cells", [result.details])[0]
    name = Path(dataset.root).name if dataset.name in (*OWN_DATA, None) and dataset.root else dataset.name
    if result.is_held_out:
        return f"{scores['num_images']:,} held-out training images of {name}"
    split = "test" if str(dataset.name).startswith(("cifar", "digits")) else "validation"
    return f"{scores['num_images']:,} {split} images of {name}"


def training_images_note(data: Json) -> str | None:
    """A note on whether the score includes training images. `data` is the result's data summary."""
    notes = []
    if count := data.get("training_images_left_out"):
        notes.append(
            f"Left out of the score: {count:,} image(s) that the model was trained on, or copies of them."
        )
    if count := data.get("training_images_scored"):
        included = "an unknown number of images" if count == "unknown" else f"{count:,} image(s)"
        notes.append(f"Not a held-out score: it includes {included} that the model was trained on.")
    if data.get("training_images_unknown"):
        notes.append(
            "Not every image that these weights were trained on is known, so the score may include some."
        )
    return " ".join(notes) or None


def shortfalls(results: Iterable[RunRecord]) -> list[str]:
    """Warnings about incomplete datasets and scored training images, to print above a table."""
    cautions = set()
    for result in results:
        cautions.add(result.shortfall)
        if (data := result.facts.data) and (
            data.get("training_images_scored") or data.get("training_images_unknown")
        ):
            cautions.add(training_images_note(data))
    return sorted(filter(None, cautions))


def seeds_and_hardware(results: Sequence[RunRecord]) -> Iterator[str]:
    if trained := [result for result in results if isinstance(result.config, RunConfig)]:
        seeds = sorted({result.training.seed for result in trained})
        machines = {_machine(result.details["hardware"]) for result in trained}
        yield f"{len(trained)} run(s) with seeds {', '.join(map(str, seeds))}, on {'; '.join(sorted(machines))}."


def _machine(used: Json) -> str:
    if used["gpu"]:
        return f"{used['ranks']} x {used['gpu']}"
    return f"{used['cores']} {'core' if used['cores'] == 1 else 'cores'} of {used['cpu']}"
