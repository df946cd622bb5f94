import pytest
import torch

from localformer.errors import UserError
from localformer.measures import Cka, gram


def hsic(x, y):
    """The unbiased estimator as Song et al. (2012) write it."""
    n = len(x)
    a, b = ((each.double() @ each.double().T).fill_diagonal_(0) for each in (x, y))
    return ((a @ b).trace() + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 / (n - 2) * (a @ b).sum()) / (
        n * (n - 3)
    )


def cka(**layers):
    total = Cka()
    for batch in zip(*layers.values(), strict=True):
        total.add(dict(zip(layers, map(gram, batch), strict=True)))
    return total.matrix()


@pytest.mark.parametrize("batch", [4, 32])
def test_cka_equals_a_direct_computation_and_ignores_rotation_and_scale(batch):
    torch.manual_seed(0)
    x = torch.randn(3, batch, 9000) + 3
    y = x[..., :40].tanh() + torch.randn(3, batch, 40)
    turned = 50 * y @ torch.linalg.qr(torch.randn(40, 40))[0]
    xy, xx, yy = (sum(map(hsic, a, b)) for a, b in ((x, y), (x, x), (y, y)))
    direct = float(xy / (xx * yy).sqrt())
    expected = torch.tensor([[1, direct, direct], [direct, 1, 1], [direct, 1, 1]], dtype=torch.float64)
    torch.testing.assert_close(cka(x=x, y=y, turned=turned), expected, atol=1e-6, rtol=0)


def test_a_constant_layer_and_a_small_batch_are_named():
    with pytest.raises(UserError, match="undefined for flat"):
        cka(fine=torch.randn(1, 8, 5), flat=torch.full((1, 8, 5), 0.3))
    with pytest.raises(UserError, match="at least 4"):
        gram(torch.randn(3, 5))
