"""`localformer.load`: a ready model of either task, from trained weights."""

from pathlib import Path

from torch import nn

from localformer.config.checks import check_image_size, check_windows
from localformer.config.schema import WindowConfig
from localformer.config.sizes import Size
from localformer.errors import require
from localformer.weights.rebuilding import open_weights, rebuild_classifier
from localformer.weights.saved import SavedModel


def load(
    source: str | Path,
    flatten: str | None = None,
    window: int | None = None,
    pool: int | None = None,
    keys: int | None = None,
    image_size: Size | None = None,
) -> nn.Module:
    """The model of a run's `last.pt` or folder, of "hf:REPO" or of "timm:NAME", on the CPU and in eval mode.

    `model.preprocess` turns a PIL image into its input, and `model.classes` names its outputs. A
    segmentation model also has `model.segment`, from a PIL image to a mask of its size.

    Args:
        flatten: puts a plain ViT on another curve. The weights of other models depend on the curve, so
            loading them with another curve is an error.
        window, pool, keys: attention in windows along the curve, as in docs/large-images.md. A plain ViT
            then goes on the Hilbert curve, unless `flatten` names another.
        image_size: a side, or (height, width), to resize a ViT classifier and its `preprocess` to. A model
            that accepts any size, such as DINOv2, still does.
    """
    check_windows(windows := WindowConfig(window, pool, keys))
    if image_size is not None:
        check_image_size("image_size", image_size)
    return rebuild(open_weights(source), flatten, windows, image_size)


def rebuild(
    saved: SavedModel,
    flatten: str | None = None,
    windows: WindowConfig | None = None,
    image_size: Size | None = None,
) -> nn.Module:
    if saved.task != "segmentation":
        return rebuild_classifier(saved, flatten, windows, image_size)
    require(
        image_size is None, f"{saved.source} is a segmentation model, which takes any size. Drop image_size."
    )
    from localformer.segmentation.model import rebuild_segmenter  # only this task imports mmseg

    return rebuild_segmenter(saved, flatten, windows=windows)
