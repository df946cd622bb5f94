"""Each order against its definition, in two and three dimensions."""

import hashlib
import math
import subprocess
import sys
from itertools import combinations_with_replacement, product

import numpy as np
import pytest
import torch

from localformer.curves import curve, flatten, order
from localformer.curves.names import BUILT_IN, IDENTITY, SYMMETRIES, split_name
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from tests.support import REPO

IN_A_BOX = ("zigzag", "hilbert", "morton", "snake", "random")
SEEDED = np.random.default_rng(0)
IMAGES = [*product(range(1, 9), repeat=2), *SEEDED.integers(1, 90, (12, 2)).tolist(), (2, 301), (301, 2)]
BOXES = [*product(range(1, 4), repeat=3), *SEEDED.integers(1, 30, (6, 3)).tolist(), (2, 3, 150), (40, 2, 41)]


def cells(name, *size):
    return np.stack(np.unravel_index(order(name, *size).numpy(), size), 1)


def is_permutation(name, size):
    return np.array_equal(np.sort(order(name, *size).numpy()), np.arange(math.prod(size)))


def has_unit_steps(name, size):
    return (np.abs(np.diff(cells(name, *size), axis=0)).sum(1) == 1).all()


def places(name, *size):
    return order(name, *size, inverse=True).view(size)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_order_is_a_permutation_that_its_inverse_undoes(name):
    for size in IMAGES + (BOXES if name in IN_A_BOX else []):
        assert is_permutation(name, size), size
        assert torch.equal(order(name, *size, inverse=True), order(name, *size).argsort())


def test_hilbert_takes_unit_steps_on_every_box_up_to_12():
    for size in product(range(1, 13), repeat=3):
        assert is_permutation("hilbert", size) and has_unit_steps("hilbert", size), size


@pytest.mark.parametrize("name", ["hilbert", "snake", "spiral", "peano"])
def test_unit_steps_on_other_grids(name):
    for size in IMAGES + (BOXES if name in IN_A_BOX else []):
        assert has_unit_steps(name, size), size


@pytest.mark.parametrize("name", ["hilbert", "morton"])
def test_in_a_cube_each_run_of_eight_is_one_cell_of_the_coarser_order(name):
    for side in (2, 4, 8):
        assert np.array_equal(cells(name, *[2 * side] * 3) // 2, cells(name, *[side] * 3).repeat(8, axis=0))


def test_hilbert_keeps_runs_compact_on_boxes_of_any_parity():
    def reach(name, size):
        path = cells(name, *size)
        return np.linalg.norm(path[64:] - path[:-64], axis=1).mean()

    for size in combinations_with_replacement((14, 15), 3):
        assert reach("hilbert", size) < 1.1 * reach("hilbert", (16, 16, 16))


@pytest.mark.parametrize("name", IN_A_BOX)
def test_one_frame_has_its_images_order(name):
    for size in [(5, 8), (8, 5), (1, 4)]:
        assert torch.equal(order(name, 1, *size), order(name, *size))


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("zigzag", "bda7413d786b4fe9"),
        ("hilbert", "c04ab972a3c756c6"),
        ("morton", "a2e0f108b249c886"),
        ("snake", "36ceed487efa7146"),
        ("random", "f7d1d9d6b57aca56"),
    ],
)
def test_the_orders_of_boxes_keep_their_digests(name, digest):
    sizes = [*product((1, 2, 3, 6, 7), repeat=3), (8, 14, 14), (16, 16, 16), (13, 30, 45)]
    orders = torch.cat([order(name, *size) for size in sizes])
    assert hashlib.sha256(orders.numpy().tobytes()).hexdigest()[:16] == digest


def test_morton_column_and_diagonal_sort_the_cells_by_their_keys():
    def interleaved(cell):
        return [x >> bit & 1 for bit in range(7, -1, -1) for x in cell]

    cases = [("morton", (5, 9, 6), interleaved), ("column", (5, 7), lambda cell: cell[::-1])]
    cases += [("diagonal", size, lambda cell: (sum(cell), cell[0])) for size in [(4, 7), (7, 4), (3, 1)]]
    for name, size, key in cases:
        assert list(map(tuple, cells(name, *size))) == sorted(np.ndindex(size), key=key)


def test_spiral_peels_off_the_top_row_and_turns():
    for size in product(range(1, 7), repeat=2):
        grid, expected = np.arange(math.prod(size)).reshape(size), []
        while grid.size:
            expected += grid[0].tolist()
            grid = np.rot90(grid[1:])
        assert order("spiral", *size).tolist() == expected


def test_peano_is_peanos_rule_of_ternary_digits():
    def cell(t):
        digits, row, column = [int(x) for x in np.base_repr(t, 3).zfill(6)], 0, 0
        for i in (0, 2, 4):
            column = 3 * column + (2 - digits[i] if sum(digits[1:i:2]) % 2 else digits[i])
            row = 3 * row + (2 - digits[i + 1] if sum(digits[: i + 1 : 2]) % 2 else digits[i + 1])
        return [row, column]

    assert cells("peano", 27, 27).tolist() == [cell(t) for t in range(27**2)]


@pytest.mark.parametrize("size", [(4, 7), (1, 3), (2, 3, 5)])
def test_a_variant_is_the_drawing_turned_or_mirrored(size):
    upright, lying = places("random", *size), places("random", *size[:-2], size[-1], size[-2])
    expected = {
        "rot90": lying.rot90(1, (-2, -1)),
        "rot180": upright.rot90(2, (-2, -1)),
        "rot270": lying.rot90(3, (-2, -1)),
        "fliplr": upright.flip(-1),
        "flipud": upright.flip(-2),
        "transposed": lying.mT,
        "antitransposed": lying.mT.flip(-2, -1),
    }
    assert set(expected) == set(SYMMETRIES)
    for suffix, drawing in {"": upright, **{f"_{key}": value for key, value in expected.items()}}.items():
        assert torch.equal(places(f"random{suffix}", *size), drawing)
        assert torch.equal(order(f"random{suffix}_reversed", *size), order(f"random{suffix}", *size).flip(0))


def test_names_are_split_and_listed_without_torch():
    assert split_name("hilbert") == ("hilbert", IDENTITY, False)
    assert split_name("my_idea_reversed") == ("my_idea", IDENTITY, True)
    assert split_name("hilbert_transposed_reversed") == ("hilbert", SYMMETRIES["transposed"], True)
    assert split_name("rot90") == ("rot90", IDENTITY, False)
    ours = tuple(name for name, function in CURVES.items() if function.__module__ == curve.__module__)
    assert ours == BUILT_IN
    program = "import sys, localformer.curves.names; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=REPO).returncode == 0


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda x: np.array(x[::-1], np.uint16)[::-1]])
def test_a_users_curve_is_registered_with_its_variants(form):
    @curve
    def shifted(height, width, by=1):
        return form([(index + by) % (height * width) for index in range(height * width)])

    assert torch.equal(order("shifted", 2, 2), torch.tensor([1, 2, 3, 0]))
    assert flatten(torch.tensor([[0, 1], [2, 3]]), "shifted_transposed_reversed").tolist() == [0, 3, 1, 2]
    with pytest.raises(UserError, match="3 dimensions"):
        order("shifted", 2, 2, 2)


def test_a_users_curve_may_serve_boxes_and_be_defined_again():
    for step in (1, -1):

        @curve
        def mine(*size, step=step):
            return list(range(math.prod(size)))[::step]

        assert order("mine", 1, 2, 2).tolist() == [0, 1, 2, 3][::step]


@pytest.mark.parametrize(
    ("name", "said"), [("hilbert", "built-in"), ("mine_rot90", "variant"), ("<lambda>", "def NAME")]
)
def test_a_taken_or_unusable_name_is_refused(name, said):
    def function(height, width):
        return list(range(height * width))

    function.__name__ = name
    with pytest.raises(UserError, match=said):
        curve(function)
    assert function not in CURVES.values()


@pytest.mark.parametrize(
    ("result", "said"),
    [([0, 1, 1, 3], "misses 2 and repeats 1"), (None, "numbers"), ([[0, 1], [2, 3]], "shape")],
)
def test_a_users_curve_that_is_no_permutation_is_refused(result, said):
    @curve
    def broken(height, width):
        return result

    with pytest.raises(UserError, match=f"'broken'.*{said}"):
        order("broken", 2, 2)
