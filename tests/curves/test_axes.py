"""Flattening and folding any axes, of tensors and arrays, by a name or by an order of one's own."""

from itertools import permutations

import numpy as np
import pytest
import torch

from localformer.curves import flatten, fold, order, order_points
from localformer.errors import UserError

X = torch.rand(2, 3, 4, 1, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("form", [torch.clone, np.array])
def test_fold_undoes_flatten_for_any_dims(count, form):
    for dims in permutations(range(X.ndim), count):
        size, first = [X.shape[dim] for dim in dims], min(dims)
        last = X.movedim(dims, tuple(range(-count, 0)))
        expected = last.flatten(-count)[..., order("hilbert", *size)].movedim(-1, first)
        sequence = flatten(
            form(X.numpy() if form is np.array else X), "hilbert", [dim - X.ndim for dim in dims]
        )
        grid = fold(sequence, size, "hilbert", dim=dims)
        assert type(sequence) is type(grid) is (np.ndarray if form is np.array else torch.Tensor)
        assert np.array_equal(sequence, expected.numpy()) and np.array_equal(grid, X.numpy())
        if dims == tuple(range(first, first + count)):
            for dim in (first, first - sequence.ndim):
                assert np.array_equal(fold(sequence, size, "hilbert", dim=dim), X.numpy())


def test_any_array_and_an_empty_batch_are_served():
    words = np.array([["a", "b"], ["c", "d"]])[::-1]
    assert flatten(words, "hilbert").tolist() == ["c", "a", "b", "d"]
    assert flatten(torch.zeros(0, 3, 4, 5), "hilbert", dims=(1, 2)).shape == (0, 12, 5)
    assert flatten(torch.zeros(2, 3, 4, device="meta"), "hilbert").device.type == "meta"


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.int, torch.Tensor.tolist, torch.Tensor.numpy])
def test_an_order_of_ones_own_acts_as_its_name_does(form):
    own = form(order("random", 3, 4))
    sequence = flatten(X, own, dims=(1, 2))
    assert torch.equal(sequence, flatten(X, "random", dims=(1, 2)))
    assert torch.equal(fold(sequence, (3, 4), own, dim=1), X)


def test_gradients_flow_along_any_axes():
    own = order("random", 2, 3, 2)
    x = torch.rand(2, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: fold(flatten(x, "hilbert_rot90", (0, 1, 3)).cumsum(0), (2, 3, 2), own, dim=0), x
    )


def test_everything_compiles_without_a_graph_break():
    def function(x, own, points):
        size = x.shape[1:4]
        sequence = flatten(x, "hilbert_reversed", dims=(1, 2, 3)).cumsum(1)
        places = order("morton", *size, inverse=True)
        return fold(sequence, size, own, dim=1), places, order_points(points, "hilbert", own % 2)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    for size in ((3, 4, 5), (4, 3, 6)):
        own = order("random", *size)
        inputs = torch.rand(2, *size, 7, requires_grad=True), own, torch.rand(len(own), 3)
        found, expected = compiled(*inputs), function(*inputs)
        assert all(map(torch.equal, found, expected))
        assert torch.equal(
            *(torch.autograd.grad(each[0].square().sum(), inputs[0])[0] for each in (found, expected))
        )
    with pytest.raises(UserError, match="misses 0"):
        compiled(inputs[0], own.clamp(min=1), inputs[2])


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: flatten(torch.zeros(2, 2), [0, 1, 1, 3]), "misses 2 and repeats 1"),
        (lambda: flatten(torch.zeros(2, 2), [0, 1, 2, -1]), "misses 3"),
        (lambda: fold(torch.zeros(4), (2, 2), [0, 1, 2, 4]), "misses 3"),
        (lambda: flatten(torch.zeros(2, 2), [0, 1, 2]), r"shape is \[3\]"),
        (lambda: flatten(torch.zeros(2, 2), torch.arange(4.0)), "float32"),
        (lambda: flatten(torch.zeros(2, 2), None), "a name"),
        (lambda: flatten([[0, 1]], "hilbert"), "not a list"),
        (lambda: flatten(X, "hilbert", dims=1), "two or three axes"),
        (lambda: flatten(X, "hilbert", dims=(1, -4)), "different"),
        (lambda: flatten(X, "hilbert", dims=(1, 5)), "from -5 to 4"),
        (lambda: fold(X, (2, 2), "hilbert", dim=1), "axis 1 of 4"),
        (lambda: fold(X, (2, 2), "hilbert", dim=(1, 2, 3)), "each side"),
        (lambda: order("hilbert", 4), "two or three"),
        (lambda: order("hilbert", 2.5, 4), "whole numbers"),
        (lambda: order("spiral", 2, 2, 2), "zigzag, hilbert"),
        (lambda: order("hilbert_rot45", 2, 2), "may end in _rot90"),
    ],
)
def test_bad_arguments_are_named(call, said):
    with pytest.raises(UserError, match=said):
        call()
