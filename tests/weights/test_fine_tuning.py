"""`init=` from weights in the format of `transformers`, and the recipe that it brings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import localformer
from localformer.classification.task import fit_probe
from localformer.cli.settings import compose
from localformer.data.datasets import read_digits
from localformer.runs.finding import run_path
from tests.support import (
    DIGITS,
    FULL_AUGMENTATION,
    MIXING,
    TINY,
    checkpoint,
    command,
    image_folder,
    metrics,
    refusal,
    result,
    rows,
    stop_at,
    train,
)

SIZE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
OWN = ("model=localformer_nano", *TINY, "dataset=folder", "dataset.root=images")


@pytest.fixture(scope="module")
def wide_vit(tmp_path_factory):
    """A ViT for 16x36 images in several shards, with an image and its logits."""
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **SIZE, intermediate_size=16, image_size=[16, 36], num_labels=3, initializer_range=0.5
    )
    model, folder = transformers.ViTForImageClassification(config).eval(), tmp_path_factory.mktemp("wide")
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 36})
    model.save_pretrained(folder, max_shard_size="2KB")
    processor.save_pretrained(folder)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
    return folder, image, model(processor(image, return_tensors="pt").pixel_values).logits


def test_a_rectangular_vit_loads_from_shards_and_from_torchs_format(wide_vit):
    from safetensors.torch import load_file

    folder, image, logits = wide_vit
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1
    shutil.copytree(folder, "old", ignore=shutil.ignore_patterns("model*"))
    torch.save(
        {key: value for path in shards for key, value in load_file(path).items()}, "old/pytorch_model.bin"
    )
    for source in (folder, "old"):
        model = localformer.load(f"hf:{source}", "hilbert")
        torch.testing.assert_close(model(model.preprocess(image)[None]), logits, atol=1e-4, rtol=0)

    class Payload:
        def __reduce__(self):
            return Path.mkdir, (Path("ran"),)

    torch.save({"x": Payload()}, "old/pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin"):
        localformer.load("hf:old")
    assert not Path("ran").exists()


def test_fine_tuning_on_rectangles_starts_from_a_fitted_head(wide_vit):
    image_folder("images", 5)
    augmented = (*FULL_AUGMENTATION, *MIXING, "augment.padding=2")
    train(*OWN, *augmented, f"init=hf:{wide_vit[0]}", "dataset.image_size=[12,20]", "run_dir=run")
    assert (metrics("run")[0]["step"], metrics("run")[0]["top1"], result("run")["top1"]) == (0, 100, 100)
    model = localformer.load("run")
    assert model.preprocess(wide_vit[1]).shape == (3, 12, 20)
    command("eval_extrapolation", "checkpoint=run", "run_dir=out")
    assert [(cell["size"], cell["top1"]) for cell in result("out")["cells"]] == [("12x20", 100)]


def test_layer_scale_stays_a_parameter_and_changed_weights_are_noticed():
    import transformers

    def save(seed):
        torch.manual_seed(seed)
        config = transformers.Dinov2Config(**SIZE, mlp_ratio=2, image_size=16, layerscale_value=1e-3)
        transformers.Dinov2Model(config).save_pretrained("dino")
        processor = {
            "size": {"shortest_edge": 16},
            "crop_size": 16,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        Path("dino/preprocessor_config.json").write_text(json.dumps(processor))

    save(0)
    image_folder("images", 5)
    words = (
        *OWN,
        "init=hf:dino",
        "dataset.image_size=16",
        "train.max_steps=1",
        "dataset.mean=[0.1,0.2,0.3]",
        "run_dir=run",
    )
    train(*words)
    assert checkpoint("run")["model"]["blocks.0.ls1.gamma"].tolist() == pytest.approx([1e-3] * 8, abs=1e-4)
    assert checkpoint("run")["preprocessing"]["mean"] == (0.1, 0.2, 0.3)
    command("predict", "checkpoint=hf:dino", "images=images", "features=f.npy")
    assert (np.load("f.npy").shape, list(rows("f.csv")[0])) == ((15, 8), ["path"])
    save(1)
    assert "other weights" in refusal(train, *words)


def test_another_run_under_the_same_path_is_noticed(trained):
    shutil.copytree(trained, "start")
    words = (*DIGITS, "init=start", "train.max_steps=1")
    train(*words, "run_dir=run")
    shutil.copy("run/last.pt", "start")
    assert "other weights" in refusal(train, *words, "run_dir=run")


def test_init_brings_its_recipe_unless_the_user_or_an_experiment_has_one():
    def recipe(*words):
        config = compose("train_cls", ["init=hf:any", *words])
        return config.optimizer.lr, config.optimizer.layer_decay, config.train.fit_head

    assert recipe() == (3e-5, 0.75, True)
    assert recipe("optimizer.lr=1e-4") == (1e-4, 0.75, True)
    assert recipe("init_recipe=none") == (1e-3, 1, False)
    assert recipe("experiment=localformer_b16_384") == (1e-5, 1, False)


def test_a_folder_has_a_recipe_of_its_own(wide_vit):
    image_folder("images", 5)
    new = compose("train_cls", (*OWN, f"init=hf:{wide_vit[0]}", "dataset.image_size=8"))
    assert (new.train.warmup_epochs, new.train.warmup_steps, new.train.keep_best) == (0, 200, True)


def test_a_short_run_on_a_folder_climbs_no_faster_than_a_long_one(wide_vit):
    image_folder("images", 5)
    train(*OWN, f"init=hf:{wide_vit[0]}", "dataset.image_size=8", "train.epochs=4", "run_dir=run")
    rates = [line["lr"] for line in metrics("run") if "lr" in line]
    assert rates == pytest.approx([1e-4 * steps / 200 for steps in (0, 1, 2, 1)])


def test_a_fine_tuned_folder_stands_for_its_better_weights(trained, capsys):
    def is_the_start(source):
        return torch.equal(localformer.load(source).head.weight, checkpoint(trained)["model"]["head.weight"])

    words, start = (*DIGITS, f"init={trained}", "train.max_steps=1"), result(trained)["top1"]
    for _ in range(2):
        train(*words, "optimizer.lr=0.5", "run_dir=run")
        said = capsys.readouterr().out
        assert f"top-1 {result('run')['top1']:.2f}, top-5" in said
        assert (
            f"top-1 {start:.2f} on 360 images, chosen on validation (best.pt, from step 0). load(RUN) opens"
            in said
        )
    assert (result("run")["chosen"], result("run")["top1"] < start) == ("best.pt", True)
    assert (is_the_start("run"), is_the_start("run/last.pt")) == (True, False)
    command("eval_extrapolation", "checkpoint=run", "run_dir=scored")
    assert result("scored")["cells"][0]["top1"] == start
    command("export", "checkpoint=run", "out=hub", "format=hub")
    assert is_the_start("timm:local-dir:hub")

    further = (*DIGITS, "init=run", "train.max_steps=2", "runs_dir=further")
    stop_at(1, *further)
    shutil.rmtree("run")
    train(*further)
    assert "Resuming after step 1" in capsys.readouterr().out
    train(*words, "optimizer.lr=1e-9", "run_dir=same")
    assert result("same")["chosen"] == "last.pt"


def test_a_curve_that_is_not_given_follows_the_weights(capsys):
    def curve(source, *more):
        return compose("train_cls", [*DIGITS, f"init={source}", *more]).flatten.name

    short = ("dataset=digits", *TINY, "train.max_steps=2")
    train("model=localformer_nano", *short, "flatten=zigzag", "run_dir=rows")
    train("model=vit_nano", *short, "run_dir=plain")
    command("export", "checkpoint=rows", "out=hub", "format=hub")
    for source in ("rows", shutil.copy("rows/last.pt", "alone.pt"), "timm:local-dir:hub"):
        assert (curve(source), curve(source, "flatten=hilbert")) == ("zigzag", "hilbert")
    assert curve("plain") == "hilbert"  # a plain ViT's weights fit every curve
    words = ("model=localformer_nano", *short, "init=rows")
    stop_at(1, *words)
    assert metrics(run_path(compose("train_cls", words)))[0]["top1"] == result("rows")["top1"]
    shutil.rmtree("rows")
    train(*words)
    assert "Resuming after step 1" in capsys.readouterr().out


@pytest.mark.parametrize("classes", [2, 4])
def test_a_fitted_head_is_about_as_sure_as_it_is_right(classes):
    rng = np.random.default_rng(0)
    labels = np.arange(2060) % classes
    features = 5 + 3 * (rng.normal(size=(len(labels), 96)) + 0.15 * rng.normal(size=(classes, 96))[labels])
    weight, bias = fit_probe(features[:60], labels[:60], classes)
    chances, guesses = torch.from_numpy(features[60:] @ weight.T + bias).softmax(1).max(1)
    accuracy = (guesses.numpy() == labels[60:]).mean()
    assert accuracy > 1 / classes + 0.15
    assert float(chances.mean()) == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 1, 2, 2]])
def test_a_head_is_fitted_to_classes_of_one_image(labels):
    features = np.eye(3)[labels]
    weight, bias = fit_probe(features, np.array(labels), 3)
    assert (features @ weight.T + bias).argmax(1).tolist() == labels


def test_per_class_counts_are_those_of_the_predictions_and_chance_is_said(capsys):
    train(*DIGITS, *TINY, "train.max_steps=1", "run_dir=run")
    assert "near chance" in capsys.readouterr().out
    model, val = localformer.load("run"), read_digits().val
    guesses = model(torch.stack([model.preprocess(val.image(i)) for i in range(len(val))])).argmax(1).numpy()
    expected = [((val.labels == c).sum(), ((val.labels == c) & (guesses == c)).sum()) for c in range(10)]
    assert [(int(row["images"]), int(row["correct"])) for row in rows("run/per_class.csv")] == expected


def test_a_stated_range_is_stored_and_used_by_predictions():
    for name, level in {"dark": 500, "bright": 3500}.items():
        Path("images", name).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(np.full((8, 8), level + i, np.uint16)).save(f"images/{name}/{i}.png")
    words = (*OWN, "dataset.image_size=8", "optimizer.lr=0.03", "run_dir=run")
    assert "dataset.pixel_range" in refusal(train, *words)
    train(*words, "dataset.pixel_range=[0,4095]", "train.eval_every=100")
    command("predict", "checkpoint=run", "images=images", "out=out.csv")
    assert all(Path(row["path"]).parent.name == row["label"] for row in rows("out.csv"))
