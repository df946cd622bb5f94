"""The sizes of images and of datasets."""

from collections.abc import Sequence

Size = int | Sequence[int]  # one side, for a square, or (height, width)
# Training and validation images. Scores on a folder of another size are not that dataset's.
DATASET_SIZES = {
    "imagenet": (1_281_167, 50_000),
    "ade20k": (20_210, 2_000),
    **dict.fromkeys(("cifar10", "cifar100", "cifar10_folder"), (50_000, 10_000)),
}


def image_shape(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def as_setting(size: Size) -> int | list[int]:
    """The one spelling of a size that settings and checkpoints hold."""
    height, width = image_shape(size)
    return height if height == width else [height, width]


def size_label(size: Size) -> str:
    return "{}x{}".format(*image_shape(size))
