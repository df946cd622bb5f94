"""When a CPU computes in bf16. Through the fp32 kernels it gives what torch's own kernels give, up to rounding."""

import pytest
import torch
from timm.layers import Attention
from timm.optim.muon import zeropower_via_newtonschulz
from torch.nn import functional

from localformer.training import precision
from localformer.training.precision import emulate_bf16
from tests.support import DIGITS, TINY, assert_same_weights, command, result, stop_at, train

PRODUCTS = {
    "mm": (torch.mm, [(9, 64), (64, 7)]),
    "addmm": (functional.linear, [(9, 64), (7, 64), (7,)]),
    "bmm": (torch.bmm, [(3, 9, 64), (3, 64, 7)]),
    "patches": (lambda *given: functional.conv2d(*given, stride=4), [(2, 3, 16, 16), (8, 3, 4, 4), (8,)]),
    "depthwise": (lambda *given: functional.conv1d(*given, padding=1, groups=8), [(2, 8, 16), (8, 1, 3)]),
}


def forget_replacements():
    emulate_bf16.cache_clear()
    precision.mend_small_convolutions.cache_clear()


@pytest.fixture(autouse=True)
def own_kernels():
    """Once nothing holds the replacements, torch goes back to its own kernels."""
    forget_replacements()
    yield
    forget_replacements()


def output_and_gradients(name, dtype, computed_in=None):
    product, shapes = PRODUCTS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).to(computed_in or dtype).requires_grad_() for shape in shapes]
    output = product(*inputs)
    gradients = torch.autograd.grad(output, inputs, torch.randn(output.shape).to(dtype).to(output.dtype))
    return [output, *gradients]


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_summed_in_fp32_and_rounded_once(name):
    own = output_and_gradients(name, torch.bfloat16)
    rounded = [each.bfloat16() for each in output_and_gradients(name, torch.bfloat16, torch.float32)]
    emulate_bf16()
    emulated = output_and_gradients(name, torch.bfloat16)
    torch.testing.assert_close(emulated, rounded, rtol=0, atol=0)
    for ours, theirs in zip(emulated, own, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 * theirs.abs().max().item())


@pytest.mark.parametrize("name", PRODUCTS)
def test_fp32_is_untouched(name):
    own = output_and_gradients(name, torch.float32)
    emulate_bf16()
    torch.testing.assert_close(output_and_gradients(name, torch.float32), own, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "has_bf16", "emulated"), [("bf16", False, True), ("bf16", True, False), ("auto", False, False)]
)
def test_only_bf16_on_a_cpu_without_it_is_emulated(name, has_bf16, emulated, monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bf16_kernels", lambda: has_bf16)
    precision.Precision(name, torch.device("cpu"))
    assert ("precision.py" in torch._C._dispatch_dump("aten::mm")) == emulated


def test_muon_orthogonalises_through_the_emulation():
    torch.manual_seed(0)
    gradient, coefficients = torch.randn(16, 48), [(3.4445, -4.775, 2.0315)]
    exact = zeropower_via_newtonschulz(gradient, 5, coefficients, dtype=torch.float32)
    emulate_bf16()
    with torch.profiler.profile() as profile:
        emulated = zeropower_via_newtonschulz(gradient, 5, coefficients)
    torch.testing.assert_close(emulated.float(), exact, atol=0.03, rtol=0)
    assert sum(event.count for event in profile.key_averages() if event.key == "aten::_to_copy") > 3 * 15


@pytest.mark.parametrize(("side", "taps", "stride"), [(1, 3, 2), (1, 7, 1), (2, 7, 1), (2, 3, 2), (8, 3, 1)])
def test_a_convolution_on_a_tiny_map_has_the_right_gradient(side, taps, stride):
    precision.Precision("bf16", torch.device("cpu"))
    torch.manual_seed(0)
    images, weight = torch.randn(16, side, side, 64).permute(0, 3, 1, 2), torch.randn(64, 64, taps, taps)

    def gradient(dtype):
        stale = [torch.full_like(weight, 1e30) for _ in range(4)]  # what fresh memory may hold
        del stale
        own = weight.to(dtype).clone().requires_grad_()
        functional.conv2d(images.to(dtype), own, None, stride, taps // 2).sum().backward()
        return own.grad.float()

    exact = gradient(torch.float32)
    assert all((gradient(torch.bfloat16) - exact).norm() < 0.02 * exact.norm() for _ in range(5))


def on_a_cpu(monkeypatch, has_bf16):
    monkeypatch.setattr(precision, "cpu_has_bf16_instructions", lambda: has_bf16)


@pytest.mark.parametrize(("has_bf16", "name"), [(True, "bf16"), (False, "fp32")])
def test_a_run_keeps_the_format_that_auto_chose_and_is_scored_in_fp32(has_bf16, name, monkeypatch):
    words = (*DIGITS, *TINY, "train.max_steps=4")
    on_a_cpu(monkeypatch, has_bf16)
    train(*words, "run_dir=whole")
    stop_at(2, *words, "run_dir=moved")
    on_a_cpu(monkeypatch, not has_bf16)
    train(*words, "run_dir=moved")
    command("eval_extrapolation", "checkpoint=moved", "run_dir=scores")
    assert [result(run)["precision"] for run in ("whole", "moved", "scores")] == [name, name, "fp32"]
    assert_same_weights("moved", "whole")
    assert result("scores")["cells"][0]["top1"] == result("whole")["top1"]


@pytest.mark.parametrize(
    ("more", "chosen", "is_fused"),
    [
        ("train.precision=bf16", None, False),
        ("train.precision=bf16", "1", True),
        ("train.precision=fp32", None, True),
        ("train.precision=bf16 dataset.image_size=32 model.patch_size=1 train.batch_size=2", None, True),
    ],
)
def test_only_training_on_few_tokens_in_bf16_is_unfused(more, chosen, is_fused, monkeypatch):
    monkeypatch.setenv("TIMM_FUSED_ATTN", chosen) if chosen else monkeypatch.delenv("TIMM_FUSED_ATTN", False)
    seen = set()

    def note(module, inputs):
        if isinstance(module, Attention):
            seen.add((module.training, module.fused_attn))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(*DIGITS, *TINY, "train.max_steps=1", *more.split())
    assert seen == {(True, is_fused), (False, True)}
