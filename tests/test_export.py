import json
import resource
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import localformer
import localformer.tools.export
from tests.support import DIGITS, REPO, TINY, command, manuals_script, refusal, train

MODELS = {
    "localformer": ("model=localformer_nano", *TINY, "init={start}", "optimizer.lr=0.05"),
    "mixer": ("model=mixer_nano", "flatten=hilbert", "+model.extra.num_blocks=1"),
    "fpn_mlp": ("model=fpn_mlp_nano", "flatten=hilbert", "+model.extra.widths=[8,8]"),
    "swin": ("model=swin_nano", "flatten=hilbert", "+model.extra.depths=[1]", "+model.extra.num_heads=[2]"),
    "windows": ("model=vit_nano", *TINY, "flatten=hilbert", "model.window=4", "model.pool=4"),
    "scan": (
        "model=scan_nano",
        "+model.extra.embed_dim=8",
        "+model.extra.depth=2",
        "flatten=hilbert+shuffle",
    ),
    "timm": ("model=timm", "model.name=test_resnet"),
}


@pytest.fixture(scope="module", params=MODELS)
def run(request, tmp_path_factory):
    home, short = tmp_path_factory.mktemp(request.param), (DIGITS[1], "train.max_steps=3")
    if request.param == "localformer":
        train("model=vit_nano", *TINY, *short, f"run_dir={home}/start")
    train(
        *(word.format(start=home / "start") for word in MODELS[request.param]), *short, f"run_dir={home}/run"
    )
    return home / "run"


def assert_matches(exported, run):
    model = localformer.load(run)
    for batch in (1, 3):
        images = torch.randn(batch, 3, 8, 8)
        np.testing.assert_allclose(exported(images), model(images).detach(), atol=1e-4)


@torch.no_grad()
def test_timm_opens_a_hub_export_with_its_classes_and_preprocessing(run):
    command("export", f"checkpoint={run}", "out=my model", "format=hub")
    model = timm.create_model("local-dir:my model", pretrained=True).eval()
    assert_matches(model, run)
    data = timm.data.resolve_model_data_config(model)
    assert (tuple(data["input_size"]), tuple(data["mean"]), data["crop_pct"]) == (
        (3, 8, 8),
        (0.3, 0.3, 0.3),
        1,
    )
    assert model.pretrained_cfg["label_names"] == list("0123456789")
    assert "on 360 images" in Path("my model/README.md").read_text()
    assert_matches(localformer.load("timm:local-dir:my model"), run)
    save_for_hf(localformer.load(run), "by timm", safe_serialization=True)
    assert_matches(timm.create_model("local-dir:by timm", pretrained=True).eval(), run)


def test_onnxruntime_runs_an_export_at_any_batch_size(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    command("export", f"checkpoint={run}", "out=model.onnx", "format=onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert_matches(lambda images: session.run(None, {"images": images.numpy()})[0], run)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    assert [path.name for path in Path().glob("[!.]*")] == ["model.onnx"]
    assert not any(
        bytes(folder) in Path("model.onnx").read_bytes() for folder in (REPO, Path(torch.__file__).parent)
    )
    if run.parent.name.startswith("localformer"):
        assert_the_manuals_script_agrees(run)


def assert_the_manuals_script_agrees(run):
    import onnx

    Path("model.onnx").rename("pets.onnx")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(23, 37, 3), dtype=np.uint8)).save(
        "image.jpg"
    )
    model, found = localformer.load(run), manuals_script("own-images.md")
    images = model.preprocess(Image.open("image.jpg"))[None]
    assert found["label"] == model.classes[model(images).argmax()]
    for change in (
        {"crop": 0.7},
        {"crop": 0.7, "round_down": True},
        {"squash": True, "interpolation": "bilinear"},
    ):
        steps, file = replace(model.preprocess, **change), onnx.load("pets.onnx")
        onnx.helper.set_model_props(
            file, {"classes": json.dumps(model.classes), "preprocessing": json.dumps(asdict(steps))}
        )
        onnx.save(file, "pets.onnx")
        np.testing.assert_allclose(
            manuals_script("own-images.md")["images"][0], steps(Image.open("image.jpg")), atol=1e-5
        )


@torch.no_grad()
@pytest.mark.parametrize("run", ["localformer", "scan", "mixer"], indirect=True)
@pytest.mark.parametrize("size", [(12, 12), (4, 16)], ids=["more tokens", "as many tokens"])
def test_timm_opens_a_hub_export_at_another_size_or_says_why_not(run, size):
    command("export", f"checkpoint={run}", "out=out", "format=hub")
    opened = partial(timm.create_model, "local-dir:out", pretrained=True, img_size=size)
    if run.parent.name.startswith("mixer"):
        with pytest.raises(ValueError, match="Drop img_size"):
            opened()
    else:
        images = torch.randn(2, 3, *size)
        torch.testing.assert_close(opened().eval()(images), localformer.load(run, image_size=size)(images))


@torch.no_grad()
def test_a_second_hub_export_keeps_an_edited_card_and_all_files_are_as_readable(trained):
    words, card = ("export", "out=out", "format=hub"), Path("out/README.md")
    command(*words, f"checkpoint={trained}")
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    command(*words, f"checkpoint={REPO}/tests/runs/format2/classifier")
    assert "Trained for 8 steps" in card.read_text()
    card.write_text(edited := card.read_text().replace("An image classifier", "My digits"))
    command(*words, f"checkpoint={trained}")
    assert card.read_text() == edited
    assert_matches(localformer.load("timm:local-dir:out"), trained)
    assert "being exported" in refusal(command, *words, "checkpoint=timm:local-dir:out")
    Path("out/config.json").write_text("{}")
    assert "config.json is not from" in refusal(command, *words, f"checkpoint={trained}")


def test_a_hub_export_that_runs_out_of_room_leaves_nothing(trained):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))  # the weights are larger
    try:
        said = refusal(command, "export", f"checkpoint={trained}", "out=out", "format=hub")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in said
    assert not any(Path().iterdir())


def test_an_export_that_differs_is_not_written_and_a_users_folder_is_not_replaced(trained, monkeypatch):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("mine")
    assert "not from localformer-export" in refusal(
        command, "export", f"checkpoint={trained}", "out=mine", "format=hub"
    )
    Path("mine/model.onnx").write_text("mine")
    assert "overwrite=true" in refusal(
        command, "export", f"checkpoint={trained}", "out=mine/model.onnx", "format=onnx"
    )
    config = localformer.tools.export._config
    monkeypatch.setattr(
        "localformer.tools.export._config",
        lambda saved, model: (
            config(saved, model) | {"model_args": saved.architecture.arguments | {"residual": True}}
        ),
    )
    assert "differ from the model's" in refusal(
        command, "export", f"checkpoint={trained}", "out=out", "format=hub"
    )
    assert [path.name for path in Path().iterdir()] == ["mine"]
