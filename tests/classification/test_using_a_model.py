import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import localformer
from localformer.data.datasets import read_digits
from tests.support import (
    DIGITS,
    assert_same_weights,
    checkpoint,
    command,
    image_folder,
    metrics,
    refusal,
    result,
    rows,
    train,
)


def test_a_run_leaves_its_record(trained):
    assert {"config.yaml", "train.log", "metrics.jsonl", "last.pt", "curves.png", "confusion.png"} <= {
        p.name for p in trained.iterdir()
    }
    assert {"format_version", "top5", "config", "commit", "versions", "hardware", "wall_seconds"} <= set(
        result(trained)
    )
    assert result(trained)["top1"] > 50


def test_load_and_predict_give_the_recorded_accuracy(trained):
    val, model = read_digits().val, localformer.load(trained / "last.pt")
    logits = model(torch.stack([model.preprocess(val.image(i)) for i in range(len(val))]))
    assert not model.training
    assert 100 * (logits.argmax(1).numpy() == val.labels).mean() == pytest.approx(result(trained)["top1"])

    Path("my digits").mkdir()
    for i in range(len(val)):
        val.image(i).save(f"my digits/{i:03}.PNG")
    command("predict", f"checkpoint={trained}", "images=my digits", "out=new/labels.csv")
    written = rows("new/labels.csv")
    assert list(written[0]) == ["path", "label", "probability"]
    assert [int(row["label"]) for row in written] == logits.argmax(1).tolist()
    assert [float(row["probability"]) for row in written] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=1e-4
    )


def test_predict_writes_the_other_images_with_their_features_and_lists_a_broken_one(trained):
    (image_folder("images") / "red/1.png").write_text("no image")
    words = (
        f"checkpoint={trained}",
        "images=images",
        "out=out.csv",
        "top_k=3",
        "features=f.npy",
        "batch_size=1",
    )
    assert "red/1.png" in refusal(command, "predict", *words)
    written, model = rows("out.csv"), localformer.load(trained)
    images = torch.stack([model.preprocess(Image.open(row["path"])) for row in written])
    best = model(images).softmax(1).topk(3)
    assert len(written) == 11
    assert [int(row["label_3"]) for row in written] == best.indices[:, 2].tolist()
    assert [float(row["probability_2"]) for row in written] == pytest.approx(
        best.values[:, 1].tolist(), abs=1e-4
    )
    features = model.forward_head(model.forward_features(images), pre_logits=True)
    np.testing.assert_allclose(np.load("f.npy"), features.detach(), atol=1e-4)


def test_predict_replaces_only_its_own_unedited_files(trained):
    words = ("predict", f"checkpoint={trained}", f"images={image_folder('pets', 1)}")
    mine = "path,label,probability\nmine.jpg,cat,1\n"
    for name in ("pets.csv", "mine.npy"):
        Path(name).write_text(mine)
    for word, name in (
        ("out=pets.csv", "pets.csv"),
        ("features=pets.npy", "pets.csv"),
        ("features=mine.npy", "mine.npy"),
    ):
        assert f"{name} is not from localformer-predict" in refusal(command, *words, word)
    assert {path.name: path.read_text() for path in Path().glob("*.*")} == {
        "pets.csv": mine,
        "mine.npy": mine,
    }
    command(*words, "out=pets.csv", "overwrite=true")
    command(*words, "out=pets.csv", "top_k=2")
    assert [len(row) for row in rows("pets.csv")] == [5, 5, 5]
    Path("pets.csv").write_text(edited := Path("pets.csv").read_text().replace("pets/red", "pets/RED"))
    assert "overwrite=true" in refusal(command, *words, "out=pets.csv")
    assert Path("pets.csv").read_text() == edited


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["model=timm", "model.name=convnext_atto"], "cannot take images of 8x8"),
        (["model=vit_nano", "+model.extra.img_size=16"], "cannot take images of 8x8"),
        (["model=timm", "model.name=test_vit", "dataset.image_size=60"], "a multiple of 16, such as 64"),
        (["model=vit_nano", "+model.extra.num_classes=3"], "Drop model.extra.num_classes"),
        (["model=vit_nano", "+model.extra.in_chans=1"], "Drop model.extra.in_chans"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_refused(words, said):
    assert said in refusal(train, "dataset=digits", *words)


def test_a_file_name_is_no_formula(trained):
    Image.new("RGB", (8, 8)).save("=1+1.png")
    command("predict", f"checkpoint={trained}", "images==1+1.png", "out=out.csv")
    assert rows("out.csv")[0]["path"] == "'=1+1.png"


def test_a_localformer_keeps_to_its_curve(trained):
    with pytest.raises(ValueError, match="trained on the hilbert curve"):
        localformer.load(trained, flatten="zigzag")


def test_a_checkpoint_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return Path.mkdir, (Path("ran"),)

    torch.save({"format_version": 1, "model": Payload()}, "last.pt")
    with pytest.raises(ValueError, match=r"last\.pt"):
        localformer.load("last.pt")
    assert not Path("ran").exists()


def test_a_later_format_asks_for_an_upgrade(trained):
    torch.save(checkpoint(trained) | {"format_version": 99}, "last.pt")
    with pytest.raises(ValueError, match="Upgrade"):
        localformer.load("last.pt")


def test_init_starts_from_the_weights(trained):
    train(*DIGITS, f"init={trained}", "train.max_steps=1", "optimizer.lr=1e-9", "run_dir=run")
    assert (metrics("run")[0]["step"], metrics("run")[0]["top1"]) == (0, result(trained)["top1"])
    assert_same_weights("run", trained, atol=1e-6)


def test_init_says_what_it_changes(trained, capsys):
    own = ("dataset=folder", f"dataset.root={image_folder('images', 5)}", "dataset.image_size=16")
    train(
        "model=localformer_nano", "flatten=morton", *own, f"init={trained}", "train.epochs=2", "run_dir=run"
    )
    said = capsys.readouterr().out
    for change in ("trained on the hilbert curve", "The head is new", "from 4x4 to 8x8"):
        assert change in said
    assert localformer.load("run").classes == ["blue", "green", "red"]


def test_weights_that_do_not_fit_are_an_error(trained):
    assert "aggregator.depthwise.weight has no place" in refusal(
        train, "model=vit_nano", "dataset=digits", f"init={trained}"
    )


def test_a_changed_folder_is_not_taken_for_the_finished_run():
    run = (
        "model=vit_nano",
        "dataset=folder",
        f"dataset.root={image_folder('images', 5)}",
        "train.max_steps=1",
    )
    train(*run)
    before = Path("images/red/0.png").read_bytes()
    shutil.copy("images/blue/0.png", "images/red/0.png")
    assert "other data" in refusal(train, *run)
    Path("images/red/0.png").write_bytes(before)
    shutil.copy("images/red/0.png", "images/red/new.png")
    assert "other data" in refusal(train, *run)


def test_the_headline_command_takes_real_steps(imagenet_sample):
    for number, folder in enumerate(sorted((imagenet_sample / "val").iterdir())[:4]):
        shutil.copytree(folder, Path("root/train", folder.name))
        if number < 2:
            shutil.copytree(folder, Path("root/val", folder.name))
    train(
        "model=localformer_b16",
        "flatten=hilbert",
        "dataset.root=root",
        "train.batch_size=3",
        "train.max_steps=2",
        "+model.extra.depth=1",
    )
    [folder] = Path("runs/imagenet").iterdir()
    assert (result(folder)["step"], checkpoint(folder)["model"]["pos_embed"].shape[-2:]) == (2, (197, 768))
    assert result(folder)["config"]["augment"]["rand_augment"] == "rand-m9-mstd0.5-inc1"
