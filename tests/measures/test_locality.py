import itertools
import math

import numpy as np
import pytest
import torch

from localformer import order
from localformer.errors import UserError
from localformer.measures import degrid, dilation, drift, dtw_distance, straightness


@pytest.mark.parametrize("seed", range(18))
def test_degrid_and_dilation_equal_their_definitions_on_any_order(seed):
    rng = np.random.default_rng(seed)
    size = (rng.integers(2, 12, 2) if seed < 12 else rng.integers(1, 7, 3)).tolist()
    indices = rng.permutation(math.prod(size)) if seed % 2 else order("hilbert", *size).numpy()[::-1]
    cells = [np.unravel_index(index, size) for index in indices]
    pairs = itertools.combinations(range(len(cells)), 2)
    assert dilation(indices, size) == pytest.approx(
        max(math.dist(cells[i], cells[j]) ** 2 / (j - i) for i, j in pairs)
    )
    found = degrid(indices.tolist(), size)
    for i, cell in enumerate(cells):
        near = cells[max(i - 2, 0) : i] + cells[i + 1 : i + 3]
        assert found[cell] == pytest.approx(np.mean([math.dist(cell, x) for x in near]) / (max(size) - 1))


@pytest.mark.parametrize(
    ("curve", "size", "expected"),
    [
        ("zigzag", (8, 8), 48 / 62),  # 6 of a row's 7 steps, and no jump to the next row
        ("snake", (8, 8), 48 / 62),
        ("shuffled_rows", (8, 8), 48 / 62),
        ("hilbert", (4, 4), 2 / 14),
        ("local2", (4, 4), 0),
        ("zigzag", (2, 1, 4), 4 / 6),
        ("column", (5, 1), 1),
        ("zigzag", (1, 2), 1),
    ],
)
def test_straightness_is_the_share_of_steps_that_repeat(curve, size, expected):
    assert straightness(order(curve, *size), size) == pytest.approx(expected)


def test_hilbert_keeps_its_bounds():
    assert all(dilation(order("hilbert", 2**n, 2**n), (2**n, 2**n)) < 6 for n in range(1, 8))
    assert drift(order("hilbert", 14, 14), (14, 14), order("hilbert", 24, 24), (24, 24)) <= 0.09


def test_drift_in_a_box():
    small, large = (2, 2, 2), (2, 2, 4)
    # Reversed raster order puts each cell opposite its place: half a side away on all three axes.
    assert drift(order("zigzag", *small), small, order("zigzag_reversed", *small), small) == pytest.approx(
        0.75**0.5
    )
    with pytest.raises(UserError, match="depth of 1"):
        drift(order("zigzag", 2, 2), (2, 2), order("zigzag", *large), large)


def test_dtw_is_the_root_of_the_least_summed_squares():
    first, second = np.random.default_rng(0).random(20), np.random.default_rng(1).random(9)
    cost = np.full((21, 10), np.inf)
    cost[0, 0] = 0
    for i, j in np.ndindex(20, 9):
        cost[i + 1, j + 1] = (first[i] - second[j]) ** 2 + min(cost[i, j], cost[i + 1, j], cost[i, j + 1])
    assert dtw_distance(first, second) == pytest.approx(cost[-1, -1] ** 0.5)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: dilation(None, (1024, 1024)), "512x512"),
        (lambda: degrid([0, 1, 1, 3], (2, 2)), "each once"),
        (lambda: dtw_distance(torch.zeros(2, 2), [1]), "Flatten"),
    ],
)
def test_bad_arguments_are_refused(call, said):
    with pytest.raises(UserError, match=said):
        call()
