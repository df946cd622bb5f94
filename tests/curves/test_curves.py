import hashlib
from itertools import product

import numpy as np
import pytest
import torch

from localformer import flatten, fold, order
from localformer.curves.flattening import indices
from tests.support import CURVES


def cells(curve, height, width):
    index = order(curve, height, width)
    return torch.stack([index // width, index % width], 1)


def equation_2(t, n):
    """The centre of the cell that the paper's four maps give to index t, as (row, column)."""
    z = 0.5 + 0.5j
    for _ in range(n):
        t, digit = divmod(t, 4)
        z = [1j * z.conjugate() / 2, z / 2 + 0.5j, z / 2 + 0.5 + 0.5j, -1j * z.conjugate() / 2 + 1 + 0.5j][
            digit
        ]
    return [int(z.imag * 2**n), int(z.real * 2**n)]


@pytest.mark.parametrize("n", range(7))
def test_hilbert_is_equation_2_on_powers_of_two(n):
    assert cells("hilbert", 2**n, 2**n).tolist() == [equation_2(t, n) for t in range(4**n)]


def test_hilbert_takes_unit_steps_between_the_top_corners():
    for height, width in product(range(1, 33), repeat=2):
        path = cells("hilbert", height, width)
        assert (path.diff(dim=0).abs().sum(1) == 1).all(), (height, width)
        assert path[0].tolist() == [0, 0]
        if width > 1 and (height % 2 or width % 2 == 0):
            assert path[-1].tolist() == [0, width - 1], (height, width)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("side", [4, 8, 32])
def test_equation_14_holds_for_hilbert_and_morton_alone(curve, side):
    image = torch.rand(1, 1, side, side, generator=torch.Generator().manual_seed(0))
    pooled_first = flatten(torch.nn.functional.avg_pool2d(image, 2), curve).ravel()
    flattened_first = flatten(image, curve).reshape(-1, 4).mean(1)
    assert torch.allclose(pooled_first, flattened_first) == (curve in ("hilbert", "morton"))


def test_the_simple_orders():
    assert order("zigzag", 2, 3).tolist() == [0, 1, 2, 3, 4, 5]
    assert order("snake", 3, 2).tolist() == [0, 1, 3, 2, 4, 5]
    assert order("morton", 3, 4).tolist() == [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 10, 11]


def test_the_orders_that_stored_weights_depend_on_never_change():
    def fingerprint(curve):
        grids = [order(curve, *size) for size in product((7, 14, 16, 24, 37, 56), repeat=2)]
        return sum(int((index * torch.arange(len(index))).sum()) for index in grids)

    assert order("random", 3, 3).tolist() == [0, 2, 4, 6, 5, 3, 1, 8, 7]
    assert [fingerprint(curve) for curve in ("random", "hilbert")] == [15321633818, 15377720170]


@pytest.mark.parametrize(
    ("curve", "digest"),
    [
        ("zigzag", "470a01ac6b48c0b0"),
        ("hilbert", "8ce1087e178f60e8"),
        ("morton", "352c3d8790b606d5"),
        ("snake", "a38dbf31dc6fa133"),
        ("random", "198ba003909b75b7"),
        ("column", "7914ba6b6033777b"),
        ("spiral", "a566c3ba51db1306"),
        ("diagonal", "62de2520fc56cc6a"),
        ("peano", "db8cdb4e4852675c"),
    ],
)
def test_the_released_orders_keep_their_digests(curve, digest):
    large = [(37, 37), (56, 56), (32, 128), (128, 32), (45, 170), (224, 224)]
    orders = [order(curve, *size) for size in [*product(range(1, 21), repeat=2), *large]]
    assert hashlib.sha256(torch.cat(orders).numpy().tobytes()).hexdigest()[:16] == digest


def test_the_released_calls_keep_their_keywords():
    expected = order("hilbert", 3, 5)
    assert torch.equal(order("hilbert", 3, np.int64(5)), expected)
    assert torch.equal(indices("hilbert", 3, 5, True, torch.device("cpu")), expected.argsort())
    grid = torch.arange(15).view(3, 5)
    assert torch.equal(flatten(x=grid, curve="hilbert"), expected)
    assert torch.equal(fold(sequence=expected, size=torch.tensor([3, 5]), curve="hilbert"), grid)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex64])
def test_fold_inverts_flatten(curve, dtype):
    torch.manual_seed(0)
    for height, width in torch.randint(1, 20, (6, 2)).tolist():
        x = torch.randint(0, 100, (2, 3, height, width)).to(dtype)
        sequence = flatten(x, curve)
        assert torch.equal(sequence, x.flatten(-2)[..., order(curve, height, width)])
        assert torch.equal(fold(sequence, (height, width), curve), x)


def test_gradients_flow_even_after_inference_mode():
    with torch.inference_mode():
        flatten(torch.zeros(3, 5), "hilbert")
    x = torch.rand(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: fold(flatten(x, "hilbert").cumsum(0), (3, 5), "morton"), x)


def test_changing_an_order_changes_no_later_one():
    order("hilbert", 2, 2).zero_()
    assert order("hilbert", 2, 2).tolist() == [0, 2, 3, 1]


def test_compiles_without_a_graph_break():
    def function(x):
        return fold(flatten(x, "hilbert").cumsum(-1), x.shape[-2:], "random")

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for x in (torch.rand(2, 5, 6), torch.rand(2, 7, 3)):
        assert torch.equal(compiled(x), function(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: order("hilbet", 2, 2), "Did you mean hilbert"),
        (lambda: order("hilbert", 0, 2), "0x2"),
        (lambda: order("hilbert", 10**5, 10**5), "cells"),
        (lambda: flatten(torch.zeros(4), "hilbert"), r"H, W"),
        (lambda: fold(torch.zeros(5), (2, 2), "hilbert"), "last axis of 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
