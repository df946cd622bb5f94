"""The options and the presets of FPN-MLP, whose model is in `models/fpn_mlp.py`."""

from dataclasses import dataclass
from typing import Literal

from localformer.config.options import Arguments, NeighbourOptions, Preset, nano_patch, option


@dataclass(frozen=True, kw_only=True)
class FpnMlpOptions(NeighbourOptions):
    # The order in which four tokens are merged: along the curve (which varies under Hilbert), or row by row.
    merge: Literal["curve", "raster"] = option("curve", weights_depend=True)

    @classmethod
    def side_multiple(cls, arguments: Arguments) -> int:
        """Each stage after the first halves the grid."""
        return 2 ** (len(arguments["widths"]) - 1)


PRESETS = [
    Preset("fpn_mlp", FpnMlpOptions, 32, {"patch_size": 1, "widths": (64, 128, 256, 512)}),
    Preset(
        "fpn_mlp_nano",
        FpnMlpOptions,
        32,
        {"widths": (32, 64, 128), "depth": 1, "mlp_ratio": 2},
        choose_patch=lambda side: nano_patch(side) // 2,
    ),
]
