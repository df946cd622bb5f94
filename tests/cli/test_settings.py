import subprocess
import sys
from pathlib import Path

import pytest

from localformer.cli.settings import compose
from localformer.config.checks import choices
from localformer.config.families import PRESETS
from localformer.curves.names import BUILT_IN
from localformer.runs.finding import run_path
from tests.support import DIGITS, REPO, refusal, result, train


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["train.epoch=3"], "Did you mean train.epochs?"),
        (["+train.epoch=3"], "Did you mean train.epochs?"),
        (["epochs=3"], "Did you mean train.epochs?"),
        (["modle=vit_b16"], "Did you mean model?"),
        (["model=Localformer_B16"], "Did you mean localformer_b16?"),
        (["flatten=gosper"], "hilbert, local2, morton"),
        (["train.epochs=many"], "train.epochs"),
        (["train.epochs=0"], "from 1 to"),
        (["optimizer.lr=nan"], "optimizer.lr"),
        (["train.precision=bfloat16"], "bf16"),
        (["model=vit_s14", "dataset=cifar10"], "such as 28"),
        (["model=vit_b16", "model.pointwise=true"], "localformer_*"),
        (["train.batch_size=2", "train.devices=4"], "global batch"),
        (["model=timm:resnet18"], "model=timm model.name=resnet18"),
        (["model=timm"], "model.name=..."),
        (["imports=[nowhere]"], "no module nowhere"),
        (["dataset.image_size=4096"], "65,536 tokens"),
        (["dataset.image_size=[1,2,3]"], "[height,width]"),
        (["optimizer.groups.new.lr_scale=2"], "+optimizer.groups.new"),
        (["dataset=folder"], "dataset.root=FOLDER"),
        (["-m", *DIGITS, "seed=0,1", "run_dir=one"], "share one folder"),
        (["-m", *DIGITS, "train.epochs=1,0"], "train.epochs=0"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(arguments, fix):
    assert fix in refusal(train, *arguments)
    assert not Path("runs/digits").exists()


def test_every_model_and_curve_has_its_config():
    assert choices("model") == sorted([*PRESETS, "timm"])
    assert choices("flatten") == sorted([*BUILT_IN, "local2", "shuffle", "shuffled_rows"])


def test_recipes_and_default_orders():
    assert [compose("train_cls", [f"model={name}_b16"]).flatten.name for name in ("vit", "localformer")] == [
        "zigzag",
        "hilbert",
    ]
    assert compose("train_cls", ["flatten=zigzag"]).flatten.name == "zigzag"
    epochs = [
        compose("train_cls", [f"model=vit_{size}", "dataset=cifar10"]).train.epochs for size in ("t2", "nano")
    ]
    assert epochs == [300, 4]


def test_a_runs_name_follows_what_affects_its_result():
    def name(*arguments):
        return run_path(compose("train_cls", list(arguments))).name

    assert name() == name("flatten=hilbert", "train.devices=4", "data_dir=/x", "optimizer.lr=0.001")
    assert name("optimizer.lr=0.002") != name() != name("seed=1")
    # Stored runs are found by these names.
    assert name("model.identity_start=false") == "localformer_b16-hilbert-e9c71af6-seed0"
    assert name(*DIGITS, "model.identity_start=false") == "localformer_nano-hilbert-4cc7b628-seed0"
    assert name() == "localformer_b16-hilbert-7ebaa7d4-seed0"


def test_paths_are_taken_as_typed():
    train(*DIGITS, "train.max_steps=1", "run_dir=mes essais (é), lr=1/it's")
    assert result("mes essais (é), lr=1/it's")["step"] == 1


@pytest.mark.parametrize(
    ("argument", "shown"), [("--help", "localformer_nano"), ("sed=1", "Did you mean seed")]
)
def test_help_and_errors_do_not_wait_for_torch(argument, shown):
    done = subprocess.run(
        [sys.executable, "-Ximporttime", REPO / "train_cls.py", argument], capture_output=True, text=True
    )
    assert shown in done.stdout + done.stderr
    assert "| torch\n" not in done.stderr.replace("  ", "").replace("|torch", "| torch")
    assert "hydra" in done.stderr


def test_text_stays_as_typed():
    words = ["slurm.account=2024_017", "wandb.group=2026_12_26", "slurm.qos=1e3", "+slurm.sbatch.wckey=1_0"]
    config = compose(
        "train_seg",
        [*words, "dataset=digit_scenes", "dataset.num_classes=3", "dataset.classes=[1_0,1.50,true]"],
    )
    assert (config.slurm.account, config.wandb.group, config.slurm.qos) == ("2024_017", "2026_12_26", "1e3")
    assert (config.slurm.sbatch, config.dataset.classes) == ({"wckey": "1_0"}, ["1_0", "1.50", "true"])


def test_a_loop_of_links_is_named():
    Path("loop").symlink_to("loop")
    assert "loop of links" in refusal(train, *DIGITS, "runs_dir=loop")
