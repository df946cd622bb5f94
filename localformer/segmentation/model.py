"""UperNet from mmseg's neck and heads, over a ViT, a Localformer or a scan, and the views of an image that it takes."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import Compose, RandomResize
from mmengine import ConfigDict, DefaultScope
from mmseg.datasets.transforms import PhotoMetricDistortion, RandomCrop, RandomFlip
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from PIL import Image
from torch import Tensor, nn

from localformer.config.schema import (
    HeadConfig,
    ModelConfig,
    SegmentationAugment,
    SegmentationConfig,
    TestConfig,
    WindowConfig,
)
from localformer.config.sizes import Size, image_shape
from localformer.curves.orders import of_seed
from localformer.data.masks import IGNORED, Labelling
from localformer.data.sampling import seed_libraries
from localformer.data.transforms import Preprocessing
from localformer.errors import UserError, not_finite, require
from localformer.models.registry import abilities
from localformer.runs.finding import trained_curve
from localformer.runs.folder import RunFolder
from localformer.weights.architecture import DEFAULT_CURVE, Architecture
from localformer.weights.rebuilding import read_saved, rearranged
from localformer.weights.saved import SavedModel, fill
from localformer.weights.transfer import as_loaded, choose_architecture, normalization, pinned, transfer

log = logging.getLogger(__name__)


def check_backbone(name: str) -> str:
    """Refuse a model that gives no feature maps, and return its default curve."""
    able = Architecture(name, {"num_classes": 0}).abilities
    if not able.gives_feature_maps:
        raise UserError(
            f"{name} gives no feature maps for segmentation. Choose a vit_*, a localformer_* or a scan_*."
        )
    return able.curve or DEFAULT_CURVE


@MODELS.register_module()
class LocalformerBackbone(nn.Module):
    """[B, 3, H, W] -> one map [B, C, H / patch, W / patch] for each tapped block, at any image size.

    Args:
        model_name: any `vit_*`, `localformer_*` or `scan_*`.
        flatten: the curve; by default that of `init`, or else hilbert for a Localformer and zigzag for a ViT.
        img_size: the side that the position table is made for. At others it is resized by "grid".
        out_indices: the blocks to tap; by default the last of each quarter.
        init: a classification run, "hf:REPO" or "timm:NAME" to start from.
        **arguments: for `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self,
        model_name: str = "localformer_b16",
        flatten: str | None = None,
        img_size: Size = 512,
        out_indices: Sequence[int] = (),
        init: str | None = None,
        **arguments: object,
    ) -> None:
        super().__init__()
        own_curve = check_backbone(model_name)
        curve = flatten or (init and trained_curve(init)) or own_curve
        source = read_saved(init) if init else None
        # No head and no final norm, because DDP fails on unused parameters.
        own = {**arguments, "num_classes": 0, "final_norm": False, "dynamic_img_size": True}
        config = ModelConfig(name=model_name, extra=own)
        architecture = choose_architecture(config, curve, img_size, 0, source)
        vit: Any = architecture.build()
        self.vit, self.architecture = vit, pinned(architecture, vit)
        if source is not None:
            transfer(source, vit, architecture, [])
        self.asked_indices = list(out_indices)
        self._choose_blocks()

    def _choose_blocks(self) -> None:
        depth = len(self.vit.blocks)
        quarters = sorted({max(depth * quarter // 4, 1) - 1 for quarter in (1, 2, 3, 4)})
        self.out_indices = self.asked_indices or quarters
        if self.out_indices != sorted(set(self.out_indices) & set(range(depth))):
            raise UserError(
                f"The blocks to tap (head.blocks), {self.out_indices}, must rise from 0 to {depth - 1} at most."
            )
        self.vit.blocks[self.out_indices[-1] + 1 :].requires_grad_(False)

    def ablate(self, like: Architecture) -> None:
        """Apply the ablation of `like`, if it has one."""
        self.architecture = replace(like, arguments=self.architecture.arguments)
        self.vit = like.ablate(self.vit)
        require(
            abilities(self.vit).gives_feature_maps,
            f"The ablation {like.ablation} returned a model that gives no feature maps. Change the backbone in place.",
        )
        self._choose_blocks()
        if len(self.out_indices) != 4:
            raise UserError(f"UperNet taps four blocks, which {like.name} lacks here. Set head.blocks.")

    def init_weights(self) -> None:
        """mmseg calls this after building. The weights are ready, and drawing them again would erase `init`."""

    def grid(self, shape: Sequence[int]) -> tuple[int, int]:
        """The patches of an image of this height and width."""
        patch = self.vit.patch_embed.patch_size[0]
        rows, columns = (torch.sym_max((side + patch // 2) // patch, 2) for side in shape)
        return rows, columns

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Stretched to whole patches. Padding would shift the maps against the image when a head enlarges them.
        size = [count * self.vit.patch_embed.patch_size[0] for count in self.grid(images.shape[-2:])]
        # An export always resizes, since it serves other sizes too.
        if torch.compiler.is_exporting() or size != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bilinear")
        return tuple(
            self.vit.forward_intermediates(images, self.out_indices, intermediates_only=True, stop_early=True)
        )


# Loader workers are forked and inherit this. With threads of their own they would crowd each other out.
cv2.setNumThreads(0)


@dataclass(frozen=True)
class WholeView:
    """Resizes an image, keeping its shape, until it just fits `scale`: (longer side, shorter side)."""

    preprocessing: Preprocessing
    scale: Sequence[int]

    def __call__(self, image: Image.Image) -> Tensor:
        """float [3, h, w], ready for the model."""
        return self.preprocessing.normalize(self.pixels(np.array(self.preprocessing.reader.convert(image))))

    def pixels(self, image: np.ndarray) -> Tensor:
        return torch.from_numpy(mmcv.imrescale(image, tuple(self.scale))).permute(2, 0, 1)


class RandomCropView:
    """(image, labels) -> uint8 [4, H, W]: red, green, blue and the labels. A small image is padded, unlabelled."""

    def __init__(self, augment: SegmentationAugment, whole: WholeView) -> None:
        self.shape = whole.preprocessing.shape
        self.padding = [*(round(255 * channel) for channel in whole.preprocessing.mean), IGNORED]
        steps = [
            RandomResize(tuple(whole.scale), tuple(augment.ratio), keep_ratio=True),
            RandomCrop(self.shape, augment.max_class_share, IGNORED),
        ]
        if augment.flip:
            steps.append(RandomFlip(0.5))
        if augment.photometric:
            steps.append(PhotoMetricDistortion())  # written for BGR, and symmetric in red and blue
        self.steps = Compose(steps)

    def __call__(self, image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seed_libraries(rng)
        view = self.steps({"img": image, "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]})
        height, width = view["gt_seg_map"].shape
        padded = np.tile(np.array(self.padding, np.uint8)[:, None, None], (1, *self.shape))
        padded[:3, :height, :width] = view["img"].transpose(2, 0, 1)
        padded[3, :height, :width] = view["gt_seg_map"]
        return padded


BACKBONE = "backbone.vit."


class Segmenter(EncoderDecoder):
    """`model(images)` gives logits [B, classes, H, W]. `model(images, labels, mode="loss")` gives the loss."""

    source = "this run"  # names it in an error

    def __init__(self, backbone: Architecture, classes: int, head: HeadConfig, test: TestConfig) -> None:
        check_backbone(backbone.name)
        window, width = image_shape(backbone.arguments["img_size"]), backbone.unablated.skeleton.embed_dim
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
        self.auxiliary_weight = head.auxiliary_weight
        self.neck.init_weights()
        for each in (self.decode_head, self.auxiliary_head):  # as their init_cfg, without mmengine's logger
            nn.init.normal_(each.conv_seg.weight, std=0.01)
            nn.init.zeros_(each.conv_seg.bias)
        self.backbone.ablate(backbone)  # last, so that the heads start as they do without it

    def get_classifier(self) -> list[nn.Module]:
        return [self.decode_head.conv_seg, self.auxiliary_head.conv_seg]

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        """mmseg's modes, and "image_losses", which gives each image's loss as [B]."""
        if mode == "image_losses":
            return self.loss(inputs, data_samples, "none").mean((1, 2))
        return super().forward(inputs, data_samples, mode)

    def loss(self, inputs: Tensor, labels: Tensor, reduction: str | None = None) -> Tensor:
        """mmseg's loss, less the accuracy that it logs, which would make the host wait for the device."""
        maps = self.extract_feat(inputs)
        main, auxiliary = (
            head.loss_decode(
                F.interpolate(head(maps), labels.shape[1:], mode="bilinear"),
                labels,
                ignore_index=IGNORED,
                reduction_override=reduction,
            )
            for head in (self.decode_head, self.auxiliary_head)
        )
        return main + self.auxiliary_weight * auxiliary

    def _forward(self, inputs: Tensor, data_samples: object = None) -> Tensor:
        size = inputs.shape[-2:]
        return self.inference(inputs, [{"ori_shape": size, "img_shape": size}])  # mmseg reads only the first

    @torch.no_grad()
    def segment(self, image: Image.Image) -> np.ndarray:
        """uint8 [H, W]: each pixel's index in `classes`, for the image as a viewer shows it."""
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
    curve = of_seed(config.flatten.name, config.seed)
    backbone = choose_architecture(config.model, curve, dataset.image_size, 0, source, config.seed)
    loaded = as_loaded(backbone, source)
    model = Segmenter(loaded, len(classes), config.head, config.test)
    preprocessing = Preprocessing(
        dataset.image_size, 1.0, **normalization(dataset, source), pixel_range=dataset.pixel_range
    )
    new_layers = [] if source is None else _start_from(source, model, classes)
    if not loaded.ablation:
        model.backbone.ablate(backbone)
    model.backbone.architecture.check_rebuilds(model.backbone.vit)
    details = {
        "head": asdict(config.head),
        "test": asdict(config.test),
        "scale": dataset.scale,
        "labelling": asdict(Labelling.of(dataset)),
    }
    metadata = SavedModel("", "segmentation", model.backbone.architecture, preprocessing, classes, {})
    return model, replace(metadata, segmenter=details, new_layers=new_layers)


def _start_from(source: SavedModel, model: Segmenter, classes: list[str]) -> list[str]:
    """Returns the new layers of the backbone."""
    if source.task != "segmentation":
        return transfer(source, model.backbone.vit, model.backbone.architecture, [])
    theirs = {key: value for key, value in source.weights.items() if key.startswith(BACKBONE)}
    inner = {key.removeprefix(BACKBONE): value for key, value in theirs.items()}
    source_backbone = replace(source, weights=inner, classes=[])
    new_layers = transfer(source_backbone, model.backbone.vit, model.backbone.architecture, [])
    kept = {key: value for key, value in model.state_dict().items() if key.startswith(BACKBONE)}
    weights = {key: value for key, value in source.weights.items() if key not in theirs} | kept
    if classes != source.classes:
        log.warning(
            f"The heads' last layers are new: {len(classes)} classes, where the weights had {len(source.classes)}."
        )
        weights |= {key: value for key, value in model.state_dict().items() if ".conv_seg." in key}
    fill(model, weights, source.source, "Choose the head.* settings of that run.")
    return new_layers


def scored_as(saved: SavedModel) -> TestConfig:
    """The run's test settings, from result.json if possible: rescoring in another mode does not update checkpoints."""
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
    """The saved model in eval mode. Settings that are None in `test` come from the run's result."""
    details, asked, own = saved.segmenter, test or TestConfig(), scored_as(saved)
    test = TestConfig(asked.mode or own.mode, asked.stride or own.stride)
    backbone = rearranged(saved, flatten, windows)
    model = Segmenter(backbone, len(saved.classes), HeadConfig(**details["head"]), test)
    fill(model, saved.weights, saved.source, "The file was changed after it was written.")
    model.classes, model.preprocess = saved.classes, WholeView(saved.preprocessing, details["scale"])
    model.source = saved.source
    return model.eval()
