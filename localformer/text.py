"""Users' text: reading the lists that they write, and writing it into other formats so that it stays text."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from localformer.errors import UserError
from localformer.files import replacing

MAX_BYTES = 2**24


def canonical(name: str) -> str:
    """One spelling for names that differ only in case, outer spaces, or how accents are encoded."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def read_lines(key: str, path: str | Path, is_entry: Callable[[str], bool] | None = None) -> list[str]:
    """The lines that are not empty and no comment, without outer spaces. `key` is the setting, for errors.

    A line that starts with # is a comment, unless `is_entry` says that the data has such a name.
    """
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise UserError(
                f"{key}={path} is larger than {MAX_BYTES:,} bytes. Give a list, one entry a line."
            )
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {key}={path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{key}={path} is not UTF-8 text. Save it as that, one entry a line.") from error
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and (not line.startswith("#") or (is_entry and is_entry(line)))]


def read_class_lines(path: str, root: str | None) -> list[str]:
    def is_class(line: str) -> bool:
        """A class's folder lies in the root, or in a split."""
        folders = [*Path(root).glob("*#*"), *Path(root).glob("*/*#*")] if root else []
        return any(canonical(folder.name) == canonical(line) for folder in folders)

    return read_lines("dataset.subset", path, is_class)


def read_skip_lines(path: str, root: str | None) -> list[str]:
    return read_lines(
        "dataset.skip", path, lambda line: "/" in line and Path(root or "", line).parent.is_dir()
    )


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
    "\N{EN DASH}": "--",
}


def latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(str.maketrans(_LATEX))
