"""`hf:` prepares an image as the model's own processor does, or refuses."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from localformer.weights.from_hub import read_processor


@pytest.mark.parametrize("kind", ["ViT", "DeiT", "Bit", "CLIP"])
@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 0.25},
        {"rescale_factor": 0.01, "do_normalize": False, "do_pad": False},
        {"size": 37, "crop_size": 32, "resample": 0, "do_rescale": None},
        {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True},
        {"size": {"height": 16, "width": 24}, "do_center_crop": False},
    ],
    ids=str,
)
def test_pixels_are_those_of_transformers(kind, stored):
    import transformers

    stored = {"image_processor_type": f"{kind}ImageProcessor", **stored}
    Path("preprocessor_config.json").write_text(json.dumps(stored))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 62, 3), dtype=np.uint8))
    theirs = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(".")(
        image, return_tensors="pt"
    )
    ours = read_processor(stored, "vit", "hf:mine")(image)
    torch.testing.assert_close(ours[None], theirs.pixel_values, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ({"do_pad": True}, "do_pad"),
        ({"crop_pct": 0.9}, "crop_pct"),
        ({"do_resize": False}, "do_resize"),
        ({"do_center_crop": False}, "do_center_crop"),
        ({"size": 128}, "crop_size"),
        ({"size": {"shortest_edge": 224, "longest_edge": 256}}, "longest_edge"),
        ({"image_mean": [0.5, 0.5]}, "image_mean"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNext"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_its_key(stored, said):
    with pytest.raises(ValueError, match=f"hf:mine.*{said}"):
        read_processor(stored, "dinov2", "hf:mine")
