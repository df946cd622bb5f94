"""Turning windows on and off in a model that is already built."""

from typing import Any, NamedTuple

from torch import nn

from localformer.errors import UserError
from localformer.families.windows import check_windows
from localformer.windows import in_timm, in_transformers
from localformer.windows.attention import Windows
from localformer.windows.grids import GridCarrier
from localformer.windows.layers import WindowedLayer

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
    found = [
        (library, module, vit)
        for module in reversed(
            _modules(model)
        )  # a ViT comes before a wrapper that offers its parts as its own
        for library in (in_timm, in_transformers)
        if (vit := library.as_vit(module)) and vit.layers
    ]
    if not found:
        raise UserError(
            f"{type(model).__name__} holds no ViT that can take windows. That needs one of timm or transformers, "
            "with a convolution that makes the patches, and attention over all of them without a position bias."
        )
    disable(model)
    for library, module, vit in found:
        if any(CHANGE in vars(layer) for layer in vit.layers):
            continue
        carrier = GridCarrier(module, vit.embedding, vit.read_grid, vit.layers)
        for depth, layer in enumerate(vit.layers):
            windows = Windows("hilbert", window, pool, keys, shift=depth % 2 == 1)
            new = library.attributes(
                layer, WindowedLayer(type(module).__name__, windows, carrier, vit.sequence)
            )
            replaced = {key: value for key, value in vars(layer).items() if key in new}
            vars(layer).update(new, **{CHANGE: _Change(carrier, list(new), replaced)})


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
