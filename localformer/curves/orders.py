"""The curves by name, and the checked order that a name gives on a grid.

A curve maps a grid's sides to int64 [N]: its raster indices, in the curve's order. Those that take `*size` serve
both (height, width) and (depth, height, width). Trained weights depend on the built-in ones, so none may change.
"""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar, cast

import torch
from torch import Tensor

from .blocks import Rule, morton_parts, peano_parts, trace
from .errors import UserError, suggest
from .generators import own_generators
from .hilbert import hilbert3d_parts, hilbert_parts
from .names import (
    BUILT_IN,
    IDENTITY,
    SHUFFLE,
    SHUFFLED_ROWS,
    SYMMETRIES,
    in_turn,
    is_provided,
    renamed,
    shuffle_seed,
    split_name,
    window_side,
)

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.typing import ArrayLike

MAX_CELLS = 2**28  # 16384 x 16384, whose indices alone take 2 GiB

Numbers: TypeAlias = "Tensor | ArrayLike"  # a tensor, a NumPy array or a list
Array = TypeVar("Array", Tensor, "ndarray")
Curve = TypeVar("Curve", bound=Callable[..., Numbers])
CURVES: dict[str, Callable[..., Numbers]] = {}
# Callbacks for every order that enters the cache. A run uses them to record the orders that it reads.
LISTENERS: list[Callable[[str, tuple[int, ...], Tensor], None]] = []


def curve(function: Curve) -> Curve:
    """Register a function of (height, width) as a curve, under the function's name.

    It returns each raster index once, as a tensor, a NumPy array or a list. A function of `*size` also serves
    three dimensions. Registering a name of your own again replaces that curve. A curve must give one order for
    each grid, so the global random generators start from a fixed seed while it runs.
    """
    name = getattr(function, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise UserError("A curve takes its function's name. Write `@curve` above `def NAME(height, width)`.")
    if name in BUILT_IN and function.__module__ != __name__:
        raise UserError(f"{name!r} is a built-in curve. Give your function another name.")
    if (base := split_name(name).base) != name:
        raise UserError(f"{name!r} already means a variant of {base!r}. Give your function another suffix.")
    CURVES[name] = function
    cached_order.cache_clear()
    return function


@lru_cache(maxsize=64)
def cached_order(name: str, size: tuple[int, ...], inverse: bool, device: torch.device) -> Tensor:
    """Shared between callers, so it must never be changed or handed to a user."""
    if min(size) < 1 or prod(size) > MAX_CELLS:
        raise UserError(f"A grid needs between 1 and {MAX_CELLS:,} cells, not {size_text(size)}.")
    # A tensor made in inference mode could not serve a later backward pass.
    with torch.device("cpu"), torch.inference_mode(False):
        order = compute_order(name, size)
        for listener in LISTENERS:
            listener(name, size, order)
        return (inverted(order) if inverse else order).to(device)


def is_known(curves: str) -> bool:
    bases = [split_name(name).base for name in in_turn(curves)]
    return all(base in CURVES or is_provided(base) for base in bases)


def of_seed(curves: str, seed: int) -> str:
    """Replace `shuffle` by `shuffleSEED`, unless the user has registered a curve named `shuffle`."""
    return curves if SHUFFLE in CURVES else renamed(curves, SHUFFLE, f"{SHUFFLE}{seed}")


def check_curve(name: str) -> None:
    """Refuse a name that is not one known curve. The curve is not called, since it may not take every grid."""
    base = split_name(name).base
    if len(several := in_turn(name)) > 1:
        raise UserError(
            f"{name} is {len(several)} curves, and this reads one order. Give one, such as {several[0]}. Only a "
            "scan and attention in windows take several in turn, and flatten and fold take them as a list."
        )
    if not is_known(base):
        names = dict.fromkeys([*CURVES, SHUFFLED_ROWS, "local2", "local7"])
        raise UserError(
            f"{SHUFFLE} follows a run's seed. Outside training, add the seed to its name, as in {SHUFFLE}0."
            if base == SHUFFLE
            else f"There is no curve {name!r}.{suggest(base, names)} The curves: {', '.join(names)}. A name may "
            f"end in _{', _'.join(SYMMETRIES)} and _reversed."
        )


def compute_order(name: str, size: tuple[int, ...]) -> Tensor:
    check_curve(name)
    base, symmetry, backwards = split_name(name)
    if symmetry == IDENTITY:
        order = _base_order(base, size)
    else:
        # The curve runs over a grid of raster indices that has undergone the opposite symmetry.
        transpose, flip_rows, flip_columns = symmetry
        grid = torch.arange(prod(size)).view(size)
        grid = grid.flip([axis for axis, flip in ((-2, flip_rows), (-1, flip_columns)) if flip])
        grid = grid.mT if transpose else grid
        order = grid.flatten()[_base_order(base, tuple(int(side) for side in grid.shape))]
    return order.flip(0) if backwards else order


def _base_order(name: str, size: tuple[int, ...]) -> Tensor:
    if name not in CURVES:
        if side := window_side(name):
            return _in_windows(size, side)
        if name == SHUFFLED_ROWS:
            return _shuffled_rows(size)
        return _shuffled(size, f"seed {shuffle_seed(name)}: ")
    if not _takes(CURVES[name], len(size)):
        others = ", ".join(other for other, function in CURVES.items() if _takes(function, len(size)))
        raise UserError(f"The curve {name!r} has no order in {len(size)} dimensions. Use one of {others}.")
    if name in BUILT_IN:
        return cast(Tensor, CURVES[name](*size))
    first, second = (_users_order(name, size) for _ in range(2))
    if not torch.equal(first, second):
        raise UserError(
            f"The curve {name!r} gives another order each time it is called, so fold could not undo flatten. "
            "Give its random generator a fixed seed inside the function."
        )
    return first


def _users_order(name: str, size: tuple[int, ...]) -> Tensor:
    """A curve that draws from a global generator, as `torch.randperm` does, gets the same numbers in every process."""
    with own_generators(seed=0):
        return as_permutation(CURVES[name](*size), size, f"The curve {name!r}").to("cpu", copy=True)


def _takes(function: Callable[..., Numbers], sides: int) -> bool:
    """Whether it takes that many sides. A third parameter with a default is a setting, not a side."""
    signature = inspect.signature(function)
    try:
        filled = signature.bind(*[1] * sides).arguments
    except TypeError:
        return False
    return sides == 2 or signature.parameters[list(filled)[-1]].default is inspect.Parameter.empty


@curve
def zigzag(*size: int) -> Tensor:
    """Row by row, left to right: the paper's name for raster order (Eq. 4)."""
    return torch.arange(prod(size))


@curve
def hilbert(*size: int) -> Tensor:
    """Eq. 2, from the top left to the top right, extended to any grid as in Appendix E, and to any box."""
    if len(size) == 3 and 1 in size:  # a box one cell thick is an image
        size = size[: size.index(1)] + size[size.index(1) + 1 :]
    rule, axes = hilbert_rule(size)
    return trace(rule, size, axes)


def hilbert_rule(size: tuple[int, ...]) -> tuple[Rule, tuple[int, ...]]:
    """The rule for a grid, and the axes of its first block: an image's width first, or a box's longest side."""
    if len(size) == 2:
        return hilbert_parts, (1, 0)
    return hilbert3d_parts, tuple(sorted((2, 1, 0), key=lambda axis: -size[axis]))


@curve
def morton(*size: int) -> Tensor:
    """Z-order (Eq. 5): cells sorted by the interleaved bits of their coordinates."""
    return trace(morton_parts, size, range(len(size)))


@curve
def snake(*size: int) -> Tensor:
    """Row by row, with every second row read backwards, and in a box every second frame too."""
    cells = torch.arange(prod(size)).view(-1, *size[-2:])
    cells[:, 1::2] = cells[:, 1::2].flip(2)
    frames = cells.flatten(1)
    frames[1::2] = frames[1::2].flip(1)
    return frames.flatten()


@curve
def random(*size: int) -> Tensor:
    """A fixed shuffle: the control that has no locality."""
    return _shuffled(size, "")


def _shuffled_rows(size: tuple[int, ...]) -> Tensor:
    """Whole rows, each from left to right, in a fixed random order: straight, but with no locality between rows."""
    return torch.arange(prod(size)).view(-1, size[-1])[_shuffled((*size[:-1], 1), "rows of ")].flatten()


def _in_windows(size: tuple[int, ...], side: int) -> Tensor:
    """Windows in raster order, and each window's cells in raster order. A window at an edge may be smaller."""
    window = torch.zeros((), dtype=torch.int64)
    for length in size:
        window = window[..., None] * length + torch.arange(length) // min(side, length)
    return window.flatten().argsort(stable=True)


def _shuffled(size: tuple[int, ...], salt: str) -> Tensor:
    """From a standard hash, because no library promises to keep the stream of its random generator."""
    if size[:-2] == (1,):  # one frame has its image's order, as under every other curve
        size = size[1:]
    keys = hashlib.shake_128((salt + size_text(size)).encode()).digest(8 * prod(size))
    return torch.frombuffer(bytearray(keys), dtype=torch.int64).argsort(stable=True)


@curve
def column(height: int, width: int) -> Tensor:
    """Column by column, top to bottom."""
    return (torch.arange(width)[:, None] + torch.arange(height) * width).flatten()


@curve
def spiral(height: int, width: int) -> Tensor:
    """Clockwise, from the top left inwards."""
    leg = torch.arange(min(2 * height - 1, 2 * width))  # right, down, left, up, and round again
    lengths = torch.where(leg % 2 == 0, width, height - 1) - leg // 2
    steps = torch.tensor([1, width, -1, -width])[leg % 4]
    return steps.repeat_interleave(lengths).cumsum(0) - 1


@curve
def diagonal(height: int, width: int) -> Tensor:
    """The cells by row + column, from the top left. Each such diagonal is read from its top end."""
    total = torch.arange(height + width - 1)
    top = (total - width + 1).clamp(min=0)
    lengths = total.clamp(max=height - 1) - top + 1
    # Along a diagonal the raster index is total + row * (width - 1), and the row grows with the place.
    first_place = lengths.cumsum(0) - lengths
    offsets = total + (top - first_place) * (width - 1)
    return offsets.repeat_interleave(lengths) + torch.arange(height * width) * (width - 1)


@curve
def peano(height: int, width: int) -> Tensor:
    """Peano's curve of 3x3 serpentines, from the top left downwards, extended to any grid in unit steps."""
    return trace(peano_parts, (height, width), (0, 1))


def size_text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def is_array(x: object) -> TypeGuard["ndarray"]:
    """Whether it is a NumPy array, asked without importing NumPy."""
    return not isinstance(x, Tensor) and hasattr(x, "__array_interface__") and hasattr(x, "take")


def as_tensor(values: object, subject: str) -> Tensor:
    """A tensor as it is, or the numbers of a list or of a NumPy array."""
    if isinstance(values, Tensor):
        return values
    # torch takes no negative strides or foreign byte order, and warns of read-only arrays.
    if is_array(values):
        is_unsigned = values.dtype.kind == "u"  # which torch before 2.3 does not take either
        values = values.astype("int64" if is_unsigned else values.dtype.newbyteorder("="), order="C")
    try:
        return torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{subject} must give numbers in a tensor, an array or a list: {error}") from None


def is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def as_permutation(values: Numbers, size: Sequence[int], subject: str = "An order") -> Tensor:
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
    """Each cell's index in the order."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
