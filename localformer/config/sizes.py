"""The sizes of images and of datasets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from localformer.config.schema import DatasetConfig, ValidationData

Size = int | Sequence[int]  # one side, for a square, or (height, width)
UNCROPPED_SIDE = 336


class Counts(NamedTuple):
    train: int
    val: int
    classes: int


# The standard image counts. Scores on a copy with other counts are not comparable.
DATASET_SIZES = {
    "imagenet": Counts(1_281_167, 50_000, 1000),
    "imagenet100": Counts(126_689, 5_000, 100),
    "ade20k": Counts(20_210, 2_000, 150),
    "cifar10": Counts(50_000, 10_000, 10),
    "cifar10_folder": Counts(50_000, 10_000, 10),
    "cifar100": Counts(50_000, 10_000, 100),
    "digits": Counts(1_437, 360, 10),
    "digit_scenes": Counts(512, 33, 11),
}


def shortfall(dataset: DatasetConfig | ValidationData, data: Mapping[str, Any]) -> str | None:
    """A warning if the image counts in `data` differ from the standard counts of `dataset`, else None."""
    if (whole := DATASET_SIZES.get(str(dataset.name))) is None or getattr(dataset, "subset_classes", None):
        return None
    if getattr(dataset, "holdout", 0):
        counts = {"training": (data["train"] + data["val"], whole.train)}
    else:
        train = data.get("train", whole.train)
        counts = {"training": (train, whole.train), "validation": (data["val"], whole.val)}
    wrong = [
        f"{found:,} {split} images of {known:,}" for split, (found, known) in counts.items() if found != known
    ]
    return f"Not the whole of {dataset.name}: {' and '.join(wrong)}." if wrong else None


def image_shape(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def evaluation_crop(size: Size, usual: float) -> float:
    """The share of an image that is scored at this size. Large images are not cropped, as in timm."""
    return 1.0 if min(image_shape(size)) >= UNCROPPED_SIDE else usual


def as_setting(size: Size) -> int | list[int]:
    """The one spelling of a size that settings and checkpoints hold."""
    height, width = image_shape(size)
    return height if height == width else [height, width]


def size_label(size: Size) -> str:
    return "{}x{}".format(*image_shape(size))
