"""A finished table, and its four forms: plain text, Markdown, LaTeX and CSV."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.headings import readable
from localformer.files import write_text
from localformer.text import latex, markdown, write_csv


class Cell(NamedTuple):
    """What a reader sees, and the numbers behind it. A plain string stands for itself."""

    text: str
    value: float
    std: float | None = None
    low95: float | None = None
    high95: float | None = None
    n: int | None = None


@dataclass(frozen=True)
class Block:
    title: str
    labels: Sequence[str]  # the names of the leading columns, which say what a row is
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    images: str = ""  # those that its scores are from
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
    caution: str = ""  # stands above the numbers
    commands: list[str] = field(default_factory=list)  # those that fill the missing cells
    to_fill: str = "To fill the missing cells, run the first command, or the others in this order:"


NOTHING = "-"
WIDTH = 110  # of a terminal


def as_text(sheet: Sheet) -> str:
    parts = [sheet.title, textwrap.fill(sheet.caution, WIDTH)]
    for block in sheet.blocks:
        caption = [textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in block.caption]
        parts.append("\n".join([*caption, *_text_lines(block)]))
    parts.append("\n".join(_text_note(note) for note in sheet.notes))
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


def _text_lines(block: Block) -> Iterator[str]:
    """Columns of words are wrapped until the table fits a terminal. Numbers never are."""
    rows = block.texts()
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    least = [
        max([min(width, 18), *(len(cell.text) for row in block.rows if isinstance(cell := row[i], Cell))])
        for i, width in enumerate(widths)
    ]
    while sum(widths) + 2 * (len(widths) - 1) > WIDTH and widths != least:
        widths[max(range(len(widths)), key=lambda i: widths[i] - least[i])] -= 1
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        cells = (textwrap.wrap(text, width) for text, width in zip(row, widths, strict=True))
        for line in zip_longest(*cells, fillvalue=""):
            sides = ("<" if i < len(block.labels) else ">" for i in range(len(line)))
            yield "  ".join(
                f"{text:{side}{width}}" for text, side, width in zip(line, sides, widths, strict=True)
            )


def as_markdown(sheet: Sheet) -> str:
    parts = [f"# {markdown(sheet.title)}", sheet.caution and f"> {markdown(sheet.caution)}"]
    for block in sheet.blocks:
        rows = [[markdown(text) for text in row] for row in block.texts()]
        rows.insert(1, ["---"] * len(block.labels) + ["--:"] * len(block.columns))
        title, *more = map(markdown, block.caption)
        parts += [f"## {title}", *more, "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    parts.append("\n".join(f"- {markdown(note)}" for note in sheet.notes))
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
    lines += [rf"{{\footnotesize\noindent {latex(note)}\par}}" for note in sheet.notes]
    return "\n".join(filter(None, lines)) + "\n"


def _latex_table(block: Block) -> list[str]:
    """With words in place of keys, and one n for the table where all its cells share it."""
    counts = {cell.n for row in block.rows for cell in row if isinstance(cell, Cell) and cell.n}
    shared = counts.pop() if len(counts) == 1 else None

    def shown(cell: str | Cell) -> str:
        if isinstance(cell, str):
            return latex(cell)
        return re.sub(r"-(?=\d)", "$-$", latex(cell.text.removesuffix(f" (n={shared})")))

    names = [readable(name) for name in (*block.labels, *block.columns)]
    head = " & ".join(latex(name[:1].upper() + name[1:]) for name in names)
    caption = [
        readable(block.title),
        *block.caption[1:],
        *([f"n = {shared} in every cell."] if shared else []),
    ]
    return [
        rf"\begin{{center}}\scriptsize\setlength{{\tabcolsep}}{{3pt}} {latex(caption[0])}\par",
        latex(" ".join(caption[1:])) + r"\par\smallskip",
        rf"\begin{{tabular}}{{{'l' * len(block.labels)}{'r' * len(block.columns)}}}",
        *(r"\hline", rf"{head} \\", r"\hline"),
        *(" & ".join(map(shown, row)) + r" \\" for row in block.rows),
        r"\hline",
        r"\end{tabular}\end{center}",
    ]


def _csv_rows(sheet: Sheet) -> Iterator[list[Any]]:
    """One line for each cell."""
    for block in sheet.blocks:
        count = len(block.labels)
        for row in block.rows:
            for column, cell in zip(block.columns, row[count:], strict=True):
                if cell != NOTHING:
                    numbers = [cell, *[None] * 4] if isinstance(cell, str) else cell[1:]
                    rounded = [round(x, 6) if isinstance(x, float) else x for x in numbers]
                    yield [block.title, ", ".join(map(str, row[:count])), column, *rounded, block.images]
    if sheet.caution:
        yield ["Caution", "", "", sheet.caution, *[None] * 5]


def write_sheet(sheet: Sheet, stem: Path) -> None:
    write_text(stem.with_suffix(".md"), as_markdown(sheet))
    write_text(stem.with_suffix(".tex"), as_latex(sheet))
    write_csv(
        stem.with_suffix(".csv"), ["block", "row", "column", *Cell._fields[1:], "images"], _csv_rows(sheet)
    )
