"""Other programs' training logs, to draw beside ours: DeiT's `log.txt` and timm's `summary.csv`."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.lists import read_lines
from localformer.errors import UserError

# Our key for each of theirs.
KEYS = {"train_loss": "loss", "test_acc1": "top1", "eval_top1": "top1"}


class Reference(NamedTuple):
    name: str
    series: dict[str, dict[float, float]]  # for "loss" and "top1", the value after each epoch


def read_reference(path: Path) -> Reference:
    """Both count epochs from 0, and repeat some after a resume. The last line of an epoch stands."""
    lines = read_lines("--reference", path.expanduser())
    series: dict[str, dict[float, float]] = {key: {} for key in KEYS.values()}
    try:
        for row in _rows(lines):
            for theirs, ours in KEYS.items():
                if row.get(theirs) not in (None, "", theirs):  # timm repeats its header
                    series[ours][_number(row, "epoch") + 1] = _number(row, theirs)
        if not all(0 <= top1 <= 100 for top1 in series["top1"].values()):
            raise ValueError("a top-1 is not from 0 to 100")
        if not series["top1"]:
            raise ValueError("it has no test_acc1, and no eval_top1 in its first line")
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(
            f"Cannot read --reference {path} ({error}). Give DeiT's log.txt, with epoch and test_acc1 in each "
            "line, or timm's summary.csv, with the columns epoch and eval_top1."
        ) from error
    return Reference(
        "/".join(path.parts[-2:]), {key: dict(sorted(each.items())) for key, each in series.items()}
    )


def _rows(lines: list[str]) -> list[dict[str, Any]]:
    if objects := [json.loads(line) for line in lines if line.startswith("{")]:
        return objects
    # A spreadsheet saves with the separator of its region.
    separator = max(",;\t", key="".join(lines[:1]).count)
    return list(csv.DictReader((line.lower().replace(" ", "") for line in lines), delimiter=separator))


def _number(row: dict[str, Any], key: str) -> float:
    if row.get(key) in (None, ""):
        raise ValueError(f"a line has no {key}")
    return float(str(row[key]).replace(",", "."))  # some regions write a decimal comma
