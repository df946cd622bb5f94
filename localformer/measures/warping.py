"""Dynamic time warping (Table 3)."""

from typing import Any

import torch
from dtaidistance import dtw

from localformer.errors import UserError

MAX_PAIRS = 2**34  # two images of 362x362; the time grows with the product of the lengths


def dtw_distance(first: Any, second: Any) -> float:
    """The root of the summed squares along the best alignment of two sequences, with no window."""
    series = [torch.as_tensor(each, dtype=torch.float64).detach().cpu() for each in (first, second)]
    if any(each.ndim != 1 or not len(each) or not each.isfinite().all() for each in series):
        raise UserError("DTW needs two flat sequences of finite numbers. Flatten images along a curve first.")
    if len(series[0]) * len(series[1]) > MAX_PAIRS:
        raise UserError(
            f"DTW takes sequences whose lengths multiply to at most {MAX_PAIRS:,}. Shrink the images."
        )
    return float(dtw.distance_fast(*(each.numpy().copy() for each in series), use_pruning=False))
