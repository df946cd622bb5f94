import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.data import create_transform, resolve_model_data_config

import localformer
from localformer.classification.task import first_model
from localformer.cli.settings import compose
from localformer.data.decoding import read_image
from localformer.data.images import images_at
from localformer.loading import rebuild
from localformer.provenance.weights import weights_digest
from localformer.weights.rebuilding import read_saved
from localformer.weights.transfer import read_init
from tests.support import DIGITS, command, on_hub, refusal, rows, tiny_dinov2, train

VIT, DINO, RESNET = "google/vit-base-patch16-224", "facebook/dinov2-small", "resnet18.a1_in1k"
REGISTERS = "facebook/dinov2-with-registers-small"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def photo(imagenet_sample):
    return read_image(images_at(imagenet_sample)[0])


@pytest.mark.parametrize("repo", [VIT, DINO, REGISTERS])
def test_outputs_are_those_of_transformers_on_either_curve(repo, photo):
    import transformers

    saved = read_saved(f"hf:{on_hub(repo)}")
    kind, processor = {
        VIT: (transformers.ViTForImageClassification, transformers.ViTImageProcessorPil),
        DINO: (transformers.Dinov2Model, transformers.BitImageProcessorPil),
        REGISTERS: (transformers.Dinov2WithRegistersModel, transformers.BitImageProcessorPil),
    }[repo]
    x = processor.from_pretrained(repo)(photo, return_tensors="pt").pixel_values
    torch.testing.assert_close(saved.preprocessing(photo)[None], x, atol=1e-5, rtol=0)
    theirs = kind.from_pretrained(repo).eval()(x)
    for curve in ("zigzag", "hilbert"):
        expected = theirs.logits if repo == VIT else theirs.pooler_output
        torch.testing.assert_close(rebuild(saved, curve)(x), expected, atol=1e-4, rtol=0)


def test_dinov2_gives_the_same_maps_with_windows_enabled_and_loaded(photo):
    import transformers

    ours = localformer.load(f"hf:{on_hub(DINO)}", window=32, pool=4)
    theirs = transformers.Dinov2Model.from_pretrained(DINO).eval()
    localformer.windows.enable(theirs, window=32, pool=4)
    x = ours.preprocess(photo)[None, :, :154]
    (maps,) = ours.forward_intermediates(x, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(theirs(x).last_hidden_state[:, 1:], maps.flatten(2).mT, atol=1e-3, rtol=0)


def test_a_dinov2_with_registers_takes_any_size_after_image_size_and_can_be_fine_tuned():
    theirs, ours = tiny_dinov2("dino"), localformer.load("hf:dino", image_size=24)
    assert ours.preprocess.shape == (24, 24)
    for x in (torch.randn(1, 3, 24, 24), torch.randn(1, 3, 10, 28)):
        torch.testing.assert_close(ours.forward_features(x), theirs(x).last_hidden_state, atol=1e-4, rtol=0)
    sizes = "+model.extra.embed_dim=16", "+model.extra.depth=2", "+model.extra.mlp_ratio=4"
    config = compose("train_cls", ["model=vit_nano", *sizes, "init=hf:dino", "dataset.image_size=24"])
    model, _ = first_model(config, ["a", "b"], read_saved("hf:dino"))
    torch.testing.assert_close(
        model.eval().forward_features(x := torch.randn(1, 3, 24, 24)), ours.forward_features(x)
    )


def test_a_localformer_starts_with_the_logits_of_its_vit(photo):
    source = f"hf:{on_hub(VIT)}"
    config = compose("train_cls", ["model=localformer_b16", f"init={source}"])
    model, about = first_model(config, (saved := read_saved(source)).wnids, saved)
    x = about.preprocessing(photo)[None]
    assert model.aggregator is not None
    torch.testing.assert_close(model.eval()(x), rebuild(saved)(x), atol=1e-4, rtol=0)


def test_any_timm_model_loads_and_predicts(photo):
    on_hub(f"timm/{RESNET}")
    ours, theirs = localformer.load(f"timm:{RESNET}"), timm.create_model(RESNET, pretrained=True).eval()
    x = create_transform(**resolve_model_data_config(theirs))(photo)[None]
    torch.testing.assert_close(ours(ours.preprocess(photo)[None]), theirs(x), atol=1e-4, rtol=0)
    photo.save("photo.png")
    command("predict", f"checkpoint=timm:{RESNET}", "images=photo.png", "out=out.csv")
    assert rows("out.csv")[0]["label"] == "tench, Tinca tinca"
    assert "not a plain ViT" in refusal(train, *DIGITS, f"init=timm:{RESNET}")


@pytest.mark.parametrize(
    ("variant", "plain"),
    [({}, True), ({"init_values": 0.5, "no_embed_class": True}, True), ({"act_layer": "relu"}, False)],
)
def test_a_timm_vit_goes_on_a_curve_only_if_it_is_plain(variant, plain):
    arguments = {"img_size": 32, "depth": 2, "num_classes": 3, **variant}
    theirs = timm.create_model("vit_tiny_patch16_224", **arguments).eval()
    Path("vit").mkdir()
    save_file(theirs.state_dict(), "vit/model.safetensors")
    about = theirs.pretrained_cfg | {"input_size": (3, 32, 32), "num_classes": 3, "custom_load": False}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "pretrained_cfg": about}
    Path("vit/config.json").write_text(json.dumps(config))
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(
        localformer.load("timm:local-dir:vit", "hilbert" if plain else None)(x), theirs(x)
    )
    if not plain:
        with pytest.raises(ValueError, match="not a plain ViT"):
            localformer.load("timm:local-dir:vit", "hilbert")


def test_unknown_sources_are_named():
    assert "timm:vit_nothing" in refusal(train, *DIGITS, "init=timm:vit_nothing")
    Path("bert").mkdir()
    Path("bert/config.json").write_text('{"model_type": "bert"}')
    assert "of type bert" in refusal(train, *DIGITS, "init=hf:bert")


def test_one_of_timms_vits_starts_from_its_own_weights_at_another_size():
    from timm.models._hub import save_for_hf

    theirs = timm.create_model("test_vit", img_size=32, depth=1, num_classes=3)
    save_for_hf(theirs, "vit", safe_serialization=True)
    words = ["model=timm", "model.name=test_vit", "init=timm:local-dir:vit", "dataset.image_size=48"]
    config = compose("train_cls", words)
    model, _ = first_model(config, ["a", "b"], read_init(config.init, config.model, 48))
    assert model(torch.zeros(1, 3, 48, 48)).shape == (1, 2)
    assert torch.equal(model.blocks[0].attn.qkv.weight, theirs.blocks[0].attn.qkv.weight)


def test_a_resnet_starts_from_its_pretrained_weights():
    on_hub(f"timm/{RESNET}")
    config = compose("train_cls", ["model=timm", "model.name=resnet18", f"init=timm:{RESNET}"])
    source = read_init(config.init, config.model, 224)
    model, _ = first_model(config, ["a", "b"], source)
    assert torch.equal(model.conv1.weight, source.weights["conv1.weight"])
    assert model.fc.out_features == 2
    assert weights_digest(config.init) is not None
