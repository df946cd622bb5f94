"""The options and the presets of Swin, whose model is in `models/swin.py`."""

from dataclasses import dataclass

from localformer.config.options import Arguments, Options, Preset


@dataclass(frozen=True, kw_only=True)
class SwinOptions(Options):
    """It adds no option. A preset's family is known by the module of this class."""


_NO_DROP_PATH: Arguments = {"drop_path_rate": 0.0}  # timm's Swin would default to 0.1
_S3_TINY = {"window_size": (7, 7, 14, 7), "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)}
_NANO = {"window_size": 4, "depths": (2, 2), "num_heads": (2, 4), "mlp_ratio": 2}
PRESETS = [
    Preset("swin_s3_t", SwinOptions, 224, {"patch_size": 4, "embed_dim": 96, **_S3_TINY, **_NO_DROP_PATH}),
    Preset("swin_nano", SwinOptions, 32, {"embed_dim": 64, **_NANO, **_NO_DROP_PATH}),
]
