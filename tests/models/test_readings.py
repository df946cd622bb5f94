"""The readings of the aggregator and of FPN-MLP, and their controls."""

import pytest
import timm
import torch
import torch.nn.functional as F

import localformer
import localformer.models
from localformer.models.layers import DirectionConv


def build(name, **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=10, **arguments).eval()


IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("more", [{}, {"every_block": True}, {"taps": "direction"}, {"taps": "grid"}])
def test_a_residual_aggregator_starts_as_the_vit_and_every_part_of_it_learns(more):
    model = build("localformer_nano", residual=True, **more)
    torch.testing.assert_close(model(IMAGES), build("vit_nano")(IMAGES), atol=1e-5, rtol=0)
    model(IMAGES).square().sum().backward()
    gains = [weight for name, weight in model.named_parameters() if name.endswith("aggregator.norm.weight")]
    assert [bool(gain.grad.any()) for gain in gains] == [True] * (4 if "every_block" in more else 1)


@pytest.mark.parametrize("taps", ["sequence", "direction", "grid"])
def test_an_identity_start_only_normalises(taps):
    tokens = torch.randn(2, 64, 64)
    aggregator = build("localformer_nano", taps=taps).aggregator
    torch.testing.assert_close(aggregator(tokens, (8, 8)), F.layer_norm(tokens, [64], eps=1e-6))


def test_direction_taps_weigh_a_neighbour_by_where_it_lies():
    layer, image = DirectionConv(1, "hilbert"), torch.tensor([[1.0, 10.0], [100.0, 1000.0]])
    layer.weight.data, layer.bias.data = torch.tensor([[[0.0, 1, 2, 3, 4, 5]]]), torch.zeros(1)
    mixed = layer(localformer.flatten(image, "hilbert")[None, :, None], (2, 2))
    # The curve goes down, right and up. The weights are 1 for left, 2 for right, 3 for above and 4 for below.
    assert localformer.fold(mixed[0, :, 0], (2, 2), "hilbert").tolist() == [[400, 4000], [2003, 130]]


@pytest.mark.parametrize(
    ("name", "more"), [("localformer_nano", {"identity_start": False}), ("fpn_mlp_nano", {"merge": "raster"})]
)
def test_in_2d_the_curve_has_no_effect(name, more):
    hilbert, morton = (
        build(name, flatten=curve, taps="grid", **more)(IMAGES) for curve in ("hilbert", "morton")
    )
    torch.testing.assert_close(hilbert, morton, atol=1e-5, rtol=0)
    assert not torch.allclose(
        *(build(name, flatten=curve, **more)(IMAGES) for curve in ("hilbert", "morton")), atol=1e-4
    )
