"""What public ViTs need, whichever library they come from, to become one of our models."""

from typing import Any

from torch import Tensor

from localformer.families.vit import VIT_SIZES
from localformer.weights.architecture import Architecture


def plain_vit(**arguments: Any) -> Architecture:
    """Under the name of our nearest model, which is the one that `init=` then needs."""
    size = min(VIT_SIZES, key=lambda size: abs(VIT_SIZES[size]["embed_dim"] - arguments["embed_dim"]))
    return Architecture(f"vit_{size}", {"flatten": "zigzag", **arguments})


def fold_layer_scale(weights: dict[str, Tensor]) -> None:
    """A gain on each output of a linear layer is exactly a change of that layer."""
    for key in [key for key in weights if key.endswith((".ls1.gamma", ".ls2.gamma"))]:
        gain = weights.pop(key)
        layer = key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * gain[:, None]
        weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * gain
