"""What a model can do. The module says so in attributes, and one that says nothing gets the safe answer."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Abilities:
    curve: str | None = None  # the curve that it reads along; None for a model that takes no `flatten`
    depends_on_order: bool = True  # False only if its weights give the same function under every curve
    resize_methods: tuple[str, ...] = ()  # the values of `resize` with which `set_input_size` works
    gives_feature_maps: bool = False  # of any image size, as a segmentation backbone must
    takes_vit_weights: bool = (
        False  # `init=` may resize positions and add an aggregator. Else weights must fit
    )
    patch_follows_image: bool = False  # its patch size is not part of the model's size, so `init=` sets it


def abilities(model: nn.Module) -> Abilities:
    return Abilities(**{name: getattr(model, name, safe) for name, safe in vars(Abilities()).items()})


def classifier_names(model: nn.Module) -> list[str]:
    """The layers that map features to classes, by timm's `get_classifier`, or else a layer named `head`."""
    found = model.get_classifier() if hasattr(model, "get_classifier") else getattr(model, "head", None)  # type: ignore[operator]
    layers = found if isinstance(found, tuple | list) else [found]
    return [name for name, module in model.named_modules() if any(module is layer for layer in layers)]
