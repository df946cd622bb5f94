import pytest
import timm
import torch
from timm.models import VisionTransformer

import localformer.models  # noqa: F401
from localformer import flatten, order
from tests.support import CURVES


def create(name, **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, **arguments).eval()


@pytest.mark.parametrize(
    ("size", "millions", "with_pointwise"),
    [("t16", 5.72, 5.76), ("s14", 22.01, 22.15), ("b16", 86.57, 87.16), ("l14", 304.21, 305.26)],
)
def test_sizes_are_the_papers(size, millions, with_pointwise):
    with torch.device("meta"):
        models = [timm.create_model(f"localformer_{size}", pointwise=switch) for switch in (False, True)]
    counts = [round(sum(weight.numel() for weight in model.parameters()) / 1e6, 2) for model in models]
    assert counts == [millions, with_pointwise]


@pytest.mark.parametrize("pooling", ["avg", "token"])
@torch.no_grad()
def test_zigzag_vit_is_timms(pooling):
    theirs = create("vit_base_patch16_224", global_pool=pooling)
    with torch.device("meta"):
        ours = timm.create_model("vit_b16", flatten="zigzag", global_pool=pooling).eval()
    ours.load_state_dict(theirs.state_dict(), assign=True)
    x = torch.randn(1, 3, 224, 224)
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("curve", CURVES[1:])
def test_only_the_aggregator_makes_the_order_matter(curve):
    x = torch.randn(2, 3, 32, 32, dtype=torch.float64)

    def gap(name, **more):
        along, rows = (create(name, flatten=each, **more).double()(x) for each in (curve, "zigzag"))
        return (along - rows).abs().max()

    assert gap("vit_nano") < 1e-12
    assert gap("localformer_nano") < 1e-12  # until it has learnt to mix
    assert gap("localformer_nano", identity_start=False) > 1e-4


def test_aggregator_mixes_each_patch_with_its_two_neighbours_on_the_curve():
    model = create("localformer_nano", img_size=(24, 32), patch_size=4, identity_start=False)
    x = torch.randn(1, 3, 24, 32, requires_grad=True)
    model._pos_embed(model.patch_embed(x))[0, 1 + 20, 0].backward()
    reached = x.grad.abs().view(3, 6, 4, 8, 4).sum((0, 2, 4)).flatten().nonzero().flatten()
    assert reached.tolist() == sorted(order("hilbert", 6, 8)[19:22].tolist())


@pytest.mark.parametrize("curve", CURVES)
def test_feature_maps_are_folded_back(curve):
    x = torch.randn(1, 3, 24, 32)
    arguments = {"img_size": (24, 32), "patch_size": 4, "features_only": True}
    maps, expected = (create("vit_nano", flatten=each, **arguments)(x) for each in (curve, "zigzag"))
    torch.testing.assert_close(maps, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"reg_tokens": 4, "global_pool": ""},
        {"dynamic_img_size": True, "img_size": 16},
        {"window": 8, "pool": 1},
    ],
)
def test_every_output_is_in_raster_order_as_timms(changes):
    sizes = {"img_size": (12, 20), "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    sizes |= {"mlp_ratio": 2, "global_pool": "token"} | changes
    ours, x = create("vit_nano", flatten="hilbert", num_classes=3, **sizes), torch.randn(2, 3, 12, 20)
    theirs = VisionTransformer(
        num_classes=3, **{key: sizes[key] for key in sizes.keys() - {"window", "pool"}}
    )
    theirs.load_state_dict(ours.state_dict())

    def outputs(model):
        forms = {}, {"return_prefix_tokens": True}, {"output_dict": True}, {"intermediates_only": True}
        layers = [
            model.forward_intermediates(x, output_fmt=layout, **form)
            for layout in ("NLC", "NCHW")
            for form in forms
        ]
        return model(x), model.forward_features(x), model.get_intermediate_layers(x), layers

    torch.testing.assert_close(outputs(ours), outputs(theirs), atol=1e-5, rtol=0)


def test_patch_dropout_gives_the_tokens_that_it_keeps():
    model = create("vit_nano", flatten="hilbert", patch_drop_rate=0.5, depth=1).train()
    assert model.forward_features(torch.randn(2, 3, 32, 32)).shape[1] == 1 + 32


def test_a_run_token_holds_consecutive_pixels_of_the_curve():
    model = create("vit_nano", flatten="hilbert", tokens="runs")
    x = torch.randn(1, 3, 32, 32, requires_grad=True)
    model._pos_embed(model.patch_embed(x))[0, 1 + 5].sum().backward()
    assert flatten(x.grad[0, 0], "hilbert").nonzero().flatten().tolist() == list(range(80, 96))


def test_compiles_without_a_graph_break():
    model, x = create("localformer_nano", tokens="runs", depth=1), torch.randn(2, 3, 32, 32)

    def both(x):
        return model(x), model.forward_features(x)

    torch.testing.assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


def test_a_size_that_the_patch_does_not_divide_is_refused():
    with pytest.raises(ValueError, match="such as 378"):
        timm.create_model("localformer_s14", img_size=384)
