"""Carrying out one job of a sweep, in a process of its own."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from localformer.config.schema import RunConfig
from localformer.evaluate import evaluate
from localformer.runs.failures import explain
from localformer.train import train

Work = Callable[[Any], None]


def execute(configs: Sequence[Any], work: Work | None = None) -> str | None:
    """By default, train or evaluate with each of the settings in turn. Returns the cause of a failure."""
    try:
        for config in configs:
            (work or (train if isinstance(config, RunConfig) else evaluate))(config)
    except Exception as error:
        sys.stderr.write(f"Error: {explain(error)}\n")
        return explain(error)
    return None
