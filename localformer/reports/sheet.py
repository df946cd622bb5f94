"""A table of results: the cells that summarise seeds, their notes, and its forms as text, Markdown, LaTeX and CSV."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from localformer.errors import first_few
from localformer.files import write_text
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
