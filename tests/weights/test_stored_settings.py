"""A public model is fed, scored and named as its own library does it, or is refused by the setting's name."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf

import localformer
from tests.support import command, image_folder, refusal, result, rows


def save_vit(logits, **settings):
    """A ViT of `transformers` that gives these logits for every image."""
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=len(logits), **settings)
    model = transformers.ViTForImageClassification(config)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor(logits)
    model.save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(json.dumps({"size": 8}))


def save_resnet(about=None, **settings):
    save_for_hf(timm.create_model("test_resnet", num_classes=3), "net", safe_serialization=True)
    config = json.loads(Path("net/config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": [3, 32, 32], **(about or {})}
    Path("net/config.json").write_text(json.dumps(config | settings))


def predicted(source):
    Image.new("RGB", (8, 8)).save("image.png")
    command("predict", f"checkpoint={source}", "images=image.png", "out=out.csv")
    return rows("out.csv")[0]


def evaluate(source, folder):
    command(
        "eval_extrapolation", f"checkpoint={source}", f"dataset.root={folder}", f"run_dir=scores of {folder}"
    )
    return result(f"scores of {folder}")["cells"][0]["top1"]


@pytest.mark.parametrize(
    ("problem_type", "logits", "column", "score", "refused"),
    [
        (None, [3, 2.9], "probability", 0.525, None),
        ("multi_label_classification", [3, 2.9, -3], "probability", 0.953, None),
        (None, [3.0], "probability", 0.953, "num_labels=1"),
        ("regression", [3, 2.9], "value", 3, "problem_type=regression"),
    ],
)
def test_each_kind_of_head_is_scored_as_by_the_pipeline(problem_type, logits, column, score, refused):
    save_vit(logits, problem_type=problem_type)
    row = predicted("hf:vit")
    assert (row["label"], float(row[column])) == ("LABEL_0", pytest.approx(score, abs=1e-3))
    if refused:
        assert refused in refusal(evaluate, "hf:vit", image_folder("images", 1, {"LABEL_0": (0, 0, 0)}))


def test_an_export_keeps_its_kind_of_head():
    save_vit([3, 2.9, -3], problem_type="multi_label_classification")
    command("export", "checkpoint=hf:vit", "out=exported", "format=hub")
    assert localformer.load("timm:local-dir:exported").problem_type == "multi_label_classification"


def test_a_folder_that_could_be_two_classes_is_refused_with_both():
    save_vit([3.0, 2, 1], id2label={0: "crane", 1: "stork", 2: "Crane"})
    said = refusal(evaluate, "hf:vit", image_folder("cranes", 1, {"crane": (0, 0, 0)}))
    assert "output 0 (crane) and output 2 (Crane)" in said
    assert evaluate("hf:vit", image_folder("storks", 1, {"stork": (0, 0, 0)})) == 0


def test_a_processor_within_a_whole_one_comes_first():
    save_vit([1.0, 2])
    Path("vit/processor_config.json").write_text(
        json.dumps({"image_processor": {"size": 8, "image_std": 0.1}})
    )
    assert localformer.load("hf:vit").preprocess.std == pytest.approx((0.1,) * 3)


@pytest.mark.parametrize(
    "setting",
    [{"id2label": {"0": "a", "2": "b"}}, {"head_dim": 4}, {"quantization_config": {"bits": 4}}],
    ids=str,
)
def test_a_setting_of_transformers_that_cannot_be_followed_is_named(setting):
    save_vit([1.0, 2])
    Path("vit/config.json").write_text(json.dumps(json.loads(Path("vit/config.json").read_text()) | setting))
    with pytest.raises(ValueError, match=next(iter(setting))):
        localformer.load("hf:vit")


def test_timms_labels_may_be_a_sparse_dict_with_descriptions():
    save_resnet(label_names={2: "c", 0: "a"}, label_descriptions={"a": "ant", "c": "cat"})
    assert localformer.load("timm:local-dir:net").classes == ["ant", "<unmapped:1>", "cat"]
    assert predicted("timm:local-dir:net")["label"] in ("ant", "<unmapped:1>", "cat")
    evaluate("timm:local-dir:net", image_folder("images", 1, {"c": (0, 0, 0)}))
    assert [row["images"] for row in rows("scores of images/per_class.csv")] == ["0", "0", "1"]


@pytest.mark.parametrize(
    "about",
    [
        {"crop_mode": "border", "crop_pct": 0.9},
        {"crop_mode": "squash", "interpolation": "nearest"},
        {"crop_pct": 1.15},
        {"input_size": [3, 48, 32]},
        {"mean": [0.4], "std": [0.2]},
    ],
    ids=str,
)
def test_pixels_are_those_of_timm(about):
    save_resnet(about)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 62, 3), dtype=np.uint8))
    theirs = create_transform(**resolve_model_data_config(timm.create_model("local-dir:net")))
    ours = localformer.load("timm:local-dir:net")
    torch.testing.assert_close(ours.preprocess(image), theirs(image), atol=1e-5, rtol=0)
    assert ours.pretrained_cfg["crop_mode"] == about.get("crop_mode", "center")


@pytest.mark.parametrize(
    "about", [{"interpolation": "random"}, {"crop_mode": "tile"}, {"mean": [0, 0]}], ids=str
)
def test_a_setting_of_timm_that_cannot_be_followed_is_named(about):
    save_resnet(about)
    with pytest.raises(ValueError, match=f"has {next(iter(about))}="):
        localformer.load("timm:local-dir:net")
