"""The paper's numbers. A trained row's are in its experiment, and all others are in `reported_tables/`."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from localformer.config.checks import CONFIG_FOLDER
from localformer.reports.sheet import Block


@cache
def _read(path: Path) -> Any:
    """As text, so that every figure keeps its printed digits."""
    return yaml.load(path.read_bytes(), yaml.BaseLoader)


def of_experiment(name: str | None) -> dict[str, str]:
    return _read(CONFIG_FOLDER / "experiment" / f"{name}.yaml")["paper"] if name else {}


def of_table(number: int) -> Any:
    return _read(Path(__file__).with_name("reported_tables") / f"table{number}.yaml")


def quoted(number: int) -> Block:
    table = of_table(number)
    return Block(
        "Quoted by the paper from others, and not run here", ["Model"], table["columns"], table["rows"]
    )
