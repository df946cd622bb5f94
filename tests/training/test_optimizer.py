import pytest
import timm

import localformer.models  # noqa: F401
from localformer.cli.settings import compose
from localformer.training.optimizer import build_optimizer, learning_rate
from tests.support import DIGITS, refusal, result, train


def test_the_schedule_of_deit():
    config = compose("train_cls", []).optimizer
    rates = [learning_rate(step, 10, 300, config) for step in (0, 10, 155, 300)]
    assert rates == pytest.approx([1e-6, 1e-3, (1e-3 + 1e-5) / 2, 1e-5])


def test_groups_compose():
    model = timm.create_model("localformer_nano")
    changes = [
        "optimizer.groups.head.lr_scale=10",
        "+optimizer.groups.stem={match:[patch_embed.*],lr_scale:0.1}",
    ]
    optimizer = build_optimizer(model, compose("train_cls", changes).optimizer)
    settings = {
        id(p): (g["lr_scale"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]
    }
    expected = {
        "pos_embed": (1, 0),
        "cls_token": (1, 0),
        "blocks.0.norm1.weight": (1, 0),
        "blocks.0.attn.qkv.weight": (1, 0.05),
        "head.weight": (10, 0.05),
        "head.bias": (10, 0),
        "patch_embed.proj.weight": (0.1, 0.05),
    }
    assert {name: settings[id(model.get_parameter(name))] for name in expected} == expected


def test_a_group_that_selects_nothing_is_refused():
    assert "selects no parameter" in refusal(
        train, *DIGITS, "+optimizer.groups.x={match:[haed.*],lr_scale:2}"
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains(precision):
    train(*DIGITS, f"train.precision={precision}", "train.max_steps=2", "+model.extra.depth=1", "run_dir=run")
    assert result("run")["precision"] == precision
