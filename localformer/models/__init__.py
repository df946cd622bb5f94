"""The models. Importing this package registers them with timm under their config names."""

from localformer.models import registry as registry
from localformer.models.localformer import Localformer

__all__ = ["Localformer"]
