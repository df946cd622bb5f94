"""Windowed attention equals a dense reference, and full attention where nothing is pooled."""

import heapq
import math
from itertools import pairwise

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import set_layer_config
from timm.models.vision_transformer import VisionTransformer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import localformer
import localformer.models.registry
from localformer.curves.orders import CURVES
from localformer.errors import UserError
from localformer.models import Localformer
from localformer.windows import windowed_attention
from localformer.windows.spans import all_spans, choose_spans, key_count, window_edges

TINY = {"patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}


def drawn(tokens, batch=2, channels=8):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, 2, tokens, channels, generator=generator).requires_grad_() for _ in range(3)]


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad((output * weights).sum(), list(inputs))


def greedy_spans(curve, grid, start, end, count):
    """The rule as the docs state it, one halving at a time: a list of (first token, length)."""
    cells = [divmod(cell, grid[1]) for cell in localformer.order(curve, *grid).tolist()]
    box = [(min(axis), max(axis)) for axis in zip(*cells[start:end], strict=True)]

    def total(first, length):
        if length > 1:
            return total(first, length // 2) + total(first + length // 2, length // 2)
        gaps = [max(low - x, 0, x - high) for x, (low, high) in zip(cells[first], box, strict=True)]
        apart = 1 + math.sqrt(gaps[0] ** 2 + gaps[1] ** 2)
        return math.inf if start <= first < end else 1 / (apart * math.sqrt(apart))

    def entry(first, length):
        return -total(first, length) if length > 1 else 0, length, first

    heap, first = [], 0
    while first < len(cells):
        length = 2 ** int(math.log2(len(cells) - first))
        heapq.heappush(heap, entry(first, length))
        first += length
    while len(heap) < count:
        _, length, first = heapq.heappop(heap)
        heapq.heappush(heap, entry(first, length // 2))
        heapq.heappush(heap, entry(first + length // 2, length // 2))
    return [(first, length) for _, length, first in heap]


def dense(q, k, v, grid, curve, window, pool=16, keys=None, shift=False):
    """Masked N x N attention, in which each token of a span is replaced by the span's weighted mean."""
    tokens, scale = math.prod(grid), q.shape[-1] ** -0.5
    prefix = q.shape[2] - tokens
    outputs = [F.scaled_dot_product_attention(q, k, v)[:, :, :prefix]]
    owner = (torch.arange(tokens) + (window - window // 2) * shift) // window
    mean_logits = scale * q[:, :, prefix:].mean(2, keepdim=True) @ k.mT
    for number in owner.unique():
        start, last = (owner == number).nonzero()[[0, -1], 0].tolist()
        together, seen = torch.eye(prefix + tokens).bool(), torch.ones(prefix + tokens).bool()
        if pool or keys:
            count = keys or window + math.ceil((tokens - window) / pool)
            for first, length in greedy_spans(curve, grid, start, last + 1, count):
                span = slice(prefix + first, prefix + first + length)
                together[span, span] = True
        else:
            seen[prefix:] = owner == number
        weights = torch.where(together, mean_logits, -1e9).softmax(-1)
        entropy = -(weights * weights.clamp(min=1e-30).log()).sum(-1)
        # Shared among a span's tokens.
        bias = (entropy - together.sum(1).log()).masked_fill(~seen, -torch.inf)
        logits = scale * q[:, :, prefix + start : prefix + last + 1] @ (weights @ k).mT + bias[:, :, None]
        outputs.append(logits.softmax(-1) @ (weights @ v))
    return torch.cat(outputs, dim=2)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    ("grid", "curve", "prefix", "settings"),
    [
        ((16, 16), "hilbert", 1, {"window": 32, "pool": 4}),
        ((13, 17), "hilbert", 5, {"window": 25, "keys": 70}),
        ((7, 23), "zigzag", 0, {"window": 16, "pool": 3}),
        ((1, 101), "random", 1, {"window": 10, "keys": 40, "pool": 0}),
        ((11, 7), "hilbert", 1, {"window": 12, "pool": 0}),
        ((3, 5), "hilbert", 0, {"window": 1, "pool": 0}),
    ],
)
def test_outputs_and_gradients_equal_a_dense_reference(grid, curve, prefix, settings, shift):
    qkv = drawn(prefix + math.prod(grid))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the CPU's fused kernel, so that a fallback is an error
        ours = with_gradients(windowed_attention(*qkv, grid, curve, shift=shift, **settings), qkv)
        with torch.no_grad():  # which adds the entropy as a mask
            assert_close(windowed_attention(*qkv, grid, curve, shift=shift, **settings), ours[0])
    reference = with_gradients(dense(*qkv, grid, curve, shift=shift, **settings), qkv)
    assert_close(ours, reference, atol=1e-4, rtol=0)
    assert not torch.allclose(ours[0], F.scaled_dot_product_attention(*qkv), atol=1e-2)


@pytest.mark.parametrize("grid", [(19, 29), (64, 64), (129, 131)])  # the last is pooled in three stages
def test_pooling_is_exact_for_the_mean_query(grid):
    q, k, v = drawn(1 + math.prod(grid), batch=1, channels=5)
    one = 3 * q[:, :, :1]
    mixed = windowed_attention(one.expand_as(q), k, v, grid, window=70, pool=1000, shift=True)
    assert_close(mixed, F.scaled_dot_product_attention(one, k, v).expand_as(q), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("grid", "window"), [((1, 63), 1), ((1, 127), 2), ((15, 17), 7), ((3, 43), 33)])
def test_the_smallest_budget_still_keeps_the_window_exact(grid, window):
    tokens = math.prod(grid)
    with pytest.warns(UserWarning, match=f"keys={window + 1} cannot cover {tokens} tokens"):
        count = key_count(tokens, window, 16, window + 1)
    edges = window_edges(tokens, window, True)
    spans = choose_spans(localformer.order("hilbert", *grid).numpy(), grid[1], edges, count)
    assert (all_spans(tokens)[1][spans].sum(1) == tokens).all()
    for own, (start, end) in zip(spans, pairwise(edges), strict=True):
        assert set(range(start, end)) <= set(own.tolist())


def test_a_curve_that_is_defined_anew_gets_a_new_plan(monkeypatch):
    monkeypatch.setitem(CURVES, "mine", None)
    qkv, settings = drawn(120), {"window": 12, "pool": 4}
    for name in ("hilbert", "zigzag"):

        @localformer.curve
        def mine(height, width, name=name):
            return localformer.order(name, height, width)

        assert torch.equal(*(windowed_attention(*qkv, (10, 12), each, **settings) for each in ("mine", name)))


class Watch(TorchDispatchMode):
    """Keeps the size of the largest tensor, and the arguments of each fused attention."""

    def __init__(self):
        super().__init__()
        self.largest, self.calls = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "attention" in str(function) and "backward" not in str(function):
            self.calls.append((*args[:3], (kwargs or {}).get("attn_mask")))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


@pytest.mark.parametrize("pool", [0, 1, 2, 16])
def test_no_tensor_is_n_by_n_and_the_fused_kernels_take_every_call(pool):
    qkv = drawn(tokens := 1 + 31 * 37, batch=1)
    with Watch() as watch:
        windowed_attention(*qkv, (31, 37), window=64, pool=pool, shift=True).sum().backward()
        windowed_attention(*(x.detach() for x in qkv), (31, 37), window=64, pool=pool)
    assert watch.largest <= 9 * qkv[0].numel() < tokens**2 / 7
    assert watch.calls
    for q, k, v, bias in watch.calls:  # the conditions in torch's sdp_utils_cpp.h
        assert all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[:2] == q.shape[:2] for x in (q, k, v))
        assert q.shape[3] == k.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
        if bias is not None:
            assert bias.shape[1:] == (q.shape[1], 1, k.shape[2]) and bias.stride(-1) == 1
            assert bias.dtype == q.dtype and not bias.requires_grad and bias.isfinite().any(3).all()


def test_a_fixed_budget_makes_the_work_linear():
    def operations(side):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            windowed_attention(*drawn(1 + side**2), (side, side), window=32, keys=80, shift=True)
        return counter.get_total_flops()

    assert operations(40) / operations(20) == pytest.approx(4, rel=0.1)


def test_scale_dropout_and_half_precision():
    q, k, v = drawn(100)
    settings = {"grid": (10, 10), "window": 16, "pool": 4}
    plain = windowed_attention(q, k, v, **settings)
    assert_close(windowed_attention(q / 8**0.5, k, v, scale=1.0, **settings), plain)
    assert not torch.allclose(windowed_attention(q, k, v, dropout_p=0.5, **settings), plain)
    halves = (x.bfloat16() for x in (q, k, v))
    assert_close(windowed_attention(*halves, **settings), plain.bfloat16(), atol=0.05, rtol=0)


def test_a_plan_made_in_inference_mode_serves_training():
    qkv, settings = drawn(9 * 14), {"grid": (9, 14), "window": 11, "pool": 4}
    with torch.inference_mode():
        first = windowed_attention(*qkv, **settings)
    assert_close(with_gradients(windowed_attention(*qkv, **settings), qkv)[0], first)


def tiny(**changes):
    torch.manual_seed(0)
    model = timm.create_model("vit_nano", **TINY | {"img_size": (18, 22), "flatten": "hilbert"} | changes)
    for block in model.blocks:  # freshly drawn, attention is almost uniform, and pooling would change nothing
        block.attn.qkv.weight.data *= 20
    return model


def images(height=18, width=22, batch=2):
    return torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("window", [None, 16])
def test_the_weights_and_random_draws_are_timms(window):
    def made(family, **settings):
        torch.manual_seed(0)
        return family(img_size=16, **TINY, **settings), torch.rand(1)

    ours, our_draw = made(Localformer, flatten="zigzag", aggregator=False, window=window)
    theirs, their_draw = made(VisionTransformer)
    assert_close((ours.state_dict(), our_draw), (theirs.state_dict(), their_draw), atol=0, rtol=0)
    assert torch.equal(ours(images(16, 16)), theirs(images(16, 16))) == (window is None)
    tokens = torch.randn(2, 65, 16)
    assert torch.equal(ours.pool(tokens), theirs.pool(tokens))


@pytest.mark.parametrize(
    "settings", [{"window": 99, "pool": 0}, {"window": 8, "pool": 1}, {"window": 8, "keys": 99}]
)
def test_a_model_that_pools_nothing_has_full_attention(settings):
    ours, full = (tiny(qk_norm=True, scale_attn_norm=True, **each) for each in (settings, {}))
    found = (with_gradients(model(images()), model.parameters()) for model in (ours, full))
    assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [{}, {"reg_tokens": 4, "global_pool": "token"}, {"class_token": False}, {"dynamic_img_size": True}],
)
def test_a_model_equals_the_dense_reference_with_every_second_block_shifted(changes, monkeypatch):
    ours, full = tiny(window=16, pool=3, **changes), tiny(**changes)
    if "dynamic_img_size" not in changes:
        ours.set_input_size((26, 14))
        full.set_input_size((26, 14))
    x, shifts, fused = images(26, 14, batch=3), iter([False, True] * 2), F.scaled_dot_product_attention
    found = ours.forward_features(x), ours.get_intermediate_layers(x, 2, reshape=True)

    def reference(q, k, v, **unused):
        with monkeypatch.context() as inner:
            inner.setattr(F, "scaled_dot_product_attention", fused)
            return dense(q, k, v, (13, 7), "hilbert", 16, pool=3, shift=next(shifts))

    monkeypatch.setattr(F, "scaled_dot_product_attention", reference)
    expected = full.forward_features(x), full.get_intermediate_layers(x, 2, reshape=True)
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["forward_features", "forward_intermediates"])
def test_checkpointing_repeats_each_block_on_its_own_grid(method):
    def step(checkpointed):
        model, calls = tiny(window=16, pool=3, dynamic_img_size=True), []
        model.set_grad_checkpointing(checkpointed)
        model.blocks[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
        outputs = [getattr(model, method)(images(*size)) for size in ((18, 22), (22, 18), (30, 14))]
        tokens = torch.cat([each[0] if isinstance(each, tuple) else each for each in outputs], dim=1)
        return with_gradients(tokens, model.blocks.parameters()), len(calls)

    (plain, once), (repeated, twice) = step(False), step(True)
    assert_close(repeated, plain)
    assert (once, twice) == (3, 6)


@pytest.mark.parametrize("pool", [0, 3])
def test_timms_switch_turns_off_the_fused_kernel_and_keeps_the_result(pool):
    def step(fused):
        with set_layer_config(exportable=not fused):
            model = tiny(window=16, pool=pool)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = with_gradients(model(images()), model.parameters())
        assert any("flash_attention" in event.name for event in profile.events()) == fused
        return found

    assert_close(step(fused=False), step(fused=True), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_it_compiles_to_one_graph(fused):
    with set_layer_config(exportable=not fused):
        model = tiny(window=24, keys=46, depth=1, dynamic_img_size=True)
    model.set_grad_checkpointing()
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), images(14, 18)
    assert_close(*(with_gradients(each(x), model.parameters()) for each in (compiled, model)))


def test_it_exports_with_a_free_batch_size_and_no_operator_of_ours():
    model = Localformer("zigzag", window=33, keys=57, img_size=(18, 22), **TINY | {"depth": 1}).eval()
    program = torch.export.export(model, (images(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert not any("localformer" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(images(batch=5)), model(images(batch=5)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 0}, "window must be a whole number of at least 1"),
        ({"window": 16.0}, "window must be"),
        ({"window": True}, "window must be"),
        ({"window": 16, "pool": -1}, "pool must be"),
        ({"window": 16, "pool": 2.5}, "pool must be"),
        ({"window": 16, "keys": 16}, "more than window=16"),
        ({"keys": 64}, "Give window too"),
        ({"window": 16, "patch_drop_rate": 0.5}, "cannot take patch_drop_rate"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        tiny(**settings)


def test_bad_calls_are_refused():
    model = tiny(window=16)
    with pytest.raises(UserError, match="masks its attention"):
        model(images(), attn_mask=torch.zeros(100, 100))
    with pytest.raises(UserError, match="without the grid of its image"):
        tiny(window=16, dynamic_img_size=True).blocks(torch.zeros(1, 100, 16))
    with pytest.raises(UserError, match="at least 100"):
        windowed_attention(*drawn(99), (10, 10))
    with pytest.raises(UserError, match="no curve 'hilbret'"):
        windowed_attention(*drawn(100), (10, 10), "hilbret", window=8)
