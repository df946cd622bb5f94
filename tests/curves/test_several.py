"""Several curves at once, variants of variants, and the shuffle that follows a seed."""

from itertools import product
from unittest import mock

import numpy as np
import pytest
import timm
import torch

import localformer
import localformer.models
from localformer.cli.settings import compose
from localformer.curves import flatten, fold, order
from localformer.curves.names import SYMMETRIES
from localformer.curves.orders import CURVES, cached_order, of_seed
from localformer.errors import UserError
from localformer.runs.finding import run_path
from localformer.windows.attention import Windows

PAIR = ["hilbert", "hilbert_transposed"]
MOVES = {
    "rot90": lambda x: x.rot90(1),
    "rot180": lambda x: x.rot90(2),
    "rot270": lambda x: x.rot90(3),
    "fliplr": torch.fliplr,
    "flipud": torch.flipud,
    "transposed": lambda x: x.T,
    "antitransposed": lambda x: x.rot90(2).T,
    "reversed": lambda x: x.max() - x,
}


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize(("dims", "shape"), [((-2, -1), (2, 2, 3, 20)), ((1, 2), (2, 2, 12, 5))])
def test_a_list_of_curves_stacks_their_sequences_after_the_batch(convert, dims, shape):
    x = convert(torch.randn(2, 3, 4, 5))
    sequences = flatten(x, PAIR, dims)
    assert sequences.shape == shape
    maps = fold(sequences, [x.shape[axis] for axis in dims], PAIR, dims)
    for index, curve in enumerate(PAIR):
        assert (sequences[:, index] == flatten(x, curve, dims)).all()
        assert (maps[:, index] == x).all()


def test_a_list_of_curves_needs_its_axes():
    with pytest.raises(UserError, match="batch axis"):
        flatten(torch.zeros(4, 4), PAIR)
    with pytest.raises(UserError, match=r"\[B, 2, ...\]"):
        fold(torch.zeros(1, 3, 8, 16), (4, 4), PAIR)


def test_variants_compose_as_moves_of_the_curves_drawing_do():
    assert MOVES.keys() == {*SYMMETRIES, "reversed"}
    drawing = order("random", 3, 5, inverse=True).view(3, 5)
    for first, second in product(MOVES, repeat=2):
        moved = MOVES[second](MOVES[first](drawing))
        assert torch.equal(order(f"random_{first}_{second}", *moved.shape, inverse=True), moved.flatten())


def test_two_spellings_of_a_curve_are_one_run():
    def path(curves):
        return run_path(compose("train_cls", ["model=scan_nano", "dataset=digits", f"flatten={curves}"]))

    assert path("hilbert_reversed_reversed+zigzag_rot90_rot90") == path("hilbert+zigzag_rot180")


def test_each_seed_has_a_shuffle_that_never_changes():
    assert order("shuffle0", 2, 3).tolist() == [2, 3, 0, 1, 4, 5]
    assert len({tuple(order(name, 4, 4).tolist()) for name in ("shuffle0", "shuffle1", "random")}) == 3
    assert of_seed("hilbert+shuffle_reversed", 7) == "hilbert+shuffle7_reversed"
    with pytest.raises(UserError, match="as in shuffle0"):
        order("shuffle", 4, 4)


def test_a_users_own_curve_of_that_name_keeps_its_meaning():
    with mock.patch.dict(CURVES):

        @localformer.curve
        def shuffle(height, width):
            return torch.arange(height * width).flip(0)

        assert order(of_seed("shuffle", 3), 1, 3).tolist() == [2, 1, 0]
    cached_order.cache_clear()


@pytest.mark.parametrize("model", ["vit_nano", "localformer_nano", "mixer_nano", "fpn_mlp_nano", "swin_nano"])
def test_a_model_that_reads_one_order_refuses_several(model):
    with pytest.raises(UserError, match="reads one order"):
        compose("train_cls", [f"model={model}", "dataset=digits", "flatten=zigzag+column"])
    with pytest.raises(UserError, match="reads one order"):
        timm.create_model(model, flatten="zigzag+column")


def test_windows_take_the_curves_in_turn_and_shift_at_each_curves_second_turn():
    words = ["model=localformer_nano", "dataset=digits", "model.window=4", "flatten=zigzag+column"]
    model = timm.create_model("localformer_nano", flatten=compose("train_cls", words).flatten.name, window=4)
    with mock.patch.object(Windows, "attend", autospec=True, side_effect=Windows.attend) as attend:
        model(torch.zeros(1, 3, 32, 32))
    seen = [(call.args[0].curve, call.args[0].shift) for call in attend.call_args_list]
    assert seen == [("zigzag", False), ("column", False), ("zigzag", True), ("column", True)]


def test_the_second_curves_windows_hold_the_right_patches():
    torch.manual_seed(0)
    model = timm.create_model(
        "vit_nano", flatten="hilbert+column", window=8, pool=0, depth=2, class_token=False
    )
    model.blocks[0].attn.proj.weight.data.zero_()  # so that only the second block mixes tokens
    images = torch.randn(1, 3, 32, 32)
    changed = images.clone()
    changed[..., :4, 12:16] += 1
    moved = (model.forward_features(changed) - model.forward_features(images)).abs().sum(2).view(8, 8)
    assert torch.equal(moved > 0, (torch.arange(8) == 3).expand(8, 8))
