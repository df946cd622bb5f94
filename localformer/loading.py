"""`localformer.load`: a ready model of either task, from trained weights."""

from pathlib import Path

from torch import nn

from localformer.weights.rebuilding import check_curve, rebuild_classifier
from localformer.weights.saved import SavedModel
from localformer.weights.sources import read_saved


def load(source: str | Path, flatten: str | None = None) -> nn.Module:
    """The model of a run's `last.pt` or folder, of "hf:REPO" or of "timm:NAME", on the CPU and in eval mode.

    `model.preprocess` turns a PIL image into its input, and `model.classes` names its outputs. `flatten` puts
    a plain ViT on another curve. Every other model belongs to the curve that it was trained on.
    """
    return rebuild(read_saved(source), flatten)


def rebuild(saved: SavedModel, flatten: str | None = None) -> nn.Module:
    if saved.task != "segmentation":
        return rebuild_classifier(saved, flatten)
    check_curve(saved, flatten)
    from localformer.segmentation.model import rebuild_segmenter  # only this task imports mmseg

    return rebuild_segmenter(saved, flatten)
