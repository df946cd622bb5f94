"""Orders of images, volumes and points, and flattening and folding along them (Section 3.1). Needs only torch.

This folder also installs alone, as `localformer_curves`, so its imports are relative and it supports Python 3.10.
The functions load on first use, so that a command can check a name against `names.py` without waiting for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .flattening import flatten, fold, order
    from .orders import curve
    from .points import order_points

__all__ = ["curve", "flatten", "fold", "order", "order_points"]

_MODULES = dict.fromkeys(__all__, "flattening") | {"curve": "orders", "order_points": "points"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
