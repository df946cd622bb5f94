"""UperNet over our backbones, from mmseg's neck and heads."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine import ConfigDict, DefaultScope
from mmseg.models import EncoderDecoder
from PIL import Image
from torch import Tensor, nn

from localformer.config.schema import HeadConfig, SegmentationConfig, TestConfig, WindowConfig
from localformer.config.sizes import image_shape
from localformer.data.formats.masks import IGNORED, Labelling
from localformer.data.preprocessing import Preprocessing
from localformer.errors import UserError, not_finite
from localformer.runs.folder import RunFolder
from localformer.segmentation.backbone import check_backbone
from localformer.segmentation.views import WholeView
from localformer.weights.architecture import Architecture
from localformer.weights.rebuilding import rearranged
from localformer.weights.saved import SavedModel, fill
from localformer.weights.transfer import choose_architecture, normalization, transfer

log = logging.getLogger(__name__)
BACKBONE = "backbone.vit."


class Segmenter(EncoderDecoder):
    """`model(images)` gives logits [B, classes, H, W]. `model(images, labels, mode="loss")` gives the loss."""

    source = "this run"  # names it in an error

    def __init__(self, backbone: Architecture, classes: int, head: HeadConfig, test: TestConfig) -> None:
        check_backbone(backbone.name)
        window, width = image_shape(backbone.arguments["img_size"]), backbone.skeleton.embed_dim
        shared = {"num_classes": classes, "norm_cfg": {"type": "BN"}, "ignore_index": IGNORED}
        stride = tuple(min(test.stride or side * 2 // 3, side) for side in window)
        with DefaultScope.overwrite_default_scope("mmseg"):
            super().__init__(
                backbone={
                    "type": "LocalformerBackbone",
                    "model_name": backbone.name,
                    "out_indices": head.blocks,
                    **backbone.arguments,
                },
                neck={
                    "type": "MultiLevelNeck",
                    "in_channels": [width] * 4,
                    "out_channels": width,
                    "scales": [4, 2, 1, 0.5],
                },
                decode_head={
                    "type": "UPerHead",
                    "in_channels": [width] * 4,
                    "in_index": [0, 1, 2, 3],
                    "channels": head.channels,
                    **shared,
                },
                auxiliary_head={
                    "type": "FCNHead",
                    "in_channels": width,
                    "in_index": 3,
                    "channels": head.auxiliary_channels,
                    "num_convs": 1,
                    "concat_input": False,
                    **shared,
                },
                test_cfg=ConfigDict(mode=test.mode or "whole", crop_size=window, stride=stride),
            )
        if len(self.backbone.out_indices) != 4:
            raise UserError(
                f"UperNet taps four blocks, which {backbone.name} does not have here. Set head.blocks."
            )
        self.auxiliary_weight = head.auxiliary_weight
        self.neck.init_weights()
        for each in (self.decode_head, self.auxiliary_head):  # as their init_cfg, without mmengine's logger
            nn.init.normal_(each.conv_seg.weight, std=0.01)
            nn.init.zeros_(each.conv_seg.bias)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """mmseg's loss, less the accuracy that it logs, which would make the host wait for the device."""
        maps = self.extract_feat(inputs)
        main, auxiliary = (
            head.loss_decode(
                F.interpolate(head(maps), labels.shape[1:], mode="bilinear"), labels, ignore_index=IGNORED
            )
            for head in (self.decode_head, self.auxiliary_head)
        )
        return main + self.auxiliary_weight * auxiliary

    def _forward(self, inputs: Tensor, data_samples: Any = None) -> Tensor:
        size = inputs.shape[-2:]
        return self.inference(inputs, [{"ori_shape": size, "img_shape": size}])  # mmseg reads only the first

    @torch.no_grad()
    def segment(self, image: Image.Image) -> np.ndarray:
        """uint8 [H, W]: each pixel's place in `classes`, for the image as a viewer shows it."""
        upright = self.preprocess.preprocessing.reader.convert(image)
        pixels = self.preprocess(upright).to(next(self.parameters()).device)
        return self.labels(pixels, (upright.height, upright.width)).cpu().numpy()

    def labels(self, image: Tensor, size: tuple[int, ...]) -> Tensor:
        """One normalised image [3, h, w] -> its labels, uint8 `size`."""
        logits = self(image[None]).float()
        if not logits.amax(1).isfinite().all():
            raise not_finite(self.source)
        best, labels = logits.new_full(size, -torch.inf), logits.new_zeros(size, dtype=torch.int64)
        # All classes at once would fill the memory on a large photo.
        for first in range(0, logits.shape[1], 16):
            score, label = F.interpolate(logits[:, first : first + 16], size, mode="bilinear")[0].max(0)
            labels, best = torch.where(score > best, label + first, labels), torch.maximum(score, best)
        return labels.byte()


def first_model(
    config: SegmentationConfig, classes: list[str], source: SavedModel | None
) -> tuple[Segmenter, SavedModel]:
    """The model before its first step, and its description."""
    dataset = config.dataset
    backbone = choose_architecture(config.model, config.flatten.name, dataset.image_size, 0, source)
    model = Segmenter(backbone, len(classes), config.head, config.test)
    preprocessing = Preprocessing(
        dataset.image_size, 1.0, **normalization(dataset, source), pixel_range=dataset.pixel_range
    )
    if source is not None:
        _start_from(source, model, classes)
    details = {
        "head": asdict(config.head),
        "test": asdict(config.test),
        "scale": dataset.scale,
        "labelling": asdict(Labelling.of(dataset)),
    }
    return model, SavedModel(
        "", "segmentation", model.backbone.architecture, preprocessing, classes, {}, segmenter=details
    )


def _start_from(source: SavedModel, model: Segmenter, classes: list[str]) -> None:
    if source.task != "segmentation":
        transfer(source, model.backbone.vit, model.backbone.architecture, [])
        return
    inner = {
        key.removeprefix(BACKBONE): value for key, value in source.weights.items() if key.startswith(BACKBONE)
    }
    transfer(replace(source, weights=inner, classes=[]), model.backbone.vit, model.backbone.architecture, [])
    kept = {key: value for key, value in model.state_dict().items() if key.startswith(BACKBONE)}
    weights = {key: value for key, value in source.weights.items() if not key.startswith(BACKBONE)} | kept
    if classes != source.classes:
        log.warning(
            f"The heads' last layers are new: {len(classes)} classes, where the weights had {len(source.classes)}."
        )
        weights |= {key: value for key, value in model.state_dict().items() if ".conv_seg." in key}
    fill(model, weights, source.source, "Choose the head.* settings of that run.")


def scored_as(saved: SavedModel) -> TestConfig:
    """Scoring a finished run in another mode changes its result.json, and leaves its checkpoints as they are."""
    file = Path(saved.source)
    run = RunFolder(file.parent)
    result = run.read_result() if file in (run.checkpoint, run.best, run.ema) else None
    if result is not None and isinstance(result.config, SegmentationConfig):
        return result.config.test
    return TestConfig(**saved.segmenter["test"])


def rebuild_segmenter(
    saved: SavedModel,
    flatten: str | None = None,
    test: TestConfig | None = None,
    windows: WindowConfig | None = None,
) -> Segmenter:
    """In eval mode. What `test` leaves open is as in the run's result."""
    details, asked, own = saved.segmenter, test or TestConfig(), scored_as(saved)
    test = TestConfig(asked.mode or own.mode, asked.stride or own.stride)
    backbone = rearranged(saved, flatten, windows)
    model = Segmenter(backbone, len(saved.classes), HeadConfig(**details["head"]), test)
    fill(model, saved.weights, saved.source, "The file was changed after it was written.")
    model.classes, model.preprocess = saved.classes, WholeView(saved.preprocessing, details["scale"])
    model.source = saved.source
    return model.eval()
