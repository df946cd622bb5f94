"""A table of results, before it is written in any format."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

from localformer.errors import first_few
from localformer.reports.names import renamed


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
        if self.low95 is None or self.high95 is None:
            return math.nan, math.nan
        return self.low95, self.high95


NUMBERS = ("value", "std", "low95", "high95", "n")  # of a cell


@dataclass(frozen=True)
class Block:
    title: str
    labels: Sequence[str]  # the names of the leading columns, which say what a row is
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    images: str = ""  # a description of the images that were scored

    @property
    def caption(self) -> list[str]:
        return [self.title, *([f"Scored on {self.images}."] if self.images else [])]

    def texts(self, names: Mapping[str, str]) -> list[list[str]]:
        rows = [[*self.labels, *self.columns], *self.rows]
        return [
            [renamed(cell, names) if isinstance(cell, str) else cell.text for cell in row] for row in rows
        ]

    def without(self, *columns: str) -> "Block":
        kept = [name not in columns for name in self.columns]
        rows = [[*compress(row, [True] * len(self.labels) + kept)] for row in self.rows]
        return replace(self, columns=[*compress(self.columns, kept)], rows=rows)


@dataclass
class Sheet:
    title: str
    blocks: list[Block]
    notes: list[str] = field(default_factory=list)
    caution: str = ""  # printed above the tables
    commands: list[str] = field(default_factory=list)  # those that fill the missing cells
    to_fill: str = "To fill the missing cells, run the first command, or the others in this order:"
    for_paper: "Sheet | None" = None  # the part that LaTeX gets, whose title is its caption. None: all of it
    names: Mapping[str, str] = field(default_factory=dict)  # the user's, for the values in its rows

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
