"""A dropped branch is not computed, and each image is dropped as often as in timm."""

from unittest import mock

import pytest
import timm
import torch
from timm.layers import DropPath
from timm.models.vision_transformer import Block

import localformer.models  # noqa: F401
from localformer.models.stochastic_depth import add_branch
from tests.support import DIGITS, checkpoint, result, train


def nano(**arguments):
    torch.manual_seed(0)
    return timm.create_model("localformer_nano", depth=2, drop_path_rate=0.5, num_classes=10, **arguments)


def gradients(model, images):
    torch.manual_seed(1)
    model.zero_grad()
    model(images).square().sum().backward()
    return [each.grad.clone() for each in model.parameters()]


@pytest.mark.parametrize("images", [1, 3, 8, 20])
@pytest.mark.parametrize("probability", [0.1, 0.35, 0.9])
def test_each_image_is_dropped_with_the_blocks_probability_and_the_shape_never_changes(images, probability):
    torch.manual_seed(0)
    sizes, drop_path, draws = set(), DropPath(probability), 2500

    def branch(tokens):
        sizes.add(len(tokens))
        return tokens

    x = torch.arange(1.0, images + 1).view(-1, 1, 1)
    gains = torch.stack([add_branch(x, branch, drop_path, []) / x - 1 for _ in range(draws)]).flatten(1)
    is_dropped = gains == 0
    error = (probability * (1 - probability) / draws) ** 0.5
    assert is_dropped.float().mean(0).tolist() == pytest.approx([probability] * images, abs=4 * error)
    assert gains[~is_dropped].tolist() == pytest.approx(
        [1 / (1 - probability)] * int((~is_dropped).sum()), 1e-4
    )
    [size] = sizes
    assert size - 1 < round(images * (1 - probability), 6) <= size


def test_evaluation_and_a_batch_with_nothing_to_save_are_timms():
    ours, theirs, images = nano(), nano(block_fn=Block), torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(gradients(ours, images[:1]), gradients(theirs, images[:1]), atol=0, rtol=0)
    assert torch.equal(ours.eval()(images), theirs.eval()(images))


def test_a_hook_sees_the_whole_batch_and_changes_no_gradient():
    model, images, seen = nano(), torch.randn(8, 3, 32, 32), []
    layer = model.blocks[1].mlp.fc1
    with mock.patch.object(layer, "forward", wraps=layer.forward) as forward:
        skipping = gradients(model, images)
    layer.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    torch.testing.assert_close(gradients(model, images), skipping)
    assert (len(forward.call_args.args[0]), seen) == (4, [8])


@pytest.mark.parametrize("arguments", [{}, {"window": 16}, {"every_block": True}])
def test_activation_checkpointing_drops_the_same_images(arguments):
    model, images = nano(**arguments), torch.randn(7, 3, 32, 32)
    plain = gradients(model, images)
    model.set_grad_checkpointing()
    torch.testing.assert_close(gradients(model, images), plain)


def test_a_mask_for_each_image_stays_with_its_image():
    ours, theirs, images = nano(), nano(block_fn=Block), torch.randn(4, 3, 32, 32)
    mask, outputs = torch.randn(4, 1, 65, 65), []
    for model in (ours, theirs):
        torch.manual_seed(1)
        outputs.append(model(images, mask))
    assert torch.equal(*outputs)


def test_a_step_is_one_graph_and_reads_nothing_from_the_device():
    graphs = []
    compiled = torch.compile(nano(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    outputs = [compiled(torch.ones(7, 3, 32, 32)) for _ in range(3)]
    assert len(graphs) == 1
    assert not torch.equal(outputs[0], outputs[1])
    assert nano().to("meta")(torch.ones(7, 3, 32, 32, device="meta")).shape == (7, 10)


def test_two_ranks_train_every_block():
    words = (*DIGITS, "model.drop_path=0.9", "train.max_steps=3", "train.batch_size=7")
    train(*words, "train.devices=2", "run_dir=run")
    assert result("run")["hardware"]["ranks"] == 2
    assert {int(state["step"]) for state in checkpoint("run")["optimizer"]["state"].values()} == {3}
