"""A sheet as text for a terminal, and as Markdown, LaTeX and CSV files."""

import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from tabulate import tabulate

from localformer.files import write_text
from localformer.reports.latex import as_latex
from localformer.reports.names import unused_names
from localformer.reports.sheet import NOTHING, NUMBERS, Block, Cell, Sheet
from localformer.text import markdown, write_csv

WIDTH = 110  # of a terminal


def as_text(sheet: Sheet) -> str:
    parts = [sheet.title, textwrap.fill(sheet.caution, WIDTH)]
    for block in sheet.blocks:
        caption = [textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in block.caption]
        parts.append("\n".join([*caption, _text_table(block, sheet.names)]))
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


def _text_table(block: Block, names: Mapping[str, str]) -> str:
    """Columns of words are wrapped until the table fits a terminal. Numbers never are.

    If that is not enough, the last columns go into a second table.
    """
    texts, tables = block.texts(names), []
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
        head, *rows = ([markdown(text) for text in row] for row in block.texts(sheet.names))
        sides = ["left"] * len(block.labels) + ["right"] * len(block.columns)
        title, *more = map(markdown, block.caption)
        parts += [f"## {title}", *more, tabulate(rows, head, "pipe", colalign=sides, disable_numparse=True)]
    parts.append("\n".join(f"- {markdown(note)}" for note in sheet.all_notes()))
    if sheet.commands:  # indented, since no character can end such a block
        parts += [sheet.to_fill, textwrap.indent("\n".join(sheet.commands), "    ")]
    return "\n\n".join(filter(None, parts)) + "\n"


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
            label = ", ".join(map(str, row[:count]))
            for column, cell in zip(block.columns, row[count:], strict=True):
                if isinstance(cell, Cell):
                    numbers = [round(x, 6) if isinstance(x, float) else x for x in attrgetter(*NUMBERS)(cell)]
                    marks = "; ".join([*cell.marks, *cell.notes])
                    yield [block.title, label, column, *numbers, block.images, marks]
                elif cell != NOTHING:
                    yield [block.title, label, column, cell, *[None] * 4, block.images, ""]
    if sheet.caution:
        yield ["Caution", "", "", sheet.caution, *[None] * 6]


def write_sheet(sheet: Sheet, stem: Path) -> None:
    """Write it as Markdown, LaTeX and CSV. The CSV file, which programs read, does not get the user's names."""
    texts = (text for block in sheet.blocks for row in block.texts({}) for text in row)
    if unused := unused_names(sheet.names, texts):
        warning = f"Warning: no row of {stem.name} has {', '.join(unused)}, so those names are unused."
        print(warning, file=sys.stderr)
    write_text(stem.with_suffix(".md"), as_markdown(sheet))
    write_text(stem.with_suffix(".tex"), as_latex(sheet, f"{stem.absolute().parent.name}-{stem.name}"))
    header = ["block", "row", "column", *NUMBERS, "images", "marks"]
    write_csv(stem.with_suffix(".csv"), header, _csv_rows(sheet))
