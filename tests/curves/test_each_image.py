"""An order for each image of a batch."""

import numpy as np
import pytest
import torch

from localformer import flatten, fold
from localformer.errors import UserError


def draw(batch, cells):
    return torch.rand(batch, cells, generator=torch.Generator().manual_seed(0)).argsort()


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3, 4, 5), (1, 2)), ((3, 2, 4, 5), (2, 3)), ((3, 4, 5, 2), (2, 1)), ((3, 2, 2, 3, 4, 2), (2, 3, 4))],
)
@pytest.mark.parametrize("kind", [torch.clone, np.array])
def test_each_image_is_read_along_its_own_order(shape, dims, kind):
    x, size = torch.randn(shape), [shape[axis] for axis in dims]
    orders = draw(3, np.prod(size))
    alone = torch.cat([flatten(x[image : image + 1], orders[image], dims) for image in range(3)])
    for given in (orders, orders.int().numpy(), orders.tolist()):
        sequences = flatten(kind(x.numpy() if kind is np.array else x), given, dims)
        assert np.array_equal(sequences, alone)
        assert np.array_equal(fold(sequences, size, given, dims), x)


def test_the_gradient_returns_to_each_images_cells():
    x, orders, weights = torch.zeros(2, 3, 4, requires_grad=True), draw(2, 12), torch.randn(2, 12)
    (flatten(x, orders) * weights).sum().backward()
    assert torch.equal(x.grad, fold(weights, (3, 4), orders))


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([[0, 1, 2, 3], [0, 1, 1, 3]], "image 1 .* misses 2 and repeats 1"),
        ([[0, 1, 2, 4], [0, 1, 2, 3]], "image 0 .* misses 3"),
        ([[0, 1, 2, 3]], r"\[2, 4\] with an order for each image, but its shape is \[1, 4\]"),
        ([[0.0, 1, 2, 3]] * 2, "float32"),
    ],
)
def test_a_wrong_order_is_refused(orders, message):
    with pytest.raises(UserError, match=message):
        flatten(torch.zeros(2, 2, 2), torch.tensor(orders))


def test_no_value_is_read_back_from_another_device():
    """A tensor on the meta device has no values, so any wait for one would raise."""
    x, orders = torch.zeros(2, 3, 4, 5, device="meta"), draw(2, 20).to("meta")
    assert fold(flatten(x, orders), (4, 5), orders).shape == x.shape


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="an earlier torch splits the graph")
def test_a_compiled_graph_still_checks_the_orders():
    compiled = torch.compile(lambda x, orders: flatten(x, orders), backend="aot_eager", fullgraph=True)
    x, orders = torch.randn(2, 3, 4), draw(2, 12)
    assert torch.equal(compiled(x, orders), flatten(x, orders))
    with pytest.raises(RuntimeError, match="each raster index once"):
        compiled(x, torch.zeros_like(orders))
