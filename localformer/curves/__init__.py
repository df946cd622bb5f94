"""Visiting orders of a grid, and flattening and folding along them (Section 3.1)."""

from localformer.curves.flattening import flatten, fold, order

__all__ = ["flatten", "fold", "order"]
