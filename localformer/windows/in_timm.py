"""Windows in timm's ViTs. They travel in `attn_mask`, which a layer passes on to torch's fused attention."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from localformer.errors import UserError
from localformer.windows.layers import MASKED, Vit, WindowedLayer


def as_vit(module: Any) -> Vit | None:
    embedding: Any = getattr(module, "patch_embed", None)
    if not (hasattr(embedding, "dynamic_feat_size") and hasattr(module, "num_prefix_tokens")):
        return None
    if getattr(module, "window", None):
        raise UserError(
            "This model was built with windows. To change them, give window= to localformer.load."
        )
    layers = [layer for layer in getattr(module, "blocks", module).modules() if _takes_a_mask(layer)]
    return Vit(embedding, _grid, layers, (getattr(module, "curve", "zigzag"), module.num_prefix_tokens, 0))


def _grid(embedding: Any, images: Tensor, patches: Tensor) -> Sequence[int]:
    """From the whole embedding, because `set_input_size` replaces its convolution."""
    return patches.shape[1:3] if patches.ndim == 4 else embedding.dynamic_feat_size(images.shape[-2:])


def _takes_a_mask(layer: nn.Module) -> bool:
    return hasattr(layer, "fused_attn") and "attn_mask" in inspect.signature(type(layer).forward).parameters


def attributes(layer: nn.Module, windowed: WindowedLayer) -> dict[str, Any]:
    """What makes `layer` call `windowed`."""
    return {"fused_attn": True, "forward": partial(_forward, layer.forward, _Mask(windowed))}


def _forward(
    forward: Callable[..., Any], mask: "_Mask", *args: Any, attn_mask: Any = None, **kwargs: Any
) -> Any:
    if attn_mask is not None:
        mask.windowed.refuse(MASKED)
    return forward(*args, attn_mask=mask, **kwargs)


class _Mask:
    """torch hands a call to any argument that has `__torch_function__`, so this one receives the attention."""

    def __init__(self, windowed: WindowedLayer) -> None:
        self.windowed = windowed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            raise UserError(
                f"This model {MASKED}, so it cannot take windows. Call localformer.windows.disable."
            )
        return kwargs["attn_mask"].windowed(*args, **{**kwargs, "attn_mask": None})
