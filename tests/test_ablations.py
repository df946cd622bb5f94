"""An ablation is one function and one key: in training, in every command that rebuilds a model, and in tables."""

import sys
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from torch import nn

import localformer
from localformer.ablations import ABLATIONS
from localformer.errors import UserError
from tests.support import (
    DIGITS,
    TINY,
    assert_same_weights,
    checkpoint,
    command,
    image_folder,
    refusal,
    result,
    rows,
    stop_at,
    table,
    tables,
    train,
)

IDEAS = """
import torch
from torch import nn

import localformer


@localformer.ablation
def no_norm(model):
    model.aggregator.norm = nn.Identity()


@localformer.ablation
def nothing(model):
    torch.rand(3)


@localformer.ablation
def leaky(model, slope=0.1):
    for layer in list(model.modules()):
        for name, child in layer.named_children():
            if "ELU" in type(child).__name__.upper():
                setattr(layer, name, nn.LeakyReLU(slope))


@localformer.ablation
def wrapped(model):
    return nn.Sequential(nn.Conv2d(3, 3, 1), model)


@localformer.ablation
def shallower(model):
    del model.blocks[-1]


@localformer.ablation
def shuffled(model):
    order = torch.randperm(model.embed_dim)
    model.patch_embed.register_forward_hook(lambda layer, inputs, tokens: tokens[..., order])


@localformer.ablation
def tied_without_positions(model):
    model.blocks.append(model.blocks[0])
    model.pos_embed = None


@localformer.ablation
def from_weights(model):
    scale = float(model.patch_embed.proj.weight.detach().abs().max())
    model.patch_embed.register_forward_hook(lambda layer, inputs, tokens: tokens + scale * tokens.roll(1, -1) * 99)


@localformer.ablation
def unused_layer(model):
    model.spare = nn.Linear(2, 2)
"""
SHORT = ("imports=[ideas.py]", "train.max_steps=3")
RUN = (*DIGITS, *TINY, *SHORT)
SMOKE = f"--args=imports=[ideas.py] train.max_steps=1 {' '.join(TINY)}"
IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def ideas(isolated, own_imports):
    Path("ideas.py").write_text(IDEAS)
    yield
    forget()


def forget():
    """As in a new process."""
    sys.modules.pop("ideas", None)
    ABLATIONS.clear()


def test_everything_else_about_the_run_stays():
    words = (*RUN, "model.drop_path=0.2")
    train(*words, "run_dir=plain")
    train(*words, "model.ablation=nothing")
    [run] = Path("runs/digits").glob("localformer_nano+nothing-hilbert-*-seed0")
    assert_same_weights("plain", run)


@pytest.mark.parametrize(
    "model",
    ["vit_nano", "mixer_nano", "fpn_mlp_nano", "swin_nano", "scan_nano", "timm model.name=test_resnet"],
)
def test_it_changes_any_model_and_load_rebuilds_it(model):
    words = (*f"model={model}".split(), "dataset=digits", "imports=[ideas.py]", "train.max_steps=1")
    train(*words, "model.ablation=leaky", "+model.ablation_args.slope=0.3", "run_dir=run")
    slopes = {each.negative_slope for each in localformer.load("run").modules() if type(each) is nn.LeakyReLU}
    assert slopes == {0.3}


@pytest.mark.parametrize("name", ["no_norm", "wrapped", "shuffled", "tied_without_positions"])
def test_every_command_rebuilds_it_and_none_imports_it_unasked(name):
    train(*RUN, f"model.ablation={name}", "run_dir=run")
    stop_at(2, *RUN, f"model.ablation={name}", "run_dir=resumed")
    train(*RUN, f"model.ablation={name}", "run_dir=resumed")
    assert_same_weights("run", "resumed")
    expected, given = localformer.load("run")(IMAGES), ("checkpoint=run", "imports=[ideas.py]")
    command("eval_extrapolation", *given, "run_dir=scores")
    assert result("scores")["cells"][0]["top1"] == result("run")["top1"]
    command("predict", *given, f"images={image_folder('images', 1)}", "out=labels.csv")
    assert len(rows("labels.csv")) == 3
    command("export", *given, "format=hub", "out=hub")
    for exported in (
        localformer.load("timm:local-dir:hub"),
        timm.create_model("local-dir:hub", pretrained=True),
    ):
        torch.testing.assert_close(exported.eval()(IMAGES), expected)

    forget()
    with pytest.raises(UserError, match=rf"with the ablation {name} .* 'imports=\[ideas.py\]'"):
        localformer.load("run")
    with pytest.raises(UserError, match=f"There is no ablation {name}"):
        localformer.load("timm:local-dir:hub")
    assert "ideas" not in sys.modules


def test_each_seed_draws_its_own_numbers_in_an_ablation():
    for seed in (0, 1):
        train(*RUN, "model.ablation=unused_layer", f"seed={seed}", f"run_dir={seed}")
    assert not torch.equal(*(checkpoint(run)["model"]["spare.weight"] for run in ("0", "1")))


def test_an_onnx_export_has_it():
    train(*RUN, "model.ablation=no_norm", "run_dir=run")
    command("export", "checkpoint=run", "imports=[ideas.py]", "format=onnx", "out=model.onnx")
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), localformer.load("run")(IMAGES), atol=1e-4, rtol=0)


def test_an_ablated_vit_is_not_moved_to_another_curve():
    train(*RUN, "model=vit_nano", "model.ablation=leaky", "run_dir=run")
    with pytest.raises(UserError, match="meaningless"):
        localformer.load("run", flatten="morton")


def test_ranks_take_a_layer_that_the_ablation_leaves_unused():
    train(*RUN, "model.ablation=unused_layer", "train.devices=2", "run_dir=run")
    assert result("run")["hardware"]["ranks"] == 2


@pytest.mark.parametrize(
    ("entry", "words", "prefix"),
    [
        ("train_cls", (*DIGITS, "+model.extra.depth=5"), ""),
        (
            "train_seg",
            (DIGITS[0], "dataset=digit_scenes", "+model.extra.depth=5", "head.channels=4"),
            "backbone.vit.",
        ),
    ],
)
def test_under_init_it_follows_the_loading_and_its_weights_keep_it(entry, words, prefix):
    words = (*words, "imports=[ideas.py]", "train.max_steps=1", "+model.extra.embed_dim=8")
    frozen = ("train.freeze=[*blocks.*]", "model.ablation=shallower")
    command(entry, *words, "run_dir=whole")
    command(entry, *words, *frozen, "init=whole", "run_dir=cut", "seed=1")
    command(entry, *words, *frozen, "init=cut", "run_dir=tuned", "seed=2")
    whole, cut, tuned = (checkpoint(run)["model"] for run in ("whole", "cut", "tuned"))
    kept, dropped = (f"{prefix}blocks.{index}.mlp.fc1.weight" for index in (3, 4))
    assert torch.equal(whole[kept], cut[kept]) and torch.equal(whole[kept], tuned[kept])
    assert dropped in whole and dropped not in localformer.load("tuned").state_dict()
    assert "Give model.ablation=shallower." in refusal(command, entry, *words, "init=cut", "run_dir=other")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("model.ablation=no_nrom", "Did you mean no_norm?"),
        ("model.ablation=no_norm imports=[]", "as in imports=[ideas.py]"),
        ("+model.ablation_args.slope=1", "needs model.ablation"),
        ("model.ablation=leaky model.ablation_args.slope=1", "add it with +model.ablation_args.slope"),
        ("model.ablation=leaky +model.ablation_args.slop=1", "unexpected keyword argument 'slop'"),
        ("model.ablation=from_weights", "that a checkpoint would lose"),
        ("model.ablation=no_norm model=vit_nano", "in line 10 of"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_run(words, said):
    assert said in refusal(train, *RUN, *words.split())
    assert not list(Path().glob("runs/*/*"))


def test_a_sweep_gives_a_row_for_each_ablation_and_argument(in_process):
    train("-m", *RUN, "model.ablation=null,no_norm")
    train("-m", *RUN, "model.ablation=leaky", "+model.ablation_args.slope=0.1,0.2")
    command("compare", "runs")
    lines = [line for line in rows("runs/comparison.csv") if line["column"] == "difference"]
    assert [(line["row"], line["n"], "code" in line["marks"]) for line in lines] == [
        ("null, null", "", False),
        *((name, "1", False) for name in ("leaky, 0.1", "leaky, 0.2", "no_norm, null")),
    ]


def test_a_table_adds_a_row_where_it_applies_in_files_of_its_own(in_process, capsys):
    words = ("table4", "--scale=smoke", "--seeds=0 1", "--run=local")
    tables(*words, SMOKE.replace("imports=[ideas.py]", ""))
    [plain] = Path("results/smoke").glob("*.csv")
    before = plain.read_bytes()
    tables(*words, f"{SMOKE} model.ablation=no_norm")
    [ablated] = Path("results/smoke").glob("table4-no_norm-*.csv")
    assert plain.read_bytes() == before and len(list(Path("runs/digits").iterdir())) == 6
    found = {(block, row): line for (block, row, column), line in table(ablated).items() if column == "Top-1"}
    base, added = "Localformer-nano, average", "Localformer-nano (no_norm), average"
    assert [row for block, row in found if block == "digits"] == ["ViT-nano, average", base, added]
    gap = found["digits: differences", f"{added}, {base}"]
    means = [float(found["digits", row]["value"]) for row in (added, base)]
    assert (float(gap["value"]), gap["n"]) == (pytest.approx(means[0] - means[1], abs=1e-5), "2")
    assert not any(word in line["marks"] for line in found.values() for word in ("code", "outdated"))
    assert "No row is added for vit_nano" in capsys.readouterr().out
    given = "--args=imports=[ideas.py] model.ablation=no_norm"
    assert "applies to no row" in refusal(tables, "table8", "--scale=smoke", given)


def test_a_fine_tuned_row_starts_from_the_ablated_run(capsys):
    tables("table6", "--scale=smoke", "--seeds=0", f"{SMOKE} model.ablation=no_norm")
    tuning = [line for line in capsys.readouterr().out.splitlines() if " init=" in line]
    assert {("ablation=no_norm" in line, "+no_norm-" in line) for line in tuning} == {
        (True, True),
        (False, False),
    }


def test_the_benchmark_of_orders_takes_ablations_and_models_as_mixers(in_process):
    words = ("orders", "--scale=smoke", "--orders=zigzag", "--seeds=1", "--run=local")
    given = "--args=imports=[ideas.py] train.max_steps=1 optimizer.lr=1e-3"
    tables(*words, given, "--mixers=convolution no_norm mixer_nano")
    [path] = Path("results/smoke").glob("orders-no_norm-*.csv")
    assert {block for (block, _, _), line in table(path).items() if line["n"]} == {
        *(f"{name}, at lr 1e-3" for name in ("Convolution", "Convolution (no_norm)", "mixer_nano")),
        *(f"Convolution (no_norm) against convolution{end}" for end in ("", ": differences")),
    }
    assert "Did you mean no_norm?" in refusal(tables, *words, given, "--mixers=no_nrom")
