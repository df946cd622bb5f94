"""Writing users' text into other formats, so that it stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from localformer.files import replacing

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def _csv_cell(value: Any) -> Any:
    """Spreadsheets run a cell that begins with one of these signs, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(_csv_cell, row) for row in [header, *rows])


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.splitlines()))


_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, a bare bracket would open an argument
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(str.maketrans(_LATEX))
