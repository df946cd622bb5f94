"""The backbone and UperNet."""

import subprocess
import sys

import pytest
import torch
from mmengine import Config, DefaultScope
from mmseg.registry import MODELS

import localformer
from localformer.cli.settings import compose
from localformer.segmentation.model import first_model
from paper.segmenter_size import measure
from tests.support import CURVES, DIGITS, REPO


@pytest.mark.parametrize("family", ["vit", "localformer"])
@pytest.mark.parametrize(("size", "expected"), [("s14", [58, 326, 351]), ("b16", [144, 395, 444])])
def test_sizes_are_the_papers(family, size, expected):
    found = measure(compose("train_seg", [f"experiment=upernet_{family}_{size}", "init=unused"]))
    assert [round(count / unit) for count, unit in zip(found, (1e6, 1e9, 1e9), strict=True)] == expected


@torch.no_grad()
@pytest.mark.parametrize("shape", [(32, 32), (27, 50)])
def test_a_vit_segments_alike_under_every_curve(shape):
    def logits(model, curve):
        torch.manual_seed(0)
        config = compose(
            "train_seg",
            [f"model={model}", "dataset=digit_scenes", f"flatten={curve}", "model.identity_start=false"],
        )
        found = first_model(config, list("abc"), None)[0].eval()(torch.randn(1, 3, *shape))
        return found / found.std()  # an untrained head's logits are too small for the tolerance to tell

    expected = logits("vit_nano", "zigzag")
    assert expected.shape == (1, 3, *shape)
    for curve in CURVES[1:]:
        torch.testing.assert_close(logits("vit_nano", curve), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(
        logits("localformer_nano", "hilbert"), logits("localformer_nano", "zigzag"), atol=1e-2
    )


def test_the_backbone_serves_a_config_of_mmseg_and_keeps_its_weights(trained):
    settings = {
        "type": "EncoderDecoder",
        "backbone": {
            "type": "LocalformerBackbone",
            "model_name": "localformer_nano",
            "img_size": 8,
            "init": str(trained),
        },
        "decode_head": {"type": "FCNHead", "in_channels": 64, "channels": 8, "num_classes": 3},
    }
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = MODELS.build(Config(settings))
    model.init_weights()
    torch.testing.assert_close(
        model.backbone.vit.blocks.state_dict(), localformer.load(trained).blocks.state_dict()
    )
    assert model(torch.zeros(2, 3, 8, 14), mode="tensor").shape == (2, 3, 4, 7)


def test_classification_never_imports_mmseg():
    words = [sys.executable, "-X", "importtime", REPO / "train_cls.py", *DIGITS, "train.max_steps=1"]
    imported = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert " timm\n" in imported
    assert not any(name in imported for name in ("mmseg", "mmcv", "mmengine"))
