"""Measures of curves (Section 3.2) and of representations (Section 4.4). Tensors in, numbers out."""

from localformer.measures.cka import Cka, gram
from localformer.measures.locality import degrid, dilation, drift, scale_robustness
from localformer.measures.warping import dtw_distance

__all__ = ["Cka", "degrid", "dilation", "drift", "dtw_distance", "gram", "scale_robustness"]
