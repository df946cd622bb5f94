"""The options and the presets of the scans, whose model is in `models/scan.py` and `models/scan_block.py`."""

from dataclasses import dataclass
from typing import ClassVar

from localformer.config.options import Arguments, PositionOptions, Preset, option
from localformer.errors import require


@dataclass(frozen=True, kw_only=True)
class ScanOptions(PositionOptions):
    is_backbone: ClassVar[bool] = True
    unrecorded: ClassVar[Arguments] = {"grid_conv": False}

    # Each block starts with a residual 3x3 depthwise convolution on the grid.
    grid_conv: bool = option(True, weights_depend=True, is_neutral=False)
    # False is a control that reads no order: it keeps Mamba's gate, around a 3x3 convolution.
    scan: bool = option(True, weights_depend=True, is_neutral=False)
    # The tokens that Mamba's own convolution sees: a token, and those before it on the curve.
    kernel: int = option(4, weights_depend=True, limits=(1, 1023), needs="scan")
    # Every block scans each curve forwards and backwards, and takes the mean. Otherwise the blocks take turns.
    merge_curves: bool = option(False, weights_depend=True, needs="scan")
    # Before each scan, a token gets its two neighbours on the curve, weighted by the direction in which they lie.
    by_direction: bool = option(False, weights_depend=True, needs="scan")

    def check(self) -> None:
        require(
            not (self.merge_curves and self.by_direction), "by_direction reads one curve. Drop merge_curves."
        )

    @classmethod
    def takes_several_curves(cls, arguments: Arguments) -> bool:
        return True


# The widths and depths are those of the ViTs. Mamba's fused convolution wants a multiple of 8 heads.
PRESETS = [
    Preset("scan_t16", ScanOptions, 224, {"patch_size": 16, "embed_dim": 192, "depth": 12}),
    Preset(
        "scan_s14", ScanOptions, 224, {"patch_size": 14, "embed_dim": 384, "depth": 12, "state_size": 128}
    ),
    Preset("scan_nano", ScanOptions, 32, {"embed_dim": 64, "depth": 4, "state_size": 16, "mlp_ratio": 2}),
]
