"""A model's own terms of the loss."""

import pytest
import torch
from torch import nn

import localformer
from localformer.errors import UserError
from localformer.training.extra_losses import ExtraLosses, mean_terms
from tests.support import REPO, assert_same_weights, checkpoint, command, metrics, stop_at, train

MODEL = (f"imports=[{REPO}/tests/training/own_terms.py]", "model=timm", "model.name=penalised")
RUN = (
    "train.precision=fp32",
    *MODEL,
    "dataset=digits",
    "optimizer=sgd",
    "train.max_steps=6",
    "train.log_every=3",
    "train.batch_size=15",
)


def logged(run):
    return [line for line in metrics(run) if "loss" in line]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(*RUN, f"run_dir={(folder := tmp_path_factory.mktemp('terms'))}")
    return folder


def test_the_terms_are_logged_and_train_the_model(run, capsys):
    train(*RUN, "+model.extra.weight=0", "run_dir=without")
    assert "loss_size 0.0000  loss_bias" in capsys.readouterr().out
    first, without = logged(run)[0], logged("without")[0]
    assert first["loss_size"] > 0.01
    assert first["loss"] - without["loss"] == pytest.approx(first["loss_size"], rel=0.05)
    key = "patch_embed.proj.weight"
    assert not torch.allclose(checkpoint(run)["model"][key], checkpoint("without")["model"][key])


def test_two_ranks_with_micro_batches_equal_one(run):
    train(*RUN, "train.devices=2", "train.micro_batch_size=3", "run_dir=two")
    assert_same_weights("two", run, atol=1e-6)
    assert logged("two") == [pytest.approx(line, abs=1e-5) for line in logged(run)]


def test_a_resumed_run_logs_the_same_terms(run):
    stop_at(4, *RUN, "run_dir=resumed")
    train(*RUN, "run_dir=resumed")
    assert metrics("resumed") == metrics(run)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("train_cls", ("dataset=digits", "augment.mixup=1", "augment.smoothing=0.1")),
        ("train_seg", ("dataset=digit_scenes", "head.channels=4", "head.auxiliary_channels=4")),
    ],
)
def test_both_tasks_give_each_images_loss_to_a_model_that_asks(entry, words):
    for name, switch in (("mean", "weight=0"), ("each", "rewarded=true")):
        one_step = ("train.max_steps=1", "train.batch_size=4", f"+model.extra.{switch}", f"run_dir={name}")
        command(entry, *MODEL, *words, *one_step)
    [mean], [each] = logged("mean"), logged("each")
    assert each["loss_task"] == pytest.approx(mean["loss"] - mean["loss_bias"])
    assert each["loss"] == pytest.approx(2 * each["loss_task"] + 4)


@pytest.mark.parametrize(
    ("terms", "message"), [(torch.ones(()), "a dict of named terms"), ({"a": torch.ones(2)}, "'a'.* scalar")]
)
def test_what_is_not_a_named_scalar_is_refused(terms, message):
    model = nn.Identity()
    model.extra_losses = lambda: terms
    with pytest.raises(UserError, match=message):
        ExtraLosses(model).added_to(torch.ones(()))


def test_a_term_that_is_sometimes_missing_counts_as_zero():
    assert mean_terms([{"a": 1}, {"a": 3, "b": 2}]) == {"a": 2, "b": 1}


def test_the_example_moves_its_order_only_by_its_extra_loss():
    example = (f"imports=[{REPO}/examples/learnt_order.py]", "model=timm", "model.name=learnt_order")
    train(*example, "dataset=digits", "+model.extra.width=8", "train.max_steps=4", "run_dir=run")
    assert logged("run")[0]["loss_policy"] != 0
    model, images = localformer.load("run"), torch.randn(2, 3, 8, 8)
    assert not torch.equal(model.scores, torch.linspace(0, -1, 16))
    assert torch.equal(model(images), model(images))
    assert torch.autograd.grad(model(images).sum(), model.scores, allow_unused=True) == (None,)
