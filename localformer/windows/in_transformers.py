"""Windows in the ViTs of `transformers`, as one more implementation in its `AttentionInterface`."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from localformer.errors import UserError
from localformer.windows.layers import Vit, WindowedLayer

IMPLEMENTATION = "localformer_windows"
# The weights of `embeddings` that are tokens before the patches, and after them.
BEFORE, AFTER = (
    ("cls_token", "class_embedding", "distillation_token", "register_tokens"),
    ("detection_tokens",),
)


def as_vit(module: nn.Module) -> Vit | None:
    if not isinstance(embeddings := getattr(module, "embeddings", None), nn.Module):
        return None
    if not (convolutions := [part for part in embeddings.modules() if isinstance(part, nn.Conv2d)]):
        return None
    if hasattr(embeddings, "random_masking"):
        raise UserError(f"{type(module).__name__} shuffles its patches. Load its weights into a ViTModel.")
    layers = [layer for layer in module.modules() if _asks_the_interface(layer)]
    sequence = "zigzag", _tokens(embeddings, BEFORE), _tokens(embeddings, AFTER)
    return Vit(convolutions[-1], _grid, layers, sequence)


def _grid(convolution: nn.Module, images: Tensor, patches: Tensor) -> Sequence[int]:
    return patches.shape[-2:]


def _asks_the_interface(layer: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _tokens(embeddings: nn.Module, names: tuple[str, ...]) -> int:
    return sum(weight.shape[:-1].numel() for name, weight in embeddings.named_parameters() if name in names)


def attributes(layer: Any, windowed: WindowedLayer) -> dict[str, Any]:
    """What makes `layer` call `windowed`. It gets its own config, since other models may share the one it has."""
    config = copy.deepcopy(layer.config)
    config._attn_implementation = IMPLEMENTATION
    return {"config": config, "windowed": windowed, "registration": _Registration()}


class _Registration:
    """An object, so that a model which is unpickled in another process registers the implementation there."""

    def __init__(self) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(IMPLEMENTATION, _attention)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    mask = position_bias if attention_mask is None else attention_mask
    is_causal = layer.is_causal if is_causal is None else is_causal
    return layer.windowed(query, key, value, mask, dropout, is_causal, scaling).transpose(
        1, 2
    ).contiguous(), None
