"""Two settings that make a job faster on a CPU. Only a command's own process gets them. docs/speed.md measures both."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from localformer.training.precision import Precision

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
# Up to this many tokens, unfused attention in bf16 needs no more memory than fused attention in fp32.
MOST_UNFUSED_TOKENS = 600


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of large tensors. By default it returns their pages to the system at every step."""
    is_chosen = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def unfusable_attention(model: nn.Module, precision: Precision) -> list[nn.Module]:
    """The layers that train faster without torch's fused attention, whose bf16 backward pass is slow on a CPU."""
    if (precision.device.type, precision.name) != ("cpu", "bf16") or "TIMM_FUSED_ATTN" in os.environ:
        return []
    return [
        layer
        for vit in model.modules()
        if 0 < (getattr(getattr(vit, "patch_embed", None), "num_patches", 0) or 0) <= MOST_UNFUSED_TOKENS
        for layer in vit.modules()
        # Windows replace a layer's `forward`, and need the fused call.
        if getattr(layer, "fused_attn", False) and "forward" not in vars(layer)
    ]


@contextmanager
def unfused(layers: Sequence[Any]) -> Iterator[None]:
    """Only a training step is unfused. An evaluation may meet larger images, and must score as `load` does."""
    for layer in layers:
        layer.fused_attn = False
    try:
        yield
    finally:
        for layer in layers:
            layer.fused_attn = True
