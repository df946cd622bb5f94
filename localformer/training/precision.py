"""The number format in which a job computes, and what bf16 needs on a CPU."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from localformer.errors import UserError

# The format of a run of format 1 or 2. A CPU trained those in fp32.
UNRECORDED = "unrecorded"
Kernel: TypeAlias = "torch._C._SafeKernelFunction"  # what `torch.library.get_kernel` returns


class Precision:
    """`earlier` is the format of the stored job, if there is one. "auto" keeps it if the device has it."""

    def __init__(self, name: str, device: torch.device, earlier: str | None = None) -> None:
        usable = _formats(device)
        # Predictions and exports are in fp32, and so a CPU scores in fp32 too, unless a format is asked for.
        self.scores_in_fp32 = name == "auto" and device.type == "cpu"
        if name == "auto":
            if earlier == UNRECORDED and device.type == "cpu":
                earlier = "fp32"
            name = earlier if earlier in usable else usable[0]
        if name == "bf16" and name not in usable:
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
        if name == "bf16":
            prepare_bf16(device)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            # TF32 keeps 10 bits of a float's 23. Left alone, convolutions use it and matrix products do not.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = name != "fp32"
        self.name, self.device = name, device

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.name != "fp32")

    def for_scoring(self) -> torch.autocast:
        return torch.autocast("cpu", enabled=False) if self.scores_in_fp32 else self.autocast()

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")


def _formats(device: torch.device) -> list[str]:
    """The formats in which the device trains at a useful speed, the fastest first."""
    if device.type != "cuda":
        return ["bf16", "fp32"] if cpu_has_bf16_instructions() else ["fp32", "bf16"]
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]


def cpu_has_bf16_kernels() -> bool:
    """With AVX-512, torch's bf16 kernels are about as fast as fp32 even if the CPU has no bf16 instructions."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_bf16_instructions() -> bool:
    """Only these make bf16 faster than fp32. Every CPU with Intel's AMX has them too."""
    return cpu_has_bf16_kernels() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prepare_bf16(device: torch.device) -> None:
    """Call this before anything is computed in bf16."""
    if device.type == "cpu":
        (mend_small_convolutions if cpu_has_bf16_kernels() else emulate_bf16)()


@cache
def emulate_bf16() -> torch.library.Library:
    """Run the CPU's bf16 matmuls and convolutions on fp32 kernels.

    Without AVX-512, torch's own kernels are about ten times slower than fp32. The instructions for bf16 add
    up in fp32 and round the result, and so does this. A bf16 run can therefore be repeated on any CPU.
    """
    return _wrap_kernels(("mm", "addmm", "addmm.out", "bmm", "convolution", "convolution_backward"), _in_fp32)


@cache
def mend_small_convolutions() -> torch.library.Library:
    """Take the gradients of a convolution in fp32 if its input is smaller than its kernel, as in a ResNet's last stage.

    In bf16, the CPU kernel of torch 2.14 leaves uninitialised memory in the gradient of such a weight.
    """
    return _wrap_kernels(("convolution_backward",), _in_fp32_if_small)


def _wrap_kernels(operators: Sequence[str], wrapper: Callable[..., object]) -> torch.library.Library:
    """The wrappers stay in place for as long as the returned library is alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        for name in operators:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(wrapper, kernel), "CPU", with_keyset=True)
    return library


def _in_fp32_if_small(kernel: Kernel, keys: torch.DispatchKeySet, *arguments: Any) -> object:
    _, images, weight, _, _, _, dilation, *_ = arguments
    sides = zip(images.shape[2:], weight.shape[2:], strict=True)
    if any(side <= max(dilation) * (taps - 1) for side, taps in sides):
        return _in_fp32(kernel, keys, *arguments)
    return kernel.call_boxed(keys, *arguments)


def _in_fp32(kernel: Kernel, keys: torch.DispatchKeySet, *arguments: object, **options: object) -> object:
    if any(torch.is_tensor(each) and each.dtype != torch.bfloat16 for each in arguments):
        return kernel.call_boxed(keys, *arguments, **options)
    widened = [each.float() if torch.is_tensor(each) else each for each in arguments]
    if torch.is_tensor(out := options.get("out")):
        result = kernel.call_boxed(keys, *widened, **options | {"out": torch.empty(0)})
        return out.resize_(result.shape).copy_(result)
    result = kernel.call_boxed(keys, *widened, **options)
    if torch.is_tensor(result):
        return result.bfloat16()
    return tuple(None if each is None else each.bfloat16() for each in result)
