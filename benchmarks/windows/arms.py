"""The ways to get the patch features of a large image: full attention, windows and tiles."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from PIL import Image, ImageOps

from localformer.config.schema import WindowConfig
from localformer.tools.features import Extractor
from localformer.weights.rebuilding import read_saved


@dataclass(frozen=True)
class Arm:
    method: str  # as in `localformer-features`
    window: int | None = None
    pool: int | None = None
    keys: int | None = None
    curve: str = "hilbert"

    def __str__(self) -> str:
        if self.method != "windows":
            return {"full": "full attention", "tiles": "tiles"}[self.method]
        budget = f"keys={self.keys}" if self.keys else f"pool={self.pool}"
        return f"{self.curve}, window={self.window}, {budget}"

    def arguments(self) -> dict[str, Any]:
        """For `timm.create_model`."""
        settings = {"flatten": self.curve, "window": self.window, "pool": self.pool, "keys": self.keys}
        return {name: value for name, value in settings.items() if self.window and value is not None}


FULL, TILES = Arm("full"), Arm("tiles")


@lru_cache(maxsize=8)
def extractor_for(arm: Arm, source: str, device: torch.device) -> Extractor:
    saved = read_saved(source)
    if arm.curve != "hilbert":  # a control, which `enable` does not offer
        saved = replace(saved, architecture=saved.architecture.changed(**arm.arguments()))
    return Extractor(saved, arm.method, device, WindowConfig(arm.window, arm.pool, arm.keys))


def centre(image: Image.Image, side: int) -> Image.Image:
    """The largest central square, resized to `side`."""
    return ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
