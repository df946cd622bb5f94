"""One image's patch features, by windows, by tiles or by full attention."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from localformer.config.schema import WindowConfig
from localformer.errors import require
from localformer.families.windows import WindowOptions, with_windows
from localformer.weights.rebuilding import rebuild_classifier
from localformer.weights.saved import SavedModel
from localformer.windows import enable

DEFAULT_WINDOW = 256
# In one image. With patches of 14 pixels, these are about 13, 51 and 103 megapixels.
MAX_PATCHES = {"full": 2**16, "windows": 2**18, "tiles": 2**19}


class Extractor:
    """`method` is "windows", "tiles" or "full". A `tile` of None is the size of the model's position table."""

    def __init__(
        self,
        saved: SavedModel,
        method: str,
        device: torch.device,
        windows: WindowConfig | None = None,
        tile: int | None = None,
    ) -> None:
        require(
            saved.task == "classification" and hasattr(saved.architecture.skeleton, "dynamic_img_size"),
            f"{saved.source} is not a ViT that can take any size. Give one, such as hf:facebook/dinov2-small.",
        )
        saved = replace(saved, architecture=saved.architecture.changed(dynamic_img_size=True))
        self.settings: dict[str, Any] = {"method": method}
        model: Any
        if method == "windows":
            trained = saved.architecture.arguments
            chosen = with_windows({"window": DEFAULT_WINDOW} | trained, asdict(windows or WindowConfig()))
            options = {name: chosen.get(name, default) for name, default in asdict(WindowOptions()).items()}
            self.settings |= options
            if trained.get("window"):  # it keeps the curve that it was trained on
                model = rebuild_classifier(saved, windows=windows)
            else:
                enable(model := rebuild_classifier(saved), **options)
        else:
            model = rebuild_classifier(saved, windows=WindowConfig(0) if method == "full" else None)
        self.model = model.to(device)
        self.device, self.patch = device, self.model.patch_embed.patch_size[0]
        if method == "tiles":
            self.settings["tile"] = tile or max(self.model.patch_embed.img_size)
            require(
                self.settings["tile"] >= self.patch,
                f"tile={tile} is less than one patch. Give {self.patch} or more.",
            )
            largest = self.patch * math.isqrt(MAX_PATCHES["full"])
            require(
                self.settings["tile"] <= largest,
                f"tile={tile} is too large for full attention. Give {largest} or less, or use method=windows.",
            )

    def check_size(self, path: Path, size: tuple[int, int], scale: float) -> None:
        """Refuse an image that would run for hours, or out of memory."""
        method, patches = self.settings["method"], math.prod(self._grid(size, scale))
        other = "" if method == "tiles" else ", or use method=tiles"
        require(
            patches <= MAX_PATCHES[method],
            f"{path} would have {patches:,} patches, and method={method} takes up to {MAX_PATCHES[method]:,}. "
            f"Give a smaller scale or longest_side{other}.",
        )

    def _grid(self, size: tuple[int, int], scale: float) -> list[int]:
        return [max(1, round(side * scale / self.patch)) for side in size]

    def pixels(self, image: Image.Image, scale: float) -> Tensor:
        """RGB -> the model's input, [1, 3, H, W]: all of the image, at the whole patches nearest to `scale`."""
        width, height = (self.patch * side for side in self._grid(image.size, scale))
        resized = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BICUBIC)))
        return self.model.preprocess.normalize(resized.to(self.device).permute(2, 0, 1))[None].contiguous()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """[1, 3, H, W] -> the last block's features, [C, H / patch, W / patch]."""
        rows = [
            [self._maps(tile) for tile in row.tensor_split(self._cuts(pixels.shape[3]), 3)]
            for row in pixels.tensor_split(self._cuts(pixels.shape[2]), 2)
        ]
        return torch.cat([torch.cat(row, 2) for row in rows], 1)

    def _cuts(self, side: int) -> list[int]:
        """Into the fewest tiles that are small enough, of nearly one size. Only "tiles" makes more than one."""
        patches = side // self.patch
        count = -(-patches // (self.settings.get("tile", side) // self.patch))
        return [self.patch * (patches * i // count) for i in range(1, count)]

    def _maps(self, pixels: Tensor) -> Tensor:
        return self.model.forward_intermediates(pixels, 1, norm=True, intermediates_only=True)[0][0]
