"""An image size is one side, for a square, or [height, width]."""

from collections.abc import Sequence

Size = int | Sequence[int]


def image_shape(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def as_setting(size: Size) -> int | list[int]:
    """The one spelling of a size that settings and checkpoints hold."""
    height, width = image_shape(size)
    return height if height == width else [height, width]


def size_label(size: Size) -> str:
    return "{}x{}".format(*image_shape(size))
