"""`localformer-features`, on a tiny random DINOv2."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf
from torch.testing import assert_close

import localformer
from tests.support import TINY, command, refusal, tiny_dinov2, train

WINDOWS = ("method=windows", "model.window=16", "model.pool=4")


def save(name, size=(30, 22), seed=0):
    (path := Path("my images", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
        path
    )


def features(*words):
    command("features", "checkpoint=hf:dino", "images=my images", "out=out", *words)


def found(name="a.png"):
    return torch.from_numpy(np.load(f"out/{name}.npy"))


def pixels(mean=0.5, std=0.25):
    values = torch.tensor(np.array(Image.open("my images/a.png"))) / 255
    return ((values - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def dino():
    save("a.png")
    return tiny_dinov2("dino")


@pytest.mark.parametrize("words", [("method=full",), WINDOWS, ("method=tiles",)], ids=lambda words: words[0])
@torch.no_grad()
def test_the_features_are_those_of_transformers(dino, words):
    def maps(x):
        return dino(x).last_hidden_state[0, 5:].T.unflatten(1, (x.shape[2] // 2, -1))

    features(*words)
    if words == WINDOWS:
        localformer.windows.enable(dino, window=16, pool=4)
    if "tiles" in words[0]:  # 11x15 patches, in tiles of at most 8x8
        assert found().shape == (16, 11, 15)
        assert_close(found()[:, 5:, :7], maps(pixels()[..., 10:, :14]), atol=1e-4, rtol=0)
    else:
        assert_close(found(), maps(pixels()), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_vit_that_stays_timms_gets_windows():
    sizes = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2, "init_values": 1.0}
    model = timm.create_model("vit_small_patch16_dinov3", **sizes).eval()
    save_for_hf(model, "v3", model_args=sizes, safe_serialization=True)
    features("checkpoint=timm:local-dir:v3", *WINDOWS)
    localformer.windows.enable(model, window=16, pool=4)
    x = pixels(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    assert_close(found(), model.forward_features(x)[0, 5:].T.unflatten(1, (11, 15)), atol=1e-4, rtol=0)


def test_a_model_keeps_the_windows_and_the_curve_that_it_was_trained_with():
    words = "model=localformer_nano", "dataset=digits", "flatten=morton", "model.window=8", "model.pool=3"
    train(*words, *TINY, "train.max_steps=1", "run_dir=run")
    save("a.png", (32, 32))
    features("checkpoint=run", "method=windows")
    model = localformer.load("run", image_size=32)
    x = pixels(model.preprocess.mean, model.preprocess.std)
    assert_close(found(), model.forward_intermediates(x, 1, norm=True)[1][0][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "grid"), [("scale=0.5", [5, 8]), ("longest_side=62", [21, 31])])
def test_the_record_maps_the_grid_to_the_whole_image(size, grid):
    save("a.png", (31, 21))
    features(size)
    record = json.loads(Path("out/a.png.json").read_text())
    assert list(found().shape[1:]) == record["grid"] == grid
    assert np.multiply(record["pixels_per_cell"], grid) == pytest.approx(record["image_size"]) == [21, 31]


def test_a_real_folder_is_done_once_and_its_unreadable_files_are_listed():
    for name, size in (("a.JPG", (8, 40)), ("été 2/a.png", (1, 1)), (".hidden.png", (8, 8))):
        save(name, size)
    Path("my images/notes.txt").touch()
    Path("my images/broken.jpg").write_text("no image")
    out = Path("my images/out")

    def run(*words):
        message = refusal(features, f"out={out}", *words)
        assert "1 of 4 images" in message and "broken.jpg" in message
        return {str(path.relative_to(out)): path.stat().st_ino for path in out.rglob("*.npy")}

    first = run()
    assert set(first) == {"a.png.npy", "a.JPG.npy", "été 2/a.png.npy"}
    assert run("previews=true") == first
    assert Image.open(out / "a.JPG.pca.png").size == (16, 80)
    before, preview = np.load(out / "a.png.npy"), (out / "a.png.pca.png").read_bytes()
    save("a.png", seed=1)
    assert run("previews=true")["a.JPG.npy"] == first["a.JPG.npy"]
    assert not np.allclose(np.load(out / "a.png.npy"), before)
    assert (out / "a.png.pca.png").read_bytes() != preview


def test_a_folder_holds_the_features_of_one_set_of_settings():
    features(*WINDOWS)
    for words in (["method=full"], [*WINDOWS, "model.pool=8"], [*WINDOWS, "longest_side=20"]):
        assert "were made with" in refusal(features, *words)
    tiny_dinov2("dino", seed=1)
    assert "made with weights=" in refusal(features, *WINDOWS)
    Path("my images/a.png").rename("my images/b.png")
    features("overwrite=true")
    assert [path.name for path in Path("out").glob("*.npy")] == ["b.png.npy"]


def test_features_that_were_cut_short_are_made_again_and_edited_ones_are_kept():
    features()
    whole = (file := Path("out/a.png.npy")).read_bytes()
    for length in (0, 60, len(whole) - 4):
        file.write_bytes(whole[:length])
        features()
        assert file.read_bytes() == whole
    for mine in (found().numpy()[:3], {"pickled": 1}):
        np.save(file, mine)
        edited = file.read_bytes()
        assert "a.png.npy is not from localformer-features" in refusal(features)
        assert file.read_bytes() == edited


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["method=tile"], "tiles"),
        (["scale=0"], "scale"),
        (["scale=2", "longest_side=20"], "not both"),
        (["method=full", "model.window=16"], "for method=windows"),
        (["method=full", "tile=8"], "for method=tiles"),
        (["method=tiles", "tile=1"], "less than one patch"),
        (["method=tiles", "tile=600"], "512 or less"),
        (["method=full", "longest_side=800"], "a.png would have 117,200 patches"),
        (["longest_side=60000"], "method=tiles takes up to 524,288"),
        (["method=windows", "model.keys=20"], "more than window=256"),
        (["out=my images"], "not from localformer-features"),
        (["out=my images/a.png"], "is a file"),
        (["checkpoint=timm:local-dir:resnet"], "not a ViT"),
    ],
)
def test_bad_settings_are_refused(words, message):
    save_for_hf(timm.create_model("test_resnet"), "resnet", safe_serialization=True)
    assert message in refusal(features, *words)
    assert not Path("out").exists()
