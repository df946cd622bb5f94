"""The orders of published vision Mambas, written out from their definitions, and the controls of a scan."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from localformer import curve, order
from localformer.curves.names import SYMMETRIES
from localformer.curves.orders import CURVES, cached_order
from localformer.errors import UserError


@pytest.mark.parametrize(
    ("height", "width", "side"), [(14, 14, 2), (14, 14, 7), (5, 9, 2), (8, 3, 7), (1, 1, 3)]
)
def test_local_reads_a_padded_grids_windows_without_the_padding(height, width, side):
    cells = F.pad(
        torch.arange(height * width).view(height, width), (0, -width % side, 0, -height % side), value=-1
    )
    windows = cells.unfold(0, side, side).unfold(1, side, side).flatten()
    assert torch.equal(order(f"local{side}", height, width), windows[windows >= 0])


def test_local_reads_cubes_in_a_volume_and_has_variants():
    assert order("local2", 2, 2, 4)[:8].tolist() == [0, 1, 4, 5, 8, 9, 12, 13]
    assert torch.equal(order("local2_reversed", 4, 6), order("local2", 4, 6).flip(0))
    assert torch.equal(order(f"local{10**30}", 3, 5), order("zigzag", 3, 5))
    with pytest.raises(UserError, match="no curve 'local0'"):
        order("local0", 4, 4)


def test_shuffled_rows_reads_whole_rows_in_an_order_that_never_changes():
    rows = order("shuffled_rows", 8, 5).view(8, 5)
    assert torch.equal(rows, torch.arange(40).view(8, 5)[[4, 2, 7, 0, 1, 3, 5, 6]])


@pytest.mark.parametrize("name", ["local2", "shuffled_rows"])
def test_one_frame_is_an_image_and_a_users_curve_keeps_its_name(name):
    assert torch.equal(order(name, 1, 5, 6), order(name, 5, 6))

    def own(height, width):
        return range(height * width)[::-1]

    own.__name__ = name
    with mock.patch.dict(CURVES):
        curve(own)
        assert order(name, 2, 2).tolist() == [3, 2, 1, 0]
    cached_order.cache_clear()


def test_zigmas_eight_paths_are_the_symmetries_of_snake():
    """A path starts at one of four corners, and winds along rows or along columns."""
    cells = torch.arange(36).view(6, 6)
    starts = [cells.flip(axes) for axes in ([], [0], [1], [0, 1])]
    paths = {
        tuple(int(cell) for index, line in enumerate(grid) for cell in (line.flip(0) if index % 2 else line))
        for start in starts
        for grid in (start, start.T)
    }
    names = ["snake", *(f"snake_{suffix}" for suffix in SYMMETRIES)]
    assert {tuple(order(name, 6, 6).tolist()) for name in names} == paths
