"""A sheet as one LaTeX table, with a caption, a label and notes. It needs no package."""

import re
import sys
from collections.abc import Mapping, Sequence
from statistics import mode
from string import ascii_lowercase
from typing import NamedTuple

from tabulate import tabulate

from localformer.reports.names import readable
from localformer.reports.sheet import NOTHING, Block, Cell, Sheet
from localformer.text import latex

Row = list[str | Cell]


class Fit(NamedTuple):
    environment: str
    font: str
    characters: int  # that fit into a line, in a two-column article
    rows: int  # that fit into a page, with a caption and notes
    stacks: bool = False  # an interval stands below its value
    longest_text: int = 36  # characters; a longer one is wrapped


FITS = (
    Fit("table", "footnotesize", 54, 36),
    Fit("table*", "footnotesize", 110, 40),
    Fit("table*", "scriptsize", 124, sys.maxsize),
    Fit("table*", "scriptsize", 124, sys.maxsize, stacks=True),
    Fit("table*", "scriptsize", 124, sys.maxsize, longest_text=22),
    Fit("table*", "scriptsize", 124, sys.maxsize, stacks=True, longest_text=22),
)


def as_latex(whole: Sheet, label: str) -> str:
    """The blocks share their columns by name. If there are several blocks, each gets a heading."""
    sheet, names = whole.for_paper or whole, whole.names
    labels = list(dict.fromkeys(name for block in sheet.blocks for name in block.labels))
    columns = [*labels, *dict.fromkeys(name for block in sheet.blocks for name in block.columns)]
    numbers = [cell for block in sheet.blocks for row in block.rows for cell in row if isinstance(cell, Cell)]
    usual_n = mode([cell.n for cell in numbers if cell.n] or [None])
    heads = [names.get(name) or _capital(readable(name)) for name in columns]
    bodies = [
        [[_worded(cell, usual_n, names) for cell in row] for row in _under(columns, block)]
        for block in sheet.blocks
    ]
    every_row: list[Row] = [[*heads], *(row for body in bodies for row in body)]
    marks = list(
        dict.fromkeys(mark for row in every_row for cell in row for mark in getattr(cell, "marks", ()))
    )
    fit = next((each for each in FITS if _fits(every_row, each)), FITS[-1])
    rows: list[list[str]] = []
    for block, body in zip(sheet.blocks, bodies, strict=True):
        if len(bodies) > 1:
            rule = r"\hline " if rows else ""
            rows.append([rf"{rule}\rlap{{\emph{{{latex(readable(block.title, names))}}}}}"])
        rows += [[_cell(cell, marks, fit) for cell in line] for row in body for line in _lines(row, fit)]
    sides = ["left" if name in (*labels, "from") else "right" for name in columns]
    has_others = any(cell.n not in (usual_n, None) for cell in numbers)
    about_n = f" Each cell has n={usual_n}{', unless it is marked' * has_others}." if usual_n else ""
    # The rest of a cell's note is advice for the user.
    reasons = dict.fromkeys(re.split(r"(?<=\.) ", note)[0] for cell in numbers for note in cell.notes)
    lines = [
        rf"\begin{{{fit.environment}}}[tp]",
        rf"\caption{{{latex(sheet.title + about_n)}}}\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', label)}}}",
        rf"\smallskip\centering\{fit.font}\setlength{{\tabcolsep}}{{{4 if fit.font == 'footnotesize' else 3}pt}}",
        tabulate(rows, [*map(latex, heads)], "latex_raw", colalign=sides, disable_numparse=True),
        r"\par\smallskip\raggedright\scriptsize",
        *(f"$^{{{_letter(mark, marks)}}}${latex(_capital(mark))}." for mark in marks),
        *map(latex, filter(None, [*reasons, sheet.caution, *sheet.notes])),
        rf"\end{{{fit.environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _under(columns: Sequence[str], block: Block) -> list[Row]:
    named = (dict(zip([*block.labels, *block.columns], row, strict=True)) for row in block.rows)
    return [[row.get(name, "") for name in columns] for row in named]


def _worded(cell: str | Cell, usual_n: int | None, names: Mapping[str, str]) -> str | Cell:
    """A text in words. A number without its n and its marks, which become footnotes."""
    if isinstance(cell, str):
        return "\N{EN DASH}" if cell == NOTHING else readable(cell, names)
    own_n = () if cell.n in (usual_n, None) else (f"n={cell.n}",)
    return cell._replace(text=cell.text.partition(" (n=")[0], marks=(*own_n, *cell.marks))


def _lines(row: Row, fit: Fit) -> list[Row]:
    if not (fit.stacks and any(isinstance(cell, Cell) and " [" in cell.text for cell in row)):
        return [row]
    first, second = Row(), Row()
    for cell in row:
        value, bracket, rest = cell.text.partition(" [") if isinstance(cell, Cell) else ("", "", "")
        first.append(cell._replace(text=value) if isinstance(cell, Cell) else cell)
        second.append(Cell(f"[{rest}", 0) if bracket else "")
    return [first, second]


def _fits(rows: Sequence[Row], fit: Fit) -> bool:
    lines = [line for row in rows for line in _lines(row, fit)]
    longest = (
        max(len(getattr(cell, "text", cell)) for cell in column) for column in zip(*lines, strict=True)
    )
    return (
        len(lines) <= fit.rows
        and sum(min(each, fit.longest_text) + 1.5 for each in longest) <= fit.characters
    )


def _cell(cell: str | Cell, marks: Sequence[str], fit: Fit) -> str:
    if isinstance(cell, Cell):
        letters = ",".join(_letter(mark, marks) for mark in cell.marks)
        return re.sub(r"-(?=\d)", "$-$", latex(cell.text)) + (
            rf"\rlap{{$^{{{letters}}}$}}" if letters else ""
        )
    if len(cell) > fit.longest_text:
        return rf"\parbox[t]{{{fit.longest_text // 2}em}}{{\raggedright {latex(cell)}\strut}}"
    return latex(cell)


def _letter(mark: str, marks: Sequence[str]) -> str:
    rounds, index = divmod(marks.index(mark), len(ascii_lowercase))
    return ascii_lowercase[index] * (rounds + 1)


def _capital(text: str) -> str:
    return text if re.match(r"\w=", text) else text[:1].upper() + text[1:]
