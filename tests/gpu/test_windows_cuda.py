"""`make test-gpu`: CUDA's fused attention takes the windows, and agrees with the CPU."""

import pytest
import timm
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import localformer.models  # noqa: F401
from benchmarks.timing import cost
from localformer.windows import enable, windowed_attention

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICE = torch.device("cuda")


def with_gradients(qkv, grid, **settings):
    qkv = qkv.detach().requires_grad_()
    mixed = windowed_attention(*qkv, grid, shift=True, **settings)
    return mixed.detach(), torch.autograd.grad(mixed.square().sum(), qkv)[0]


@pytest.mark.parametrize("settings", [{"pool": 0}, {"pool": 16}, {"keys": 301}])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-3), (torch.float16, 3e-2)])
def test_the_memory_efficient_kernel_agrees_with_the_cpu(settings, dtype, atol):
    qkv = torch.randn(3, 2, 6, 1 + 37 * 41, 64, generator=torch.Generator().manual_seed(0))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # so that a fallback is an error
        found = with_gradients(qkv.to(DEVICE, dtype), (37, 41), window=100, **settings)
        with torch.no_grad():  # which gives the kernel a mask
            masked = windowed_attention(*qkv.to(DEVICE, dtype), (37, 41), window=100, shift=True, **settings)
    assert_close(masked, found[0], atol=atol, rtol=atol)
    expected = with_gradients(qkv, (37, 41), window=100, **settings)
    assert_close(found, expected, atol=atol, rtol=atol, check_device=False, check_dtype=False)


def test_a_fixed_budget_makes_the_memory_linear():
    def peak(side):
        qkv = torch.randn(3, 1, 6, 1 + side**2, 64, device=DEVICE)
        return cost(lambda: with_gradients(qkv, (side, side), window=256, keys=768), DEVICE)[1]["mib"]

    assert peak(160) <= 4.5 * peak(80)


def test_a_compiled_model_agrees_under_autocast():
    torch.manual_seed(0)
    model = timm.create_model("localformer_nano", img_size=96, patch_size=4, window=64, pool=4).to(DEVICE)
    images = torch.randn(2, 3, 96, 96, device=DEVICE)

    def step(function):
        with torch.autocast(DEVICE.type, torch.float16):
            logits = function(images)
        return logits, torch.autograd.grad(logits.float().square().sum(), model.blocks[0].attn.qkv.weight)

    assert_close(step(torch.compile(model, fullgraph=True)), step(model), atol=2e-2, rtol=2e-2)


def test_an_enabled_model_agrees_with_the_cpu_under_autocast_and_checkpointing():
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch16_dinov3", depth=2, num_classes=3, init_values=1.0).eval()
    model.set_grad_checkpointing()
    enable(model, window=32, pool=4)
    batches = torch.randn(2, 3, 160, 240), torch.randn(2, 3, 240, 160)

    def step(device):
        model.to(device)
        with torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
            tokens = torch.cat([model.forward_features(x.to(device)) for x in batches]).float()
        return tokens, torch.autograd.grad(tokens[..., 0].mean(), model.blocks[0].attn.qkv.weight)

    assert_close(step(torch.device("cpu")), step(DEVICE), atol=2e-2, rtol=2e-2, check_device=False)
