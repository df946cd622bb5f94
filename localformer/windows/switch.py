"""Turning windows on and off in a ViT of timm or `transformers`."""

from dataclasses import replace

from torch import nn

from localformer.config.options import check_windows
from localformer.curves.names import in_turn
from localformer.curves.orders import check_curve
from localformer.errors import UserError
from localformer.windows.attention import Windows
from localformer.windows.in_timm import timm_vit
from localformer.windows.in_transformers import transformers_vit
from localformer.windows.layer import Change, Vit, WindowedLayer

CHANGE = "_localformer_change"  # the attribute in which the layers of a ViT keep its `Change`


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
    vits = [(module, timm_vit(module) or transformers_vit(module)) for module in modules]
    found = [(module, vit) for module, vit in vits if vit and vit.layers]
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
            change = _attach(module, vit, Windows("hilbert", window, pool, keys))
            for layer in vit.layers:
                change.set(layer, **{CHANGE: change})


def build_in(model: nn.Module, windows: Windows) -> None:
    """As `enable`, for the constructor of one of our ViTs. These windows are part of it, so `disable` keeps them."""
    vit = timm_vit(model)
    assert vit is not None
    _attach(model, vit, windows)


def _attach(module: nn.Module, vit: Vit, windows: Windows) -> Change:
    change, curves = Change(), in_turn(windows.curve)
    for curve in curves:
        check_curve(curve)  # refuses an unknown curve now, not at the first batch
    for depth, layer in enumerate(vit.layers):
        turn, index = divmod(depth, len(curves))
        own = replace(windows, curve=curves[index], shift=turn % 2 == 1)
        vit.install(change, layer, WindowedLayer(type(module).__name__, own, vit.tokens))
    vit.pass_grid(change)
    return change


def disable(model: nn.Module) -> None:
    """Undo `enable`. A model that `enable` has not changed is left as it is."""
    for layer in _modules(model):
        if change := vars(layer).get(CHANGE):
            change.undo()


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise UserError(f"Give a torch module, not a {type(model).__name__}. A pipeline has it as .model.")
    return list(model.modules())
