"""The interval of a paired difference."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Interval(NamedTuple):
    mean: float
    low: float | None  # of the 95% interval; None with a single pair
    high: float | None
    n: int


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The mean of `first - second`, with Student's t interval over the pairs."""
    gaps = [a - b for a, b in zip(first, second, strict=True)]
    mean, count = statistics.fmean(gaps), len(gaps)
    if count < 2:
        return Interval(mean, None, None, count)
    from scipy.special import stdtrit  # slow to import, and an empty table does not need it

    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin, count)
