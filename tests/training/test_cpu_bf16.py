"""bf16 through the fp32 kernels gives what torch's own bf16 kernels give, up to rounding."""

import pytest
import torch
from torch.nn import functional

from localformer.training import ranks
from localformer.training.ranks import emulate_bf16

PRODUCTS = {
    "mm": (torch.mm, [(9, 64), (64, 7)]),
    "addmm": (functional.linear, [(9, 64), (7, 64), (7,)]),
    "bmm": (torch.bmm, [(3, 9, 64), (3, 64, 7)]),
    "patches": (lambda *given: functional.conv2d(*given, stride=4), [(2, 3, 16, 16), (8, 3, 4, 4), (8,)]),
    "depthwise": (lambda *given: functional.conv1d(*given, padding=1, groups=8), [(2, 8, 16), (8, 1, 3)]),
}


@pytest.fixture(autouse=True)
def own_kernels():
    """Once nothing holds the replacements, torch goes back to its own kernels."""
    emulate_bf16.cache_clear()
    yield
    emulate_bf16.cache_clear()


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
    monkeypatch.setattr(ranks, "cpu_has_bf16", lambda: has_bf16)
    ranks.Precision(name, torch.device("cpu"))
    assert ("ranks.py" in torch._C._dispatch_dump("aten::mm")) == emulated
