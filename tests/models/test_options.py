"""Every switch of every family. The cases come from the declarations, so a new switch is covered."""

import subprocess
import sys
from dataclasses import fields
from itertools import combinations
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import localformer
from localformer.classification.task import first_model
from localformer.cli.settings import compose
from localformer.config.checks import check
from localformer.config.families import PRESETS, SWITCHES
from localformer.config.options import declared
from localformer.config.schema import ModelConfig
from localformer.errors import UserError
from localformer.files import replacing
from localformer.weights.rebuilding import read_saved
from localformer.weights.saved import write_checkpoint
from localformer.weights.transfer import choose_architecture
from tests.support import DIGITS, TINY, checkpoint, refusal, stop_at, train

NANOS = [name for name in PRESETS if name.endswith("_nano")]
NUMBERS = {
    "patch_size": (1, 3, 4),
    "drop_path": (0.0, 0.2),
    "kernel": (3, 4, 5),
    "window": (0, 4),
    "pool": (0, 2),
    "keys": (3, 30),
}
VALUES = [
    (name, value)
    for name, option in SWITCHES.items()
    for value in option.choices or NUMBERS.get(name, (False, True))
]
CLASSES = list("abc")


@pytest.fixture(scope="module")
def config():
    return compose(
        "train_cls", ["dataset=digits", "model=vit_nano", "flatten=hilbert", "dataset.image_size=16"]
    )


def is_accepted(config, name, switches):
    config.model = ModelConfig(name=name, **switches)
    try:
        check(config)
    except UserError:
        return False
    return True


@pytest.mark.parametrize("name", NANOS)
def test_whatever_the_early_check_accepts_also_builds(config, name, monkeypatch):
    own = [each for each in VALUES if each[0] in declared(PRESETS[name].options)]
    cases = [(16, dict(pair)) for pair in combinations(own, 2)]
    cases += [(side, dict([each])) for each in VALUES for side in (9, 12, 16)]
    built = set()
    for side, switches in cases:
        monkeypatch.setattr(config.dataset, "image_size", side)
        if is_accepted(config, name, switches):
            architecture = choose_architecture(config.model, "hilbert", side, 3, None)
            if (key := repr(architecture)) not in built:
                built.add(key)
                shallow = {"depth": 2, "embed_dim": 8} if PRESETS[name].options.is_backbone else {}
                model = architecture.changed(**shallow).build()
                assert model(torch.zeros(1, 3, side, side)).shape == (1, 3), switches
    assert len(built) > len(own)


@pytest.mark.parametrize("name", NANOS)
def test_init_from_a_run_keeps_its_logits(config, name):
    images, tried = torch.randn(2, 3, 16, 16), set()
    for switch, value in VALUES:
        switches = {switch: value} | ({"window": 4} if switch in ("pool", "keys") else {})
        if switch not in declared(PRESETS[name].options) or not is_accepted(config, name, switches):
            continue
        config.model.extra = {"depth": 2, "embed_dim": 8} if PRESETS[name].options.is_backbone else {}
        trained, about = first_model(config, CLASSES, None)
        for weight in trained.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        stored = {"model": trained.state_dict(), "config": {"dataset": {"name": "digits"}}}
        write_checkpoint(replacing(Path("last.pt")), stored | about.description())
        config.model = ModelConfig(name=name)
        started, _ = first_model(config, CLASSES, read_saved("last.pt"))
        assert torch.equal(started.eval()(images), trained.eval()(images)), switches
        tried.add(switch)
    assert tried == declared(PRESETS[name].options).keys() & SWITCHES.keys()


def test_a_switch_that_is_given_as_its_default_wins_over_the_weights():
    run = ("model=fpn_mlp_nano", "flatten=hilbert", "dataset=digits", "train.max_steps=1")
    train(*run, "model.merge=raster", "model.taps=direction", "run_dir=start")
    train(*run, "init=start")
    train(*run, "init=start", "model.merge=curve")
    assert sorted(localformer.load(folder).merge for folder in Path("runs/digits").iterdir()) == [
        "curve",
        "raster",
    ]
    assert "They need model.taps=direction" in refusal(train, *run, "init=start", "model.taps=sequence")


@pytest.mark.parametrize(("given", "rate"), [((), 0.1), (("model.drop_path=0",), 0)])
def test_one_of_timms_models_gets_a_drop_path_of_zero(given, rate):
    model = compose("train_cls", ["model=timm", "model.name=swin_tiny_patch4_window7_224", *given]).model
    last = choose_architecture(model, "zigzag", 224, 2, None).skeleton.layers[-1].blocks[-1]
    assert (getattr(last.drop_path1, "drop_prob", 0), model.drop_path) == (
        pytest.approx(rate),
        None if rate else 0,
    )


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["model=vit_b16", "model.merge=raster"], "is for fpn_*"),
        (["model=mixer_b4", "model.aggregator=true"], "is for vit_*, localformer_*"),
        (["model=vit_b16", "model.pool=4"], "Also give a window"),
        (["model=vit_b16", "model.window=256", "model.keys=100"], "more than window=256"),
        (["model=fpn_mlp", "dataset.image_size=36"], "multiple of 8"),
        (["+model.extra.taps=diagonal"], "sequence, direction, grid"),
    ],
)
def test_a_switch_that_cannot_work_is_refused_before_the_queue(words, fix):
    with pytest.raises(UserError) as refused:
        compose("train_cls", words)
    assert fix in str(refused.value)


def test_only_a_new_aggregator_is_spared_by_layer_decay():
    def rates(start):
        """Of the aggregator's kernel, which alone has its shape, over the stem's."""
        words = (*DIGITS, *TINY, f"init={start}", "train.max_steps=2", f"run_dir=from {start}")
        stop_at(1, *words)
        train(*words)
        optimizer = checkpoint(f"from {start}")["optimizer"]
        scales = {
            optimizer["state"][index]["exp_avg"].shape: group["lr_scale"]
            for group in optimizer["param_groups"]
            for index in group["params"]
        }
        return scales[8, 1, 3], scales[8, 3, 2, 2]

    for name in ("vit", "localformer"):
        train(f"model={name}_nano", "dataset=digits", *TINY, "train.max_steps=1", f"run_dir={name}")
    assert (rates("localformer"), rates("vit")) == ((0.75**2, 0.75**2), (1, 0.75**2))


def test_each_declared_switch_is_a_typed_setting_and_the_commands_start_without_torch():
    settings = {each.name for each in fields(ModelConfig)}
    assert settings - {"name", "layer_scale", "extra", "ablation", "ablation_args"} == SWITCHES.keys()
    program = "import sys, localformer.cli.commands, localformer.cli.doctor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("name", NANOS)
def test_every_family_takes_timms_usual_arguments(name):
    model = timm.create_model(name, num_classes=3, drop_rate=0.5, global_pool="avg", drop_path_rate=0.0)
    images = torch.randn(2, 3, 32, 32)
    nn.init.normal_(model.get_classifier().weight)  # the Mixer's starts at zero
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))
    model.reset_classifier(0, "")
    assert model(images).shape == model.forward_features(images).shape
