"""The options and the presets of the ViTs and the Localformers, whose model is in `models/localformer.py`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from localformer.config.options import (
    Arguments,
    NeighbourOptions,
    PositionOptions,
    Preset,
    TokenOptions,
    WindowOptions,
    check_windows,
    option,
)
from localformer.errors import require


@dataclass(frozen=True, kw_only=True)
class VitOptions(PositionOptions, TokenOptions, NeighbourOptions, WindowOptions):
    is_backbone: ClassVar[bool] = True

    # Whether the token aggregator follows the position table. It is on for localformer_* and off for vit_*.
    aggregator: bool = option(True, weights_depend=True)
    # Adds a pointwise convolution, which makes the aggregator a depthwise separable convolution.
    pointwise: bool = option(False, weights_depend=True, needs="aggregator")
    # Adds the aggregator's output to its input. This is the default when `init=` adds an aggregator to a ViT.
    residual: bool = option(False, weights_depend=True, needs="aggregator")
    # The aggregator's convolution is initialised as the identity, not at random.
    identity_start: bool = option(True, weights_depend=False, needs="aggregator")
    # Puts an aggregator before every block, not only before the first.
    every_block: bool = option(False, weights_depend=True, needs="aggregator")
    # The position table starts as sines and cosines of each token's place in the image, not at random.
    sincos_start: bool = option(False, weights_depend=False)
    # What the head reads: the mean of the tokens, or the class token.
    pooling: Literal["avg", "token"] = option("token", weights_depend=True, timm="global_pool")

    # These two match public weights. resize="grid" interpolates like timm with `antialias`, else like transformers.
    antialias: bool = option(True, weights_depend=True, is_switch=False)
    norm_eps: float = option(1e-6, weights_depend=True, is_switch=False)

    def check(self) -> None:
        super().check()
        check_windows(self.window, self.pool, self.keys)
        require(
            not self.every_block or (self.aggregator and self.taps == "sequence"),
            "every_block needs the aggregator, with taps=sequence.",
        )

    @classmethod
    def takes_several_curves(cls, arguments: Arguments) -> bool:
        return bool(arguments.get("window"))


VIT_SIZES: dict[str, Arguments] = {
    "t16": {"patch_size": 16, "embed_dim": 192, "depth": 12, "num_heads": 3, "global_pool": "token"},
    "s14": {"patch_size": 14, "embed_dim": 384, "depth": 12, "num_heads": 6, "global_pool": "avg"},
    "b16": {"patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12, "global_pool": "avg"},
    "l14": {"patch_size": 14, "embed_dim": 1024, "depth": 24, "num_heads": 16, "global_pool": "avg"},
    "t2": {"patch_size": 2, "embed_dim": 192, "depth": 12, "num_heads": 3, "global_pool": "token"},
    "nano": {"embed_dim": 64, "depth": 4, "num_heads": 2, "mlp_ratio": 2, "global_pool": "avg"},
}
_KINDS = {
    "vit": {"flatten": "zigzag", "aggregator": False},
    "localformer": {"flatten": "hilbert", "aggregator": True},
}
PRESETS = [
    Preset(
        f"{kind}_{size}", VitOptions, 32 if size in ("t2", "nano") else 224, _KINDS[kind] | VIT_SIZES[size]
    )
    for size in VIT_SIZES
    for kind in _KINDS
]
