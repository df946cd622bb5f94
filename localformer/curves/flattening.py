"""Flattening a grid along a curve, and folding it back (Appendix B).

Under `torch.compile` an order comes from an operator. There, a curve's Python and the checks of values are opaque
to the compiler, even when the sizes are symbolic.
"""

from collections.abc import Sequence
from math import prod
from typing import SupportsInt, TypeAlias, TypeGuard

import torch
from torch import Tensor

from .errors import UserError
from .operators import as_operator, eager_without_operators, needs_operator
from .orders import (
    Array,
    Numbers,
    as_permutation,
    as_tensor,
    cached_order,
    inverted,
    is_array,
    is_integer,
    size_text,
)

NameOrOrder: TypeAlias = "str | Numbers"
Sides = tuple[int, ...]  # (H, W) or (D, H, W)


@eager_without_operators
def order(curve: str, *size: int, inverse: bool = False) -> Tensor:
    """The raster indices of a grid's cells along `curve`, as int64 [N]. With `inverse`, each cell's index on it.

    `size` is (height, width) or (depth, height, width).
    """
    return lookup(curve, _sides(size), inverse, torch.device("cpu")).clone()


def indices(curve: str, height: int, width: int, inverse: bool, device: torch.device) -> Tensor:
    """`order` of an image, on `device`."""
    return lookup(curve, (height, width), inverse, device).clone()


@eager_without_operators
def flatten(x: Array, curve: NameOrOrder, dims: Sequence[int] = (-2, -1)) -> Array:
    """Replace two or three axes by one, along the curve: [..., H, W] -> [..., H * W] by default.

    `curve` is a name, or an order of one's own. `dims` are the axes of (height, width) or of (depth, height,
    width). The sequence takes the place of the leftmost, so (1, 2) turns [B, H, W, C] into [B, H * W, C].

    An order of shape [B, N] gives each image its own, where B is the first axis. On a GPU it is checked there, so
    the host does not wait.

    A list of K names gives K sequences, on a new axis after the batch: [B, C, H, W] -> [B, K, C, H * W].
    """
    shape = _shape(x)
    if not isinstance(dims, Sequence) or len(dims) not in (2, 3):
        raise UserError(f"dims names two or three axes, such as (1, 2) for [B, H, W, C], not {dims}.")
    if len(shape) < 2:
        raise UserError(f"flatten needs a tensor of shape [..., H, W], not {list(shape)}.")
    axes = _axes(dims, len(shape))
    first, size = min(axes), tuple(shape[axis] for axis in axes)
    if _is_several(curve):
        if first == 0:
            raise UserError(
                f"Several curves need a batch axis before the grid, and the shape is {list(shape)}."
            )
        return _stacked([flatten(x, name, dims) for name in curve])
    after = [shape[axis] for axis in range(first, len(shape)) if axis not in axes]
    rows = _reordered(_permuted(x, _gathering(axes, len(shape))), curve, size, False, shape[:first], after)
    return rows.reshape(*shape[:first], prod(size), *after)


@eager_without_operators
def fold(sequence: Array, size: Sequence[int], curve: NameOrOrder, dim: int | Sequence[int] = -1) -> Array:
    """The inverse of `flatten`: the axis `dim` becomes the axes of `size`, (H, W) or (D, H, W).

    `dim` may also be the `dims` that `flatten` was given, which puts back axes that were apart or swapped.
    With a list of K names, [B, K, C, H * W] -> [B, K, C, H, W], and `dim` does not count the axis of K.
    """
    shape, sides = _shape(sequence), _sides(size)
    if _is_several(curve):
        if len(shape) < 3 or shape[1] != len(curve):
            raise UserError(f"{len(curve)} curves need a shape of [B, {len(curve)}, ...], not {list(shape)}.")
        return _stacked([fold(sequence[:, index], size, name, dim) for index, name in enumerate(curve)])
    ndim = len(shape) + len(sides) - 1
    if isinstance(dim, Sequence):
        if len(dim) != len(sides):
            raise UserError(f"dim is one axis, or one for each side of {size_text(sides)}, not {dim}.")
        axes = _axes(dim, ndim)
    else:
        (start,) = _axes([dim], len(shape))
        axes = [start + step for step in range(len(sides))]
    first = min(axes)
    if shape[first] != prod(sides):
        which = "a last axis" if first == len(shape) - 1 else f"an axis {first}"
        raise UserError(
            f"Folding to {size_text(sides)} needs {which} of {prod(sides)}, but the shape is {list(shape)}. "
            "Correct the size, or give the sequence's axis as dim."
        )
    before, after = shape[:first], shape[first + 1 :]
    grid = _reordered(sequence, curve, sides, True, before, after).reshape(*before, *sides, *after)
    gathering = _gathering(axes, ndim)
    return _permuted(grid, [gathering.index(axis) for axis in range(ndim)])


def _is_several(curve: NameOrOrder) -> TypeGuard[Sequence[str]]:
    """Whether it is a list of names. A list of numbers is one order."""
    return (
        isinstance(curve, (list, tuple)) and len(curve) > 0 and all(isinstance(name, str) for name in curve)
    )


def _stacked(parts: list[Array]) -> Array:
    if isinstance(parts[0], Tensor):
        return torch.stack(parts, 1)
    import numpy as np  # the parts are its arrays. The curves need only torch otherwise

    return np.stack(parts, 1)


def _reordered(
    x: Array, curve: NameOrOrder, size: Sides, inverse: bool, before: Sequence[int], after: Sequence[int]
) -> Array:
    """[*before, cells, *after] -> [prod(before), N, prod(after)]. `index_select` is fastest in that form."""
    if _is_for_each_image(curve):
        return _each_reordered(x, curve, size, inverse, before, after)
    rows = x.reshape(prod(before), prod(size), prod(after))
    if isinstance(rows, Tensor):
        return rows.index_select(1, lookup(curve, size, inverse, rows.device))
    return rows.take(lookup(curve, size, inverse, torch.device("cpu")).numpy(), axis=1)


def _is_for_each_image(curve: object) -> bool:
    if isinstance(curve, (list, tuple)):
        return len(curve) > 0 and isinstance(curve[0], (list, tuple))
    return (isinstance(curve, Tensor) or is_array(curve)) and curve.ndim == 2


def _each_reordered(
    x: Array, given: object, size: Sides, inverse: bool, before: Sequence[int], after: Sequence[int]
) -> Array:
    """[B, ..., cells, *after] -> [B, M, N, prod(after)], by an order for each image."""
    orders, count = as_tensor(given, "An order"), prod(size)
    if not before or orders.shape != (before[0], count) or not is_integer(orders):
        for_each = f"[{before[0]}, {count}] with an order for each image" if before else ""
        raise UserError(
            f"An order must be integers of shape [{count}]{for_each and f', or {for_each}'}, but its shape is "
            f"{list(orders.shape)} and its dtype is {orders.dtype}."
        )
    cells, inverses = orders.long().sort()
    is_valid = (cells == torch.arange(count, device=cells.device)).all(1)
    if not orders.is_cpu or needs_operator():
        torch._assert_async(is_valid.all(), "Each image's order must hold each raster index once.")
    elif not is_valid.all():
        image = int(is_valid.int().argmin())
        as_permutation(orders[image], size, f"The order of image {image}")
    rows = x.reshape(before[0], prod(before[1:]), count, prod(after))
    index = (inverses if inverse else orders.long())[:, None, :, None]
    if isinstance(rows, Tensor):
        return rows.gather(2, index.to(rows.device, non_blocking=index.is_cpu).expand(rows.shape))
    import numpy as np

    return np.take_along_axis(rows, index.cpu().numpy(), axis=2)


def _shape(x: object) -> tuple[int, ...]:
    if isinstance(x, Tensor) or is_array(x):
        return tuple(x.shape)
    raise UserError(f"Give a tensor or a NumPy array, not a {type(x).__name__}.")


def _sides(size: Sequence[int]) -> Sides:
    if not hasattr(size, "__len__") or len(size) not in (2, 3):
        raise UserError(f"A grid's size is two or three numbers, such as 14, 14 or 8, 14, 14, not {size}.")
    return tuple(size)


def _axes(dims: Sequence[int], ndim: int) -> list[int]:
    """The axes, counted from the left."""
    axes = [int(dim) % ndim for dim in dims if hasattr(dim, "__index__") and -ndim <= dim < ndim]
    if len(set(axes)) != len(dims):
        raise UserError(
            f"With {ndim} axes, give different ones from {-ndim} to {ndim - 1}, not {tuple(dims)}."
        )
    return axes


def _gathering(axes: list[int], ndim: int) -> list[int]:
    """The permutation of all axes that lines these up, at the place of the leftmost."""
    return [*range(min(axes)), *axes, *(axis for axis in range(min(axes), ndim) if axis not in axes)]


def _permuted(x: Array, axes: list[int]) -> Array:
    if axes == sorted(axes):
        return x
    return x.permute(axes) if isinstance(x, Tensor) else x.transpose(axes)


def lookup(curve: NameOrOrder, size: Sides, inverse: bool, device: torch.device) -> Tensor:
    """The order for a name or for a user's own indices. It may be shared, so it must not be changed."""
    if needs_operator():
        if isinstance(curve, str):
            return _indices(curve, size[-2], size[-1], inverse, device, size[0] if len(size) == 3 else None)
        return _own_indices(torch.as_tensor(curve), size, inverse).to(device)
    if isinstance(curve, str):
        return cached_order(curve, _whole(size), inverse, device)
    if curve is None or callable(curve):
        raise UserError(f"A curve is a name such as 'hilbert', or an order of your own, not {curve!r}.")
    order = as_permutation(curve, _whole(size))
    return (inverted(order) if inverse else order).to(device)


def _whole(size: Sequence[SupportsInt]) -> Sides:
    """As plain integers, which NumPy's are not, nor the sizes that `torch.jit.trace` records."""
    try:
        if (whole := tuple(map(int, size))) == tuple(size):
            return whole
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"A grid's sides are whole numbers, not {tuple(size)}.")


def _named(
    curve: str, height: int, width: int, inverse: bool, device: torch.device, depth: int | None = None
) -> Tensor:
    size = (height, width) if depth is None else (depth, height, width)
    return cached_order(curve, size, inverse, device).clone()


def _fake_named(
    curve: str, height: int, width: int, inverse: bool, device: torch.device, depth: int | None = None
) -> Tensor:
    return torch.empty(height * width * (1 if depth is None else depth), dtype=torch.int64, device=device)


def _own(order: Tensor, size: Sequence[int], inverse: bool) -> Tensor:
    order = as_permutation(order, size)
    return inverted(order) if inverse else order.clone()


def _fake_own(order: Tensor, size: Sequence[int], inverse: bool) -> Tensor:
    return order.new_empty(prod(size), dtype=torch.int64)


_indices = as_operator(
    "indices",
    "str curve, SymInt height, SymInt width, bool inverse, Device device, SymInt? depth=None",
    _named,
    _fake_named,
)
_own_indices = as_operator("own_indices", "Tensor order, SymInt[] size, bool inverse", _own, _fake_own)
