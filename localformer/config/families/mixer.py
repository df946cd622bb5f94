"""The options and the presets of the Mixers, whose model is in `models/mixer.py`."""

from dataclasses import dataclass

from localformer.config.options import Preset, TokenOptions


@dataclass(frozen=True, kw_only=True)
class MixerOptions(TokenOptions):
    """It adds no option. A preset's family is known by the module of this class."""


PRESETS = [
    Preset("mixer_b4", MixerOptions, 32, {"patch_size": 4, "embed_dim": 768, "num_blocks": 12}),
    Preset("mixer_b8", MixerOptions, 32, {"patch_size": 8, "embed_dim": 768, "num_blocks": 12}),
    Preset("mixer_nano", MixerOptions, 32, {"embed_dim": 64, "num_blocks": 4, "mlp_ratio": (0.5, 2)}),
]
