"""timm's Swin, reading its tokens along a curve (Table 8)."""

from timm.models.swin_transformer import SwinTransformer

from localformer.config.families.swin import PRESETS, SwinOptions
from localformer.models.layers import along_curve
from localformer.models.registry import register


class Swin(SwinTransformer):
    """Patches are sampled along the curve, then laid row by row into Swin's grid.

    The paper does not say how the curve enters, and this is its literal interpretation. Under any curve but zigzag
    a window then holds scattered patches, and so does each merged token. Those have no place in the image,
    so the feature maps cannot be aligned with the image.
    """

    classifier_name = "head.fc"

    def __init__(self, flatten: str = "zigzag", **arguments: object) -> None:
        _, swin = SwinOptions.take(arguments)
        super().__init__(embed_layer=along_curve("patches", flatten), **swin)  # type: ignore[arg-type]
        self.curve = flatten


register(Swin, PRESETS)
