"""Turning windows on and off in a ViT of timm or `transformers`.

In timm they travel in `attn_mask`, which a layer passes on to torch's fused attention. In `transformers` they are
one more implementation in its `AttentionInterface`.

Either way, a layer sees only a sequence, so hooks carry the grid to it.
A forward pass stays on one thread, so the thread keeps its grid. Checkpointing repeats a block later, on any
thread, and gives it nothing but its tokens. So the grid is also kept with the memory of those tokens.
"""

import copy
import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.module_tracker import ModuleTracker

from localformer.config.options import check_windows
from localformer.curves import order
from localformer.curves.names import in_turn
from localformer.errors import UserError
from localformer.windows.attention import Windows
from localformer.windows.spans import Layout

Grid = tuple[int, int]
GridReader = Callable[[Any, Tensor, Tensor], Sequence[int]]  # from an embedding, its input and its output

# By storage, because reentrant checkpointing detaches a tensor. An entry lasts as long as its tokens.
_GRIDS: WeakKeyDictionary[UntypedStorage, Grid] = WeakKeyDictionary()
_TRACKER = ModuleTracker()  # its `is_bw` is torch's public way to ask whether a backward pass is running


class _Running(threading.local):
    grid: Grid | None = None  # of the last images that this thread embedded
    recalled: Grid | None = None  # of the tokens on which a layer is being repeated
    began_again = False  # a checkpoint has repeated the embedding, and no tokens have its grid yet

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has no pass running."""
        return _Running, ()


class GridCarrier:
    """Hooks that take the grid from the `embedding` of a ViT to its attention `layers`."""

    def __init__(
        self, vit: nn.Module, embedding: nn.Module, read: GridReader, layers: list[nn.Module]
    ) -> None:
        self.read, self.running = read, _Running()
        self.seen: set[Grid] = set()
        self.hooks = [embedding.register_forward_hook(self._begin)]
        for layer in layers:
            self.hooks.append(layer.register_forward_pre_hook(self._recall, with_kwargs=True))
            self.hooks.append(layer.register_forward_hook(self._forget, always_call=True))
        # A block's parts too, since `transformers` repeats a block without its own hooks.
        for block in _blocks(vit, layers):
            self.hooks += [part.register_forward_hook(self._carry) for part in (block, *block.children())]

    def grid(self, patches: int) -> Grid:
        """The grid of the pass that is running or being repeated. Failing that, the only one that fits."""
        own = self.running.recalled if _is_repeat() else self.running.grid
        if own is not None and own[0] * own[1] == patches:
            return own
        fitting = sorted(grid for grid in self.seen.copy() if grid[0] * grid[1] == patches)
        if len(fitting) > 1:
            shapes = " or ".join(f"{height}x{width}" for height, width in fitting)
            raise UserError(
                f"Attention in windows cannot tell whether these tokens are of {shapes} patches. "
                "Checkpoint whole blocks and do not offload their inputs, or give images of one shape."
            )
        if fitting:
            return fitting[0]
        if own is None:
            raise UserError(
                "Attention in windows needs the image's grid. Call the model, not its blocks alone."
            )
        return own  # which the layer refuses, for the number of its tokens

    def _begin(self, embedding: nn.Module, inputs: tuple[Tensor, ...], patches: Tensor) -> None:
        # As plain integers, so that `torch.compile` makes one graph for each grid.
        height, width = map(operator.index, self.read(embedding, inputs[0], patches))
        self.running.grid = height, width
        if not torch.compiler.is_compiling():
            self.seen.add((height, width))
            self.running.began_again = _is_repeat()

    def _carry(self, part: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        """A forward pass marks what a part is given. In a repeat, the mark goes on to what the part makes."""
        if torch.compiler.is_compiling() or not inputs or (given := _storage(inputs[0])) is None:
            return
        is_new = not _is_repeat() or (self.running.began_again and given not in _GRIDS)
        if is_new and self.running.grid is not None:
            _GRIDS[given] = self.running.grid
            self.seen.add(self.running.grid)  # the embedding may have been compiled
        self.running.began_again = False
        if _is_repeat() and given in _GRIDS and (made := _storage(output)) is not None:
            _GRIDS[made] = _GRIDS[given]

    def _recall(self, layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        if _is_repeat():
            given = _storage(inputs[0] if inputs else named.get("hidden_states"))
            self.running.recalled = None if given is None else _GRIDS.get(given)

    def _forget(self, layer: nn.Module, inputs: object, output: object) -> None:
        if _is_repeat():
            self.running.recalled = None


def _is_repeat() -> bool:
    """Whether a checkpoint is repeating a part of a pass. A compiled one has its grid in its graph."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def _blocks(vit: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """The members of a list of modules that hold one of `layers`."""
    lists = (module for module in vit.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    return [block for members in lists for block in members if not set(layers).isdisjoint(block.modules())]


def _storage(tokens: object) -> UntypedStorage | None:
    try:
        return tokens.untyped_storage() if isinstance(tokens, Tensor) else None
    except NotImplementedError:  # under `torch.func`, a tensor has none
        return None


MASKED = "masks its attention or adds a bias to it"


class Vit(NamedTuple):
    """The parts of a vision transformer that windows need."""

    embedding: nn.Module  # which makes the patches
    read_grid: GridReader
    layers: list[nn.Module]  # which attend over them
    sequence: tuple[str, int, int]  # the last three of `Layout`
    attributes: Callable[[Any, "WindowedLayer"], dict[str, Any]]  # those that make a layer call its windows


@dataclass(frozen=True)
class WindowedLayer:
    name: str  # of the ViT's class
    windows: Windows
    carrier: GridCarrier
    sequence: tuple[str, int, int]  # the last three of `Layout`

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """The arguments are those of `scaled_dot_product_attention`."""
        curve, before, after = self.sequence
        extras = before + after
        height, width = self.carrier.grid(key.shape[-2] - extras)
        if attn_mask is not None or is_causal:
            self.refuse(MASKED)
        if query.ndim != 4 or not query.shape[2] == key.shape[2] == height * width + extras:
            self.refuse(
                f"attends over {key.shape[-2]} tokens, not over its {height}x{width} patches and "
                f"{extras} other tokens"
            )
        layout = Layout(height, width, curve, before, after)
        return self.windows.attend(query, key, value, layout, dropout_p, scale)

    def refuse(self, fault: str) -> NoReturn:
        raise UserError(
            f"{self.name} {fault}, so it cannot take windows. Call localformer.windows.disable, or drop window."
        )


def _timm_vit(module: Any) -> Vit | None:
    embedding: Any = getattr(module, "patch_embed", None)
    if not (hasattr(embedding, "dynamic_feat_size") and hasattr(module, "num_prefix_tokens")):
        return None
    layers = [layer for layer in getattr(module, "blocks", module).modules() if _takes_a_mask(layer)]
    return Vit(
        embedding,
        _timm_grid,
        layers,
        (getattr(module, "token_curve", getattr(module, "curve", "zigzag")), module.num_prefix_tokens, 0),
        _timm_attributes,
    )


def _timm_grid(embedding: Any, images: Tensor, patches: Tensor) -> Sequence[int]:
    """From the whole embedding, because `set_input_size` replaces its convolution."""
    return patches.shape[1:3] if patches.ndim == 4 else embedding.dynamic_feat_size(images.shape[-2:])


def _takes_a_mask(layer: nn.Module) -> bool:
    return hasattr(layer, "fused_attn") and "attn_mask" in inspect.signature(type(layer).forward).parameters


def _timm_attributes(layer: Any, windowed: WindowedLayer) -> dict[str, Any]:
    return {
        "fused_attn": True,
        "forward": partial(_forward, layer.forward, _Mask(windowed), layer.fused_attn),
    }


def _forward(
    forward: Callable[..., Any],
    mask: "_Mask",
    is_fused: bool,
    *args: Any,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if attn_mask is not None:
        mask.windowed.refuse(MASKED)
    with nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):  # timm's TIMM_FUSED_ATTN
        return forward(*args, attn_mask=mask, **kwargs)


class _Mask:
    """torch hands a call to any argument that has `__torch_function__`, so this one receives the attention."""

    def __init__(self, windowed: WindowedLayer) -> None:
        self.windowed = windowed

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            raise UserError(
                f"This model {MASKED}, so it cannot take windows. Call localformer.windows.disable."
            )
        return kwargs["attn_mask"].windowed(*args, **{**kwargs, "attn_mask": None})


IMPLEMENTATION = "localformer_windows"
# The weights of `embeddings` that are tokens before the patches, and after them.
BEFORE = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
AFTER = ("detection_tokens",)


def _transformers_vit(module: nn.Module) -> Vit | None:
    if not isinstance(embeddings := getattr(module, "embeddings", None), nn.Module):
        return None
    if not (convolutions := [part for part in embeddings.modules() if isinstance(part, nn.Conv2d)]):
        return None
    if hasattr(embeddings, "random_masking"):
        raise UserError(f"{type(module).__name__} shuffles its patches. Load its weights into a ViTModel.")
    layers = [layer for layer in module.modules() if _asks_the_interface(layer)]
    sequence = "zigzag", _tokens(embeddings, BEFORE), _tokens(embeddings, AFTER)
    return Vit(convolutions[-1], _transformers_grid, layers, sequence, _transformers_attributes)


def _transformers_grid(convolution: nn.Module, images: Tensor, patches: Tensor) -> Sequence[int]:
    return patches.shape[-2:]


def _asks_the_interface(layer: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _tokens(embeddings: nn.Module, names: tuple[str, ...]) -> int:
    return sum(weight.shape[:-1].numel() for name, weight in embeddings.named_parameters() if name in names)


def _transformers_attributes(layer: Any, windowed: WindowedLayer) -> dict[str, Any]:
    """The layer gets its own config, since other models may share the one it has."""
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


CHANGE = "_localformer_change"  # the attribute in which a layer keeps its `_Change`


class _Change(NamedTuple):
    carrier: GridCarrier
    names: list[str]  # of the attributes that were set
    replaced: dict[str, Any]


def enable(model: nn.Module, window: int = 256, pool: int = 16, keys: int | None = None) -> None:
    """Make every ViT in `model`, of timm or `transformers`, attend in windows along the Hilbert curve.

    The model changes in place. Its inputs, outputs and state dict keep their order, shapes and names, and the
    image's size may change between calls. A second call replaces the settings of the first.

    Args:
        window: the tokens in a window.
        pool: the mean number of tokens outside the window for each key. 1 is full attention, 0 is windows alone.
        keys: a fixed number of keys for each window, its own tokens included. It replaces `pool`.
    """
    check_windows(window, pool, keys)
    if window is None:
        raise UserError("enable needs a window, such as 256. For full attention, call disable.")
    modules = _modules(model)[::-1]  # a ViT comes before a wrapper that offers its parts as its own
    found = [
        (module, vit)
        for module in modules
        if (vit := _timm_vit(module) or _transformers_vit(module)) and vit.layers
    ]
    if any(getattr(module, "window", None) for module, _ in found):
        raise UserError(
            "This model was built with windows. To change them, give window= to localformer.load."
        )
    if not found:
        raise UserError(
            f"{type(model).__name__} holds no ViT that can take windows. That needs one of timm or transformers, "
            "with a convolution that makes the patches, and attention over all of them without a position bias."
        )
    disable(model)
    for module, vit in found:
        if not any(CHANGE in vars(layer) for layer in vit.layers):
            for layer, change in _attach(module, vit, Windows("hilbert", window, pool, keys)).items():
                vars(layer)[CHANGE] = change


def build_in(model: nn.Module, windows: Windows) -> None:
    """As `enable`, for the constructor of one of our ViTs. These windows are part of it, so `disable` keeps them."""
    vit = _timm_vit(model)
    assert vit is not None
    _attach(model, vit, windows)


def _attach(module: nn.Module, vit: Vit, windows: Windows) -> dict[nn.Module, _Change]:
    carrier = GridCarrier(module, vit.embedding, vit.read_grid, vit.layers)
    changes, curves = {}, in_turn(windows.curve)
    for curve in curves:
        order(curve, 1, 1)  # refuses an unknown curve now, not at the first batch
    for depth, layer in enumerate(vit.layers):
        turn, index = divmod(depth, len(curves))
        own = replace(windows, curve=curves[index], shift=turn % 2 == 1)
        new = vit.attributes(layer, WindowedLayer(type(module).__name__, own, carrier, vit.sequence))
        replaced = {key: value for key, value in vars(layer).items() if key in new}
        vars(layer).update(new)
        changes[layer] = _Change(carrier, list(new), replaced)
    return changes


def disable(model: nn.Module) -> None:
    """Undo `enable`. A model without its windows is left as it is."""
    for layer in _modules(model):
        if change := vars(layer).pop(CHANGE, None):
            for hook in change.carrier.hooks:
                hook.remove()
            for name in change.names:
                del vars(layer)[name]
            vars(layer).update(change.replaced)


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise UserError(f"Give a torch module, not a {type(model).__name__}. A pipeline has it as .model.")
    return list(model.modules())
