"""The scripts in analysis/, and the numbers that they save."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import localformer
from drawing.layers import default_layers
from drawing.shapes import toy_image
from localformer.measures import Cka, degrid, gram
from tests.support import REPO, image_folder, make, refusal, rows, script, train


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a vit")
    train("model=vit_nano", "flatten=hilbert", "dataset=digits", "train.max_steps=2", f"run_dir={folder}")
    return folder


def inputs(model, folder):
    return torch.stack([model.preprocess(Image.open(path)) for path in sorted(folder.rglob("*.png"))])


@pytest.mark.parametrize(
    ("name", "figure", "curves"),
    [
        ("folding", 2, {"zigzag", "hilbert"}),
        ("degrid", 3, {"zigzag", "hilbert", "morton"}),
        ("toy_shapes", 4, set()),
        ("any_size", 11, set()),
    ],
)
def test_the_curve_study_is_drawn(name, figure, curves, monkeypatch):
    pages, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda page, *a, **k: pages.append(page) or save(page, *a, **k))
    script(f"analysis/{name}.py")
    assert Path(f"results/figures/figure{figure}.pdf").read_bytes().startswith(b"%PDF")
    panels = [axes for axes in pages[0].axes if axes.get_label() != "<colorbar>"]
    assert len(panels) >= 2
    assert all(axes.has_data() for axes in panels)
    texts = " ".join(text.get_text() for text in pages[0].findobj(Text))
    assert all(curve in texts for curve in curves)
    drawn = [
        np.array(lines.get_segments())
        for axes in panels
        for lines in axes.collections
        if isinstance(lines, LineCollection)
    ]
    if name == "any_size":  # a Hilbert curve takes unit steps and passes each cell once
        assert drawn
        for steps in drawn:
            assert (np.abs(steps[:, 1] - steps[:, 0]).sum(1) == 1).all()
            assert len(np.unique(steps[:, 0], axis=0)) == len(steps) == (steps.max((0, 1)) + 1).prod() - 1
    if name == "toy_shapes":
        shown = [image.get_array() for axes in panels for image in axes.images]
        assert any(np.array_equal(each, toy_image("circle", True, len(each))) for each in shown)
    if name == "degrid":
        shown = [image.get_array() for axes in panels for image in axes.images]
        assert any(np.allclose(each, degrid(localformer.order("hilbert", 8, 8), (8, 8))) for each in shown)


def test_a_curve_is_drawn_over_any_image_but_never_replaces_it():
    Image.new("CMYK", (50, 31), (0, 255, 255, 0)).save("My Föto.JPG")
    script("analysis/draw_curve.py", "My Föto.JPG", "--flatten", "Morton", "--grid", 3, 5, "--out=.")
    assert (np.asarray(Image.open("curve.png").convert("RGB")) == (255, 0, 0)).all(2).mean() > 0.05
    assert "overwrite" in refusal(script, "analysis/draw_curve.py", "curve.png", "--out=.")


@torch.no_grad()
def test_token_similarity_and_its_control(trained, vit):
    images = image_folder("images")
    script("analysis/token_similarity.py", trained, vit, "--images=images", "--batch-size=5")
    saved, model = np.load("results/figures/figure1.npz"), localformer.load(trained)
    tokens = model.forward_intermediates(
        inputs(model, images), [3], output_fmt="NLC", intermediates_only=True
    )[0][:, localformer.order("hilbert", 4, 4)]
    direct = torch.cosine_similarity(tokens[:, None], tokens[:, :, None], dim=-1).mean(0)
    np.testing.assert_allclose(
        saved["localformer_nano (hilbert) | in its hilbert order | blocks.3"], direct, atol=1e-5
    )
    cells = localformer.order("hilbert", 4, 4).numpy()
    control = saved["vit_nano (hilbert) | control: displayed in zigzag order | blocks.3"]
    np.testing.assert_array_equal(
        control[cells][:, cells], saved["vit_nano (hilbert) | in its hilbert order | blocks.3"]
    )


@torch.no_grad()
def test_cka_compares_models_on_the_same_images(trained, vit):
    images, direct = image_folder("images"), Cka()
    script("analysis/cka.py", trained, "--images=images", "--against", vit, "--layers", "head")
    models = map(localformer.load, (trained, vit))
    direct.add({i: gram(model(inputs(model, images))) for i, model in enumerate(models)})
    found = [float(line["cka"]) for line in rows("results/figures/figure8.csv")]
    assert found == pytest.approx(direct.matrix().flatten().tolist(), abs=1e-5)
    wrong = ("--images=images", "--layers", "block.1", "--against")
    assert "Did you mean blocks.1" in refusal(script, "analysis/cka.py", trained, *wrong)


@pytest.mark.parametrize(
    ("name", "count"), [("resnet50", 17), ("wide_resnet50_2", 17), ("convnext_atto", 13)]
)
def test_a_cnns_layers_are_its_stem_and_blocks(name, count):
    with torch.device("meta"):
        assert len(default_layers(timm.create_model(name))) == count


def test_position_similarity_through_make(vit):
    Path("analysis").symlink_to(REPO / "analysis")
    done = make("figure10", f"CHECKPOINTS='{vit}'", "ARGS=--size 12")
    assert done.returncode == 0, done.stderr
    saved = {key.partition(" | ")[2]: maps for key, maps in np.load("results/figures/figure10.npz").items()}
    table = localformer.load(vit).pos_embed.detach()[0, -16:]
    np.testing.assert_allclose(
        saved["as trained"][0, 0].ravel(), torch.cosine_similarity(table[5], table), atol=1e-6
    )
    assert saved["grid"].shape == (2, 2, 6, 6)
    assert not np.allclose(saved["sequence, zigzag"], saved["sequence, hilbert"], atol=0.1)
