import pytest
import timm
import torch

import localformer.models  # noqa: F401
from localformer.cli.settings import compose
from localformer.config.schema import OptimizerConfig
from localformer.training.optimizer import build_optimizer, learning_rate
from tests.support import DIGITS, TINY, checkpoint, metrics, refusal, result, train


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


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_that_type_and_trains(precision, dtype):
    seen, words = set(), (*DIGITS, *TINY, "train.max_steps=2", "train.warmup_epochs=0")
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: (
            seen.add(output.dtype) if isinstance(module, torch.nn.Linear) and module.training else None
        )
    ):
        train(*words, f"train.precision={precision}", "run_dir=mixed")
    train(*words, "run_dir=full")
    assert (seen, result("mixed")["precision"]) == ({dtype}, precision)
    assert metrics("mixed")[0]["loss"] == pytest.approx(metrics("full")[0]["loss"], abs=0.02)
    assert checkpoint("mixed")["model"]["head.bias"].any()  # it starts at zero


def test_sgd_has_no_momentum_from_a_first_step_that_fp16_skipped(monkeypatch):
    # As stale memory may be.
    monkeypatch.setattr(torch, "empty_like", lambda x, **_: torch.full_like(x, torch.nan))
    model = torch.nn.Linear(2, 1, bias=False)
    before = model.weight.detach().clone()
    optimizer = build_optimizer(model, OptimizerConfig("sgd", lr=0.1, momentum=0.5))
    scaler = torch.amp.GradScaler("cpu")
    for gain in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(model.weight.sum() * gain).backward()
        scaler.step(optimizer)
        scaler.update()
    # One Nesterov step on a gradient of 1.
    torch.testing.assert_close(model.weight.detach(), before - 0.1 * 1.5)


def test_layer_decay_lowers_the_rate_towards_the_input():
    model = timm.create_model("localformer_nano")
    optimizer = build_optimizer(model, compose("train_cls", ["optimizer.layer_decay=0.5"]).optimizer)
    scales = {id(p): group["lr_scale"] for group in optimizer.param_groups for p in group["params"]}
    names = ("patch_embed.proj.weight", "blocks.0.mlp.fc1.weight", "blocks.3.mlp.fc1.weight", "head.weight")
    assert [scales[id(model.get_parameter(name))] for name in names] == [1 / 32, 1 / 16, 1 / 2, 1]


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
@pytest.mark.parametrize("setting", ["optimizer.momentum=0.5", "optimizer.betas=[0.5,0.6]"])
def test_a_setting_changes_the_updates_or_gets_a_warning(name, setting, caplog):
    def trained(*words):
        torch.manual_seed(0)
        model = timm.create_model("vit_nano")
        optimizer = build_optimizer(model, compose("train_cls", [f"optimizer={name}", *words]).optimizer)
        for _ in range(2):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    usual = trained()
    assert "no effect" not in caplog.text
    assert torch.equal(trained(setting), usual) == ("no effect" in caplog.text)


def test_the_aggregators_gradient_has_the_strides_that_ddp_expects():
    model = timm.create_model("localformer_nano")
    weight = model.aggregator.depthwise.weight
    (gradient,) = torch.autograd.grad(model(torch.randn(2, 3, 32, 32)).sum(), weight)
    assert gradient.stride() == weight.stride()
