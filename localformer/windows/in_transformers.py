"""Windows in a ViT of `transformers`, as one more implementation in its `AttentionInterface`.

Most of its ViTs pass unknown keyword arguments on to their attention, so the grid travels as one. `GridWatch` serves
those that do not, such as SigLIP and YOLOS.
"""

import copy
import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from localformer.errors import UserError
from localformer.windows.layer import Change, Grid, Tokens, Vit, WindowedLayer

IMPLEMENTATION = "localformer_windows"
# The weights of `embeddings` that are tokens before the patches, and after them.
BEFORE = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
AFTER = ("detection_tokens",)
Keywords = dict[str, Tensor]
_GRID_OF_CALL: ContextVar[Grid | None] = ContextVar("grid", default=None)


def transformers_vit(module: nn.Module) -> Vit | None:
    if not isinstance(embeddings := getattr(module, "embeddings", None), nn.Module):
        return None
    if not (convolutions := [part for part in embeddings.modules() if isinstance(part, nn.Conv2d)]):
        return None
    if hasattr(embeddings, "random_masking"):
        raise UserError(f"{type(module).__name__} shuffles its patches. Load its weights into a ViTModel.")
    layers = [layer for layer in module.modules() if _asks_the_interface(layer)]
    tokens = Tokens("zigzag", _count(embeddings, BEFORE), _count(embeddings, AFTER))
    return Vit(layers, tokens, _install, partial(_pass_grid, module, convolutions[-1], layers))


def _asks_the_interface(layer: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _count(embeddings: nn.Module, names: tuple[str, ...]) -> int:
    return sum(weight.shape[:-1].numel() for name, weight in embeddings.named_parameters() if name in names)


def _install(change: Change, layer: Any, windowed: WindowedLayer) -> None:
    """The layer gets its own config, since other models may share the one it has."""
    config = copy.deepcopy(layer.config)
    config._attn_implementation = IMPLEMENTATION
    change.set(layer, config=config, windowed=windowed, grid_watch=None, registration=_Registration())


def _pass_grid(vit: nn.Module, convolution: nn.Conv2d, layers: list[nn.Module], change: Change) -> None:
    on_the_way = [part for part in vit.modules() if not set(layers).isdisjoint(part.modules())]
    if all(_passes_keywords_on(part) for part in on_the_way if not isinstance(part, nn.ModuleList)):
        change.hooks.append(vit.register_forward_pre_hook(partial(_add_grid, convolution), with_kwargs=True))
        return
    watch = GridWatch()
    change.hooks.append(vit.register_forward_pre_hook(partial(watch.begin, convolution), with_kwargs=True))
    change.hooks.append(vit.register_forward_hook(watch.end, always_call=True))
    change.hooks.append(convolution.register_forward_hook(watch.see))
    for layer in layers:
        change.set(layer, grid_watch=watch)


def _passes_keywords_on(module: nn.Module) -> bool:
    """Whether the module's `forward` takes **kwargs and passes them on."""
    return inspect.getsource(type(module).forward).count("**kwargs") > 1


def _grid(convolution: Any, args: tuple[Tensor, ...], kwargs: Keywords) -> Grid:
    """The patch grid of the images in a ViT's arguments."""
    images = args[0] if args else kwargs["pixel_values"]
    padding = (0, 0) if convolution.padding == "valid" else convolution.padding
    sides = zip(images.shape[-2:], convolution.kernel_size, convolution.stride, padding, strict=True)
    height, width = ((side + 2 * pad - kernel) // stride + 1 for side, kernel, stride, pad in sides)
    return height, width


def _add_grid(convolution: nn.Conv2d, vit: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> object:
    return args, {**kwargs, "localformer_grid": _grid(convolution, args, kwargs)}


class GridWatch:
    """Knows the grid while the ViT is being called. Its methods are never compiled, so they are never out of date."""

    def __init__(self) -> None:
        self.seen: set[Grid] = set()

    @torch.compiler.disable
    def begin(
        self, convolution: nn.Conv2d, vit: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords
    ) -> None:
        _GRID_OF_CALL.set(_grid(convolution, args, kwargs))

    @torch.compiler.disable
    def end(self, *_: object) -> None:
        _GRID_OF_CALL.set(None)

    @torch.compiler.disable
    def see(self, convolution: nn.Module, images: object, patches: Tensor) -> None:
        self.seen.add((patches.shape[-2], patches.shape[-1]))

    @torch.compiler.disable
    def grid(self, patches: int) -> Grid | None:
        """The current call's grid. Outside a call (checkpoint recomputation), the only seen grid that fits, or None."""
        fitting = [grid for grid in self.seen.copy() if grid[0] * grid[1] == patches]
        return _GRID_OF_CALL.get() or (fitting[0] if len(fitting) == 1 else None)


class _Registration:
    """An object, so that a model which is unpickled in another process registers the implementation there."""

    def __init__(self) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(IMPLEMENTATION, _attention)

    def __reduce__(self) -> tuple[type, tuple[()]]:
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
    localformer_grid: Grid | None = None,
    **unused: object,
) -> tuple[Tensor, None]:
    patches = key.shape[-2] - layer.windowed.tokens.before - layer.windowed.tokens.after
    if (grid := localformer_grid or (layer.grid_watch and layer.grid_watch.grid(patches))) is None:
        raise UserError(
            f"A block of {layer.windowed.name} ran outside a call of that model, so the grid of its image is not "
            "known. Call the whole model. Under gradient checkpointing, give it images of one shape."
        )
    mask = position_bias if attention_mask is None else attention_mask
    if torch.compiler.is_exporting() and mask is not None and mask.dtype == torch.bool:
        # In an export, and under torch 2.11's compiler, `transformers` makes a mask even if it hides nothing.
        torch._assert_async(mask.all(), "Attention that is masked cannot take windows.")
        mask = None
    is_causal = layer.is_causal if is_causal is None else is_causal
    mixed = layer.windowed(grid, query, key, value, mask, dropout, is_causal, scaling)
    return mixed.transpose(1, 2).contiguous(), None
