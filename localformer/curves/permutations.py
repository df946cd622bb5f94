"""Checking and inverting an order."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from localformer.errors import UserError


def size_text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def is_array(x: Any) -> bool:
    """Whether it is a NumPy array, asked without importing NumPy."""
    return not isinstance(x, Tensor) and hasattr(x, "__array_interface__") and hasattr(x, "take")


def as_tensor(values: Any, subject: str) -> Tensor:
    """A tensor as it is, or the numbers of a list or of a NumPy array."""
    if isinstance(values, Tensor):
        return values
    if is_array(
        values
    ):  # torch takes no negative strides or foreign byte order, and warns of read-only arrays
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    try:
        return torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{subject} must give numbers in a tensor, an array or a list: {error}") from None


def is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def as_permutation(values: Any, size: Sequence[int], subject: str = "An order") -> Tensor:
    """`values` as int64 [N], if they hold each raster index of the grid exactly once."""
    order, count = as_tensor(values, subject), prod(size)
    if order.shape != (count,) or min(size) < 1:
        fault = f"its shape is {list(order.shape)}"
    elif not is_integer(order):
        fault = f"its dtype is {order.dtype}"
    else:
        order = order.long()
        # With one entry for each cell, an entry that is repeated or out of range leaves a cell out.
        counts = (order.clamp(-1, count) + 1).bincount(minlength=count + 2)[1:-1]
        if counts.all():
            return order
        fault = f"it misses {int(counts.argmin())}"
        if counts.max() > 1:
            fault += f" and repeats {int(counts.argmax())}"
    raise UserError(
        f"{subject} must give a {size_text(size)} grid a flat list of the integers 0 to {count - 1}, "
        f"each once, but {fault}."
    )


def inverted(order: Tensor) -> Tensor:
    """Each cell's place in the order."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
