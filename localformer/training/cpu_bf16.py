"""bf16 on a CPU without bf16 instructions, where torch's own kernels train about ten times slower than fp32.

Those instructions multiply bf16 numbers and add them up in fp32, and the result is rounded to bf16. An fp32 kernel on
the same numbers does the same, except for the order of its sums. So a bf16 run can be repeated on any CPU.
"""

import warnings
from functools import cache, partial
from typing import Any

import torch

OPERATORS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")


def cpu_has_bf16() -> bool:
    """Whether torch has fast bf16 kernels for this CPU."""
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def fp32_kernels() -> torch.library.Library:
    """Sends the CPU's bf16 products to the fp32 kernels, for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        for name in OPERATORS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_in_fp32, kernel), "CPU", with_keyset=True)
    return library


@cache
def emulate_bf16() -> torch.library.Library:
    """For the rest of this process."""
    return fp32_kernels()


def _in_fp32(kernel: Any, keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
    if any(torch.is_tensor(each) and each.dtype != torch.bfloat16 for each in arguments):
        return kernel.call_boxed(keys, *arguments, **options)
    widened = [each.float() if torch.is_tensor(each) else each for each in arguments]
    result = kernel.call_boxed(keys, *widened, **options)
    if torch.is_tensor(result):
        return result.bfloat16()
    return tuple(None if each is None else each.bfloat16() for each in result)
