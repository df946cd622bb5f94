"""Mixer, FPN-MLP and Swin, and what holds for every family."""

import pytest
import timm
import torch

import localformer
import localformer.models
from tests.support import CURVES, result, train


def build(name, **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=10, img_size=32, **arguments).eval()


def entering(model, layer, images):
    """[B, N, C]: the tokens that reach a layer."""
    seen = []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(images)
    return seen[0].flatten(1, -2)


@pytest.mark.parametrize("curve", CURVES[1:])
@pytest.mark.parametrize(
    ("name", "layer"), [("mixer_nano", "blocks"), ("fpn_mlp_nano", "stages.0"), ("swin_nano", "layers")]
)
def test_the_order_reaches_the_tokens(name, layer, curve):
    images = torch.randn(2, 3, 32, 32)
    raster, ordered = (entering(build(name, flatten=each), layer, images) for each in ("zigzag", curve))
    side = round(raster.shape[1] ** 0.5)
    torch.testing.assert_close(ordered, raster[:, localformer.order(curve, side, side)])


@pytest.mark.parametrize("name", ["vit_nano", "localformer_nano", "mixer_nano"])
@pytest.mark.parametrize("curve", ["morton", "hilbert", "zigzag"])
def test_only_morton_runs_are_patches(name, curve):
    images = torch.randn(2, 3, 32, 32)
    models = (build(name, flatten=curve, tokens=tokens) for tokens in ("runs", "patches"))
    runs, patches = (model.forward_features(images) for model in models)
    assert torch.allclose(runs, patches, atol=1e-5) == (curve == "morton")


@pytest.mark.parametrize("name", ["localformer_nano", "mixer_nano", "fpn_mlp_nano"])
def test_tokens_come_out_in_raster_order_and_are_pooled_in_curve_order(name):
    model, images, made = build(name, flatten="hilbert"), torch.randn(2, 3, 32, 32), []
    torch.nn.init.normal_(model.head.weight)
    model.norm.register_forward_hook(lambda _, inputs, tokens: made.append(tokens))
    tokens, prefix = model.forward_features(images), getattr(model, "num_prefix_tokens", 0)
    side = round((tokens.shape[1] - prefix) ** 0.5)
    assert torch.equal(tokens[:, prefix + localformer.order("hilbert", side, side)], made[0][:, prefix:])
    assert torch.equal(model.forward_intermediates(images)[0], tokens)
    assert torch.equal(model(images), model.forward_head(made[0]))


@pytest.mark.parametrize("name", ["localformer_nano", "mixer_nano", "fpn_mlp_nano"])
def test_forward_calls_a_users_own_methods_with_tokens_in_raster_order(name):
    model, images = build(name, flatten="hilbert"), torch.randn(1, 3, 32, 32)
    tokens, family = model.forward_features(images), type(model)
    model.forward_head = lambda tokens: tokens
    assert torch.equal(model(images), tokens)

    class Doubled(family):
        def forward_features(self, x, **arguments):
            return 2 * super().forward_features(x, **arguments)

    del model.forward_head
    model.__class__ = Doubled
    assert torch.equal(model(images), model.forward_head(2 * tokens))


def test_zigzag_swin_is_timms():
    ours, theirs = (timm.create_model(name).eval() for name in ("swin_s3_t", "swin_s3_tiny_224"))
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(ours(images), theirs(images))


@pytest.mark.parametrize("name", ["mixer_nano", "fpn_mlp_nano", "swin_nano"])
def test_each_nano_learns_digits(name):
    train(f"model={name}", "dataset=digits", "train.epochs=6", "train.eval_every=1000", "run_dir=run")
    assert result("run")["top1"] >= 70
    assert localformer.load("run")(torch.zeros(1, 3, 8, 8)).shape == (1, 10)
