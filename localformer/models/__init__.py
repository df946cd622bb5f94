"""The models. Importing this package registers them with timm under their config names."""

from localformer.models import fpn_mlp, mixer, scan, swin  # noqa: F401  (each family registers its sizes)
from localformer.models.localformer import Localformer
from localformer.models.scan_block import ScanBlock

__all__ = ["Localformer", "ScanBlock"]
