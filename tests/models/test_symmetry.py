"""The symmetry argument of docs/verdicts.md: reordering whole patches only relabels weights."""

import pytest
import timm
import torch

import localformer
import localformer.models


def twins(name, curve):
    """A model on zigzag, and the one on `curve` that starts with the same weights."""
    for each in ("zigzag", curve):
        torch.manual_seed(0)
        yield timm.create_model(name, flatten=each, num_classes=10).double()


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
def test_two_vits_stay_one_function(curve):
    assert gap_after_training(*twins("vit_nano", curve)) < 1e-8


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
