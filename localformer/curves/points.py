"""Sorting points along a curve, by the index of each one's cell, without making the whole order.

The grid's sides are powers of two, so each cut of a block reads one bit from each coordinate that it halves.
Those bits and the block's frame decide which part holds the cell, and that part's frame. Tables hold this for
several cuts at once. They are made from the rules that `order` uses, so the two agree.
"""

from functools import cache, lru_cache
from itertools import permutations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import Block, Part, Rule, morton_parts
from .errors import UserError
from .names import split_name
from .operators import as_operator, eager_without_operators, needs_operator
from .orders import Array, as_tensor, hilbert_rule, is_array, is_integer

REAL_BITS = {2: 24, 3: 16}  # real points fall into 2^bits cells along their cloud's longest side
INDEX_BITS = 63  # of an int64
CHUNK = 2**17  # points at a time on a CPU, so that the intermediate tensors stay in its cache
FOLD = 64  # points in a row, when their bounds are taken


@eager_without_operators
def order_points(coordinates: Array, curve: str = "hilbert", batch: object = None) -> Array:
    """The indices that sort points along `hilbert` or `morton`: int64 [N], on the device of `coordinates`.

    `coordinates` is [N, 2] of (row, column) or [N, 3] of (depth, row, column). Whole numbers are cells of
    the smallest grid around them whose sides are powers of two, and sort as `order` lists those cells. Other
    points are first put into small square cells. Points in one cell keep their order.

    `batch` is an integer [N] that says which cloud each point is in. The clouds come in rising order, and each
    is sorted as it would be alone.
    """
    if not isinstance(curve, str) or split_name(curve).base not in ("hilbert", "morton"):
        raise UserError(f"Points are sorted along 'hilbert' or 'morton', not {curve!r}.")
    if not isinstance(coordinates, Tensor) and not is_array(coordinates):
        raise UserError(f"Give the points as a tensor or a NumPy array, not a {type(coordinates).__name__}.")
    points = as_tensor(coordinates, "The coordinates").detach()
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise UserError(
            f"Points need the shape [N, 2] or [N, 3], not {list(points.shape)}. For several clouds, "
            "concatenate them and give each point's cloud as batch."
        )
    if not (is_integer(points) or points.is_floating_point()):
        raise UserError(f"Coordinates are integer or real, not {points.dtype}.")
    if batch is not None:
        batch = as_tensor(batch, "The batch index").to(points.device)
        if batch.shape != points.shape[:1] or (batch.numel() > 0 and not is_integer(batch)):
            raise UserError(
                f"batch needs one integer for each of the {len(points)} points, not {batch.dtype} of shape "
                f"{list(batch.shape)}."
            )
    sort = _operator if needs_operator() else _sorted
    order = sort(points, curve, batch)
    return order if isinstance(coordinates, Tensor) else order.numpy()


def _sorted(points: Tensor, curve: str, batch: Tensor | None) -> Tensor:
    if len(points) == 0:
        return points.new_empty(0, dtype=torch.int64)
    points = _converted(points)
    keys = points.new_empty(len(points), dtype=torch.int64)
    if batch is None:
        low, scale, bits = _grids(*_bounds(points))
        sides = bits[:, 0].tolist()
        for rows in _chunks(points):
            keys[rows] = _keys(curve, _cells(points[rows], low, scale), sides)
        return _argsort(keys, sum(sides))

    cloud, clouds = _numbered(batch.long())
    low, scale, bits = _grids(*_bounds_by_cloud(points, cloud, clouds))
    grids, grid_of_cloud = bits.unique(dim=1, return_inverse=True)
    for rows in _chunks(points):
        own = cloud[rows]
        cells, grid = _cells(points[rows], low[:, own], scale[own]), grid_of_cloud[own]
        for number in grid.bincount().nonzero()[:, 0].tolist():  # clouds with one grid are served together
            members = (grid == number).nonzero()[:, 0]
            their_cells = [x.index_select(0, members) for x in cells]
            keys[rows][members] = _keys(curve, their_cells, grids[:, number].tolist())
    order = _argsort(keys, int(bits.sum(0).max()))
    return order[_argsort(cloud[order], clouds.bit_length())]


def _fake_sorted(points: Tensor, curve: str, batch: Tensor | None) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


_operator = as_operator("order_points", "Tensor points, str curve, Tensor? batch", _sorted, _fake_sorted)


def _converted(points: Tensor) -> Tensor:
    """In the fastest dtype that holds the coordinates' differences."""
    if points.is_floating_point():
        return points.to(torch.promote_types(points.dtype, torch.float32))
    points = points if points.dtype == torch.int32 else points.long()
    least, greatest = points.aminmax()
    return points.int() if least >= -(2**30) and greatest < 2**30 else points.long()


def _numbered(batch: Tensor) -> tuple[Tensor, int]:
    """Each point's cloud, numbered from 0 without gaps, and the number of clouds."""
    runs, run_of_point = batch.unique_consecutive(return_inverse=True)  # usually few, which spares a sort
    clouds, cloud_of_run = runs.unique(return_inverse=True)
    return cloud_of_run[run_of_point], len(clouds)


def _chunks(points: Tensor) -> list[slice]:
    step = CHUNK if points.device.type == "cpu" else len(points)
    return [slice(start, start + step) for start in range(0, len(points), step)]


def _bounds(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The least and the greatest coordinates [D, 1], and whether all are whole numbers [1]."""
    lows, highs, whole = [], [], True
    for rows in _chunks(points):
        chunk = points[rows]
        whole = whole and not (chunk.is_floating_point() and chunk.frac().any())
        if folded := len(chunk) // FOLD * FOLD:  # torch is slow to reduce rows of two or three
            wide = chunk[:folded].reshape(folded // FOLD, -1)
            extremes = torch.cat([wide.amin(0), wide.amax(0)]).view(2 * FOLD, -1)
            chunk = torch.cat([extremes, chunk[folded:]])
        lows.append(chunk.amin(0))
        highs.append(chunk.amax(0))
    low, high = torch.stack(lows).amin(0)[:, None], torch.stack(highs).amax(0)[:, None]
    return low, high, low.new_full((1,), whole, dtype=torch.bool)


def _bounds_by_cloud(points: Tensor, cloud: Tensor, clouds: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `_bounds`, with a column for each cloud."""

    def reduced(how: str, columns: Tensor) -> Tensor:
        empty = columns.new_empty(clouds)
        return torch.stack([empty.scatter_reduce(0, cloud, x, how, include_self=False) for x in columns.T])

    low, high = reduced("amin", points), reduced("amax", points)
    if not points.is_floating_point():
        return low, high, low.new_ones(clouds, dtype=torch.bool)
    return low, high, (reduced("amax", points.frac().abs_()) == 0).all(0)


def _grids(low: Tensor, high: Tensor, whole: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each cloud's grid: its corner [D, clouds], its cells per unit [clouds], and its sides' bits [D, clouds]."""
    extent, scale = high - low, torch.ones_like(low[0])
    if extent.is_floating_point():
        if not extent.isfinite().all():
            raise UserError(
                "Some coordinates are NaN, infinite, or too large to subtract. Drop those points, as in "
                "`points[points.isfinite().all(1)]`."
            )
        side = 2 ** REAL_BITS[len(low)] * (1 - 2**-20)  # a little less, to keep the farthest point inside
        finest = (side / extent.amax(0)).clamp(max=torch.finfo(extent.dtype).max)
        scale = torch.where(whole & (extent.amax(0) < 2 ** (INDEX_BITS // len(low))), scale, finest)
    powers = 1 << torch.arange(INDEX_BITS, device=low.device)
    bits = torch.bucketize((extent * scale).long(), powers, right=True)
    if (extent < 0).any() or bits.sum(0).max() > INDEX_BITS:  # below 0, the difference has overflowed
        raise UserError(
            f"The grid around these integer points has more than 2^{INDEX_BITS} cells. Divide the coordinates "
            "by a cell size, or give them as real numbers."
        )
    return low, scale, bits


def _cells(points: Tensor, low: Tensor, scale: Tensor) -> list[Tensor]:
    """Each point's cell, as an integer [N] for each axis."""
    offsets = (x - least for x, least in zip(points.T, low, strict=True))
    return [x.mul_(scale).int() if x.is_floating_point() else x for x in offsets]


def _keys(curve: str, cells: list[Tensor], bits: list[int]) -> Tensor:
    """Each cell's index under a full name, such as `hilbert_rot90_reversed`. It overwrites `cells`."""
    base, (transpose, flip_rows, flip_columns), backwards = split_name(curve)
    for axis, flip in ((-2, flip_rows), (-1, flip_columns)):
        if flip:
            cells[axis] ^= 2 ** bits[axis] - 1
    if transpose:
        swapped = [*range(len(bits) - 2), -1, -2]
        cells, bits = [cells[axis] for axis in swapped], [bits[axis] for axis in swapped]
    keys = curve_indices(base, cells, bits)
    return 2 ** sum(bits) - 1 - keys if backwards else keys


def _argsort(keys: Tensor, bits: int) -> Tensor:
    """Stable. int32 sorts over twice as fast as int64, so the top 31 bits go first, and the rest settle ties."""
    top, order = (keys >> bits - 31 if bits > 31 else keys).int().sort(stable=True)
    if bits > 31:
        same = F.pad(top[1:] == top[:-1], (1, 1))
        tied = (same[1:] | same[:-1]).nonzero()[:, 0]
        members = order.index_select(0, tied)
        order[tied] = members.index_select(0, keys.index_select(0, members).argsort(stable=True))
    return order


TABLE_BITS = 12  # read by one look-up: 6 of each coordinate in 2-D, and 4 in 3-D

Frame = tuple[tuple[int, ...], tuple[int, ...]]  # a block's axes and signs in the grid
# The parts of a block, with 0 or 1 as the entry on each axis, for the half that it is in.
Cut = tuple[Part, ...]


def curve_indices(curve: str, cells: list[Tensor], bits: list[int]) -> Tensor:
    """int64 [N]: each cell's index on the grid whose sides are 2^bits. `cells` has an integer [N] for each axis."""
    used = [axis for axis, count in enumerate(bits) if count > 0]
    if len(used) < 2:
        return cells[used[0] if used else 0].long()
    cells, bits = [cells[axis] for axis in used], [bits[axis] for axis in used]
    if curve == "hilbert" and len(bits) == 2 and bits[0] > bits[1]:
        return _tall_hilbert(cells[0].long(), cells[1].long(), *bits)
    return _looked_up(curve, [x.int() for x in cells] if max(bits) < 32 else cells, tuple(bits))


def _looked_up(curve: str, cells: list[Tensor], bits: tuple[int, ...]) -> Tensor:
    """Memory traffic sets the time here, so the work is in place and in int32."""
    levels = TABLE_BITS // len(bits)
    start, steps = _steps(curve, bits, cells[0].device)
    index = torch.full_like(cells[0], start << TABLE_BITS, dtype=torch.int32)
    digits, place = torch.empty_like(cells[0]), None
    for pair in (steps[i : i + 2] for i in range(0, len(steps), 2)):  # two parts' numbers fit in an int32
        numbers = None
        for shift, table, width in pair:
            for axis, x in enumerate(cells):
                x = torch.bitwise_right_shift(x, shift, out=digits) if shift else x
                if bits[axis] > shift + levels:
                    x = torch.bitwise_and(x, 2**levels - 1, out=digits)
                index.add_(x, alpha=1 << levels * axis)
            entry = table.index_select(0, index)
            torch.bitwise_and(entry, -1 << TABLE_BITS, out=index)  # the next frame
            numbers = _appended(numbers, entry.sub_(index), width)
        assert numbers is not None
        place = _appended(place, numbers.long(), sum(width for _, _, width in pair))
    assert place is not None
    return place


def _appended(high: Tensor | None, low: Tensor, width: int) -> Tensor:
    """The bits of `high`, then the `width` bits of `low`, which it overwrites."""
    return low if high is None else low.add_(high, alpha=2**width)


@lru_cache(maxsize=64)
def _steps(
    curve: str, bits: tuple[int, ...], device: torch.device
) -> tuple[int, list[tuple[int, Tensor, int]]]:
    """The first frame, and for each look-up its coordinates' shift, its table, and the bits that it gives."""
    ndim, size = len(bits), tuple(2**count for count in bits)
    rule, axes = hilbert_rule(size) if curve == "hilbert" else (morton_parts, tuple(range(ndim)))
    cuts = _cuts(rule, tuple(size[axis] for axis in axes))[::-1]  # cuts[i] reads bit i
    steps, levels = [], TABLE_BITS // ndim
    for shift in reversed(range(0, len(cuts), levels)):
        group = tuple(cuts[shift : shift + levels])
        steps.append((shift, _table(group, ndim, device), sum(len(cut).bit_length() - 1 for cut in group)))
    return _frames(ndim)[axes, (1,) * ndim], steps


def _cuts(rule: Rule, block: Block) -> list[Cut]:
    """From the whole grid down to its cells. All the parts of a cut have one shape, so any one can stand for all."""
    cuts = []
    while max(block) > 1:
        half, parts = max(block) // 2, rule(block)
        cut = (part._replace(block=(), entry=tuple(x // half for x in part.entry)) for part in parts)
        cuts.append(tuple(cut))
        block = parts[0].block
    return cuts


@lru_cache(maxsize=64)
def _table(cuts: tuple[Cut, ...], ndim: int, device: torch.device) -> Tensor:
    """At (frame, the coordinates' bits): (the frame after these cuts, the part's number), each pair packed."""
    index = torch.arange(len(_frames(ndim)) << TABLE_BITS, device="cpu")
    frame, number = index >> TABLE_BITS, torch.zeros_like(index)
    for level, cut in reversed(list(enumerate(cuts))):
        halves = sum((index >> (TABLE_BITS // ndim * axis + level) & 1) << axis for axis in range(ndim))
        frame, digit = _one_cut(cut, ndim)[frame, halves].unbind(1)
        number = number * len(cut) + digit
    return (frame << TABLE_BITS | number).to(device, torch.int32)


@cache
def _one_cut(cut: Cut, ndim: int) -> Tensor:
    """[frames, 2^ndim, 2]: for one bit of each coordinate, the frame and the number of the part there."""
    frames = _frames(ndim)
    halved = [axis for axis in range(ndim) if any(part.entry[axis] for part in cut)]
    table = [[(0, 0)] * 2**ndim for _ in frames]
    for ((axes, signs), frame), (number, part) in product(frames.items(), enumerate(cut)):
        halves = sum((part.entry[own] ^ (signs[own] < 0)) << axes[own] for own in halved)
        new_axes = tuple(axes[own] for own in part.axes)
        new_signs = tuple(signs[own] * sign for own, sign in zip(part.axes, part.signs, strict=True))
        table[frame][halves] = frames[new_axes, new_signs], number
    return torch.tensor(table, device="cpu")


@cache
def _frames(ndim: int) -> dict[Frame, int]:
    every = product(permutations(range(ndim)), product((1, -1), repeat=ndim))
    return {frame: number for number, frame in enumerate(every)}


def _tall_hilbert(row: Tensor, column: Tensor, row_bits: int, column_bits: int) -> Tensor:
    """On a tall grid the quadrants differ in shape, so the tables cannot serve it directly.

    It is cut as a square would be, until a cell falls into an upper quadrant. That quadrant is a stack of
    squares, read downwards on the left and upwards on the right. So the row's next bits, which say which
    square, are taken out of the row and put into the index at that point.
    """
    extra = row_bits - column_bits
    powers = 2 ** torch.arange(1, column_bits + 1, device=row.device)
    # The bits of a square's side.
    low = torch.bucketize(2**column_bits - 1 - (row >> extra), powers, right=True)
    square = (row >> low) & (2**extra - 1)
    square = torch.where((column >> low) & 1 == 1, 2**extra - 1 - square, square)
    row = (row >> (low + extra) << low) | (row & ((1 << low) - 1))
    place = curve_indices("hilbert", [row, column], [column_bits] * 2)
    return ((place >> 2 * low << extra | square) << 2 * low) | (place & ((1 << 2 * low) - 1))
