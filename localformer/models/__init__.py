"""The models. Importing this package registers them with timm under their config names."""

import pkgutil
from importlib import import_module

from localformer.models.localformer import Localformer
from localformer.models.scan import ScanBlock

for _module in pkgutil.iter_modules(__path__):  # each family registers its sizes in its own file
    import_module(f"{__name__}.{_module.name}")

__all__ = ["Localformer", "ScanBlock"]
