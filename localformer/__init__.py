"""Hilbert flattening and the Localformer (Zhao et al., arXiv 2202.10240).

Names load on first use, so that `--help`, a config error or a table never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localformer.ablations import ablation
    from localformer.curves import curve, flatten, fold, order, order_points
    from localformer.loading import load

__all__ = ["ablation", "curve", "flatten", "fold", "load", "order", "order_points"]

_HOMES = dict.fromkeys(__all__, "curves") | {"ablation": "ablations", "load": "loading"}
_PUBLIC_MODULES = ("curves", "windows", "models", "measures")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return import_module(f"localformer.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'localformer' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"localformer.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
