"""The paper's numbers. A trained row's are in its experiment, and all others are in `conf/reported/`."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from localformer.tables.sheet import Block

CONF = Path(__file__).parents[1] / "conf"


@cache
def _read(name: str) -> Any:
    """As text, so that every figure keeps its printed digits."""
    return yaml.load((CONF / f"{name}.yaml").read_bytes(), yaml.BaseLoader)


def of_experiment(name: str | None) -> dict[str, str]:
    return _read(f"experiment/{name}")["paper"] if name else {}


def of_table(number: int) -> Any:
    return _read(f"reported/table{number}")


def quoted(number: int) -> Block:
    table = of_table(number)
    return Block(
        "Quoted by the paper from others, and not run here", ["Model"], table["columns"], table["rows"]
    )
