"""Anyone's model and anyone's curve. The commands ask the module what it can do."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import localformer
from localformer.cli.settings import compose
from localformer.models import Localformer
from localformer.models.registry import Abilities, abilities
from localformer.runs.finding import run_path
from localformer.weights.architecture import Architecture
from tests.support import (
    DIGITS,
    REPO,
    TINY,
    checkpoint,
    command,
    image_folder,
    refusal,
    result,
    rows,
    tables,
    train,
)

EXAMPLE = f"imports=[{REPO}/examples/my_ideas.py]"
RESNET = ("model=timm", "model.name=test_resnet", "dataset=digits", "train.max_steps=2")


def test_only_a_plain_vit_says_that_the_order_does_not_matter():
    class Subclass(Localformer):
        pass

    def depends(**switches):
        return Architecture("vit_nano", switches).abilities.depends_on_order

    assert [depends(), depends(window=8), depends(tokens="runs"), depends(aggregator=True)] == [
        False,
        True,
        True,
        True,
    ]
    assert Subclass(aggregator=False, embed_dim=12, depth=1).depends_on_order
    assert abilities(torch.nn.Linear(1, 1)) == Abilities(None, True, (), False, False, False, False)


def test_a_vit_is_scored_anew_under_each_curve_once_it_has_windows():
    train("model=vit_nano", "dataset=digits", "train.epochs=3", "+model.extra.depth=1", "run_dir=vit")
    command(
        "eval_extrapolation",
        "checkpoint=vit",
        "flatten=[zigzag,hilbert]",
        "model.window=4",
        "model.pool=0",
        "run_dir=out",
    )
    assert any(row["8 grid zigzag"] != row["8 grid hilbert"] for row in rows("out/per_image.csv"))
    assert localformer.load("vit", window=4).curve == "hilbert"
    train(
        "model=vit_nano", "dataset=digits", *TINY, "model.window=4", "train.max_steps=1", "run_dir=windowed"
    )
    with pytest.raises(ValueError, match="trained on the zigzag curve"):
        localformer.load("windowed", "hilbert")


def test_one_of_timms_models_trains_loads_is_scored_and_starts_another():
    train(*RESNET, "run_dir=run")
    command("eval_extrapolation", "checkpoint=run", "run_dir=out")
    assert result("out")["cells"][0]["top5"] == result("run")["top5"]
    assert rows("out/per_class.csv") == rows("run/per_class.csv")
    own = ("dataset=folder", f"dataset.root={image_folder('images', 5)}", "dataset.image_size=16")
    train(*RESNET[:2], *own, "init=run", "train.freeze=backbone", "run_dir=probe")
    before, after = checkpoint("run")["model"], checkpoint("probe")["model"]
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"fc.weight", "fc.bias"}
    command("predict", "checkpoint=probe", "images=images", "out=labels.csv")
    assert all(Path(row["path"]).parent.name == row["label"] for row in rows("labels.csv"))
    assert "reads no order" in refusal(train, *RESNET, "flatten=hilbert")
    assert "batch norm" in refusal(train, *RESNET, "run_dir=run", "train.micro_batch_size=8")
    assert "only at the size" in refusal(command, "eval_extrapolation", "checkpoint=run", "sizes=16")


def test_a_users_module_reaches_spawned_ranks_and_a_checkpoint_never_imports_it():
    shutil.copy(REPO / "examples/my_ideas.py", "my_ideas.py")
    own = ("model=timm", "model.name=scan_gru", "flatten=outwards_reversed", "dataset=digits")
    train("imports=[my_ideas]", *own, "train.max_steps=2", "train.devices=2", "run_dir=run")
    assert result("run")["hardware"]["ranks"] == 2
    Path("my_ideas.py").write_text("open('ran', 'w')")
    done = subprocess.run(
        [sys.executable, REPO / "eval_extrapolation.py", "checkpoint=run"], capture_output=True, text=True
    )
    assert "imports=[my_ideas]" in done.stderr
    assert not Path("ran").exists()


def test_a_users_curve_serves_an_evaluation_and_the_curve_study():
    train("model=vit_nano", "dataset=digits", *TINY, "train.max_steps=1", "run_dir=vit")
    command("eval_extrapolation", EXAMPLE, "checkpoint=vit", "sizes=12", "flatten=outwards", "run_dir=out")
    assert {cell["flatten"] for cell in result("out")["cells"]} == {"outwards"}
    tables("table2", f"--args={EXAMPLE} flatten=outwards")
    assert "outwards" in Path("results/paper/table2.md").read_text()


def test_a_checkpoint_cannot_make_timm_open_a_file(trained):
    state = checkpoint(trained)
    state["architecture"]["arguments"]["checkpoint_path"] = "elsewhere.pth"
    torch.save(state, "last.pt")
    with pytest.raises(ValueError, match="cannot take the argument checkpoint_path"):
        localformer.load("last.pt")


def test_any_argument_of_a_model_names_its_run():
    assert (
        len(
            {
                run_path(compose("train_cls", [*DIGITS, f"+model.extra.scan_dir={way}"]))
                for way in ("up", "down")
            }
        )
        == 2
    )


@pytest.mark.parametrize("name", ["resnet18", "ese_vovnet19b_slim", "test_vit"])
def test_timms_models_go_without_the_arguments_that_they_do_not_take(name):
    offered = {"flatten": "zigzag", "img_size": 32, "num_classes": 7}
    assert Architecture(name, offered).build().eval()(torch.zeros(1, 3, 32, 32)).shape == (1, 7)


RESIZABLE = """
import torch
from timm.models import register_model

class Pooled(torch.nn.Module):
    resize_methods = ("grid",)

    def __init__(self, num_classes{argument}):
        super().__init__()
        self.head = torch.nn.Linear(3, num_classes)

    def forward(self, images):
        return self.head(images.mean((2, 3)))
{members}

@register_model
def {name}(pretrained, pretrained_cfg, pretrained_cfg_overlay, cache_dir, **arguments):
    return Pooled(**arguments)
"""


def score_resized(name, argument="", members=""):
    Path(f"{name}.py").write_text(RESIZABLE.format(name=name, argument=argument, members=members))
    own = f"imports=[{name}.py]"
    train(own, "model=timm", f"model.name={name}", "dataset=digits", "train.max_steps=1", "run_dir=run")
    command("eval_extrapolation", own, "checkpoint=run", "sizes=12", "run_dir=out")


def test_a_model_that_only_says_that_it_can_be_resized_is_told_what_it_lacks():
    message = refusal(score_resized, "lacking")
    assert "a method set_input_size(size) and an attribute patch_size and an argument resize" in message


def test_a_model_that_has_all_that_is_resized_in_the_ways_that_it_knows():
    score_resized("whole", ", resize='grid'", "    patch_size = 1\n    def set_input_size(self, size): pass")
    assert [(cell["size"], cell["resize"]) for cell in result("out")["cells"]] == [(12, "grid")]
