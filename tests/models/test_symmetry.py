"""The symmetry argument of docs/verdicts.md: reordering whole patches only relabels weights."""

import pytest
import timm
import torch

import localformer
import localformer.models


def twins(name, curve, **switches):
    """A model on zigzag, and the one on `curve` that starts with the same weights."""
    for each in ("zigzag", curve):
        torch.manual_seed(0)
        yield timm.create_model(name, flatten=each, num_classes=10, **switches).double()


def gap_after_training(*models):
    images, labels = torch.randn(8, 3, 32, 32, dtype=torch.float64), torch.arange(8)
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    first, second = (model(images) for model in models)
    assert first.std() > 0.1  # a head that stayed at zero would hide any gap
    return (first - second).abs().max()


@pytest.mark.parametrize("curve", ["hilbert", "random"])
@pytest.mark.parametrize("sincos_start", [False, True])
def test_two_vits_stay_one_function(curve, sincos_start):
    assert gap_after_training(*twins("vit_nano", curve, sincos_start=sincos_start)) < 1e-8


@pytest.mark.parametrize("curve", ["hilbert", "random"])
def test_two_mixers_stay_one_function_once_relabelled(curve):
    zigzag, other = twins("mixer_nano", curve)
    visit = localformer.order(curve, 8, 8)
    for block in other.blocks:
        first, second = block.mlp_tokens.fc1, block.mlp_tokens.fc2
        first.weight.data = first.weight.data[:, visit]
        second.weight.data, second.bias.data = second.weight.data[visit], second.bias.data[visit]
    assert gap_after_training(zigzag, other) < 1e-8


def test_the_aggregator_breaks_the_symmetry():
    assert gap_after_training(*twins("localformer_nano", "hilbert")) > 1e-2


def test_an_aggregator_with_a_kernel_of_one_keeps_it():
    assert gap_after_training(*twins("localformer_nano", "hilbert", kernel=1)) < 1e-8


@pytest.mark.parametrize("tokens", ["patches", "runs"])
@pytest.mark.parametrize("curve", ["zigzag", "hilbert"])
def test_a_sine_cosine_start_gives_each_token_the_centre_of_the_pixels_that_it_reads(curve, tokens):
    model = timm.create_model("vit_nano", flatten=curve, tokens=tokens, sincos_start=True)
    torch.nn.init.constant_(model.patch_embed.proj.weight, 0)
    torch.nn.init.constant_(model.patch_embed.proj.bias, 0)
    model.patch_embed.proj.weight.data[0, 0] = model.patch_embed.proj.weight.data[1, 1] = 1 / 16
    rows, columns = torch.meshgrid(torch.arange(32) / 4, torch.arange(32) / 4, indexing="ij")
    centres = model.patch_embed(torch.stack([rows, columns, rows])[None])[0, :, :2]
    # The table has 16 frequencies for each axis, first as sines and then as cosines. The highest is 1.
    expected = torch.cat([centres.sin(), centres.cos()], dim=1)
    torch.testing.assert_close(model.pos_embed[0, -64:, ::16], expected)
