"""timm's Swin, reading its tokens along a curve (Table 8)."""

from typing import Any

from timm.models.swin_transformer import SwinTransformer

from localformer.models.tokens import along_curve


class Swin(SwinTransformer):
    """Patches are sampled along the curve, then laid row by row into Swin's grid.

    The paper does not say how the curve enters, and this is its literal reading. Under any curve but zigzag
    a window then holds scattered patches, and the feature maps are no longer laid out like the image.
    """

    def __init__(self, flatten: str = "zigzag", **swin: Any) -> None:
        super().__init__(embed_layer=along_curve("patches", flatten), **swin)  # type: ignore[arg-type]
        self.curve = flatten
