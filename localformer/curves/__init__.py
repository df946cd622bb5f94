"""Orders of images, volumes and points, and flattening and folding along them (Section 3.1). Needs only torch."""

from localformer.curves.flattening import flatten, fold, order
from localformer.curves.orders import curve
from localformer.curves.points import order_points

__all__ = ["curve", "flatten", "fold", "order", "order_points"]
