"""A segmentation model as an ONNX graph. It reads an image as the run's evaluation does."""

from copy import deepcopy
from itertools import product

import mmcv
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from localformer.config.sizes import Size, image_shape
from localformer.errors import require
from localformer.segmentation.model import Segmenter, rebuild_segmenter
from localformer.tools.export import Graph
from localformer.weights.saved import SavedModel


def segmenter_graph(saved: SavedModel, image_size: Size | None) -> tuple[Segmenter, Graph]:
    """With `image_size`, the graph takes only images of that size, once they are resized to the run's scale."""
    require(
        image_size or not saved.architecture.arguments.get("window"),
        f"{saved.source} has windows, which are planned for one image size. Add image_size=[HEIGHT,WIDTH].",
    )
    model = rebuild_segmenter(saved)
    require(
        image_size or model.test_cfg.mode == "whole",
        f"{saved.source} was scored with test.mode=slide, and the number of sliding windows depends on the "
        "image's size. Add image_size=[HEIGHT,WIDTH].",
    )
    longer, shorter = scale = tuple(sorted(saved.segmenter["scale"], reverse=True))
    kept = ("mean", "std", "pixel_range", "upright")
    preprocessing = {key: getattr(saved.preprocessing, key) for key in kept} | {"scale": scale}
    module = deepcopy(model)
    for branch in module.decode_head.psp_modules:
        branch[0] = AdaptiveMean(branch[0].output_size)
    if image_size:
        shape = mmcv.rescale_size(image_shape(image_size), scale)
        fixed = SlidingWindows(module, shape) if model.test_cfg.mode == "slide" else module
        return model, Graph(fixed.eval(), preprocessing, shape, [shape])
    # A resized image has its shorter side at that of the scale, or else its longer side at the other.
    wide = [(shorter, side) for side in range(shorter, longer + 1)]
    wide += [(side, longer) for side in range(1, shorter)]
    grids = sorted({model.backbone.grid(shape) for each in wide for shape in (each, each[::-1])})
    # If traced on equal sides, tiny sides or the training size, the graph would be valid only for such sides.
    height, width = (4 * side for side in saved.preprocessing.shape)
    checked = [mmcv.rescale_size(shape, scale) for shape in ((2, 3), (5, 4))]
    return model, Graph(module, preprocessing, (height, height + width), checked, grids)


class SlidingWindows(nn.Module):
    """mmseg's sliding windows, which cannot be traced, for one image size. All windows form one batch."""

    def __init__(self, model: Segmenter, shape: tuple[int, int]) -> None:
        super().__init__()
        self.model, self.shape = model, shape
        self.window = [min(sides) for sides in zip(model.test_cfg.crop_size, shape, strict=True)]
        # The last window of each side is moved back, so that it ends with the image.
        starts = [
            [*range(0, side - window, stride), side - window]
            for side, window, stride in zip(shape, self.window, model.test_cfg.stride, strict=True)
        ]
        self.corners = list(product(*starts))

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.window
        windows = torch.stack([images[..., y : y + height, x : x + width] for y, x in self.corners], 1)
        logits = self.model.encode_decode(windows.flatten(0, 1), [{"img_shape": (height, width)}])
        logits = logits.unflatten(0, (-1, len(self.corners)))  # [B, windows, classes, height, width]
        total, count = logits.new_zeros(()), logits.new_zeros(())
        for index, (y, x) in enumerate(self.corners):
            margins = x, self.shape[1] - x - width, y, self.shape[0] - y - height
            total = total + F.pad(logits[:, index], margins)
            count = count + F.pad(logits.new_ones(height, width), margins)
        return total / count


class AdaptiveMean(nn.Module):
    """`AdaptiveAvgPool2d` as two matrix products, since ONNX's pooling needs to know the size of its input."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        return self._means(maps.shape[2]) @ maps @ self._means(maps.shape[3]).T

    def _means(self, length: int) -> Tensor:
        """[side, length]: each bin averages the cells that it overlaps."""
        bins, cells = torch.arange(self.side)[:, None] * length, torch.arange(length) * self.side
        overlaps = ((cells + self.side > bins) & (cells < bins + length)).float()
        return overlaps / overlaps.sum(1, keepdim=True)
