"""The families of models: each one's options and presets, in a module that needs no torch."""

from localformer.config.families import fpn_mlp, localformer, mixer, scan, swin
from localformer.config.options import Option, Preset, declared

# The Localformer family is first, so its switches and its sizes come first in every list.
PRESETS: dict[str, Preset] = {
    preset.name: preset for family in (localformer, fpn_mlp, mixer, scan, swin) for preset in family.PRESETS
}
# The first declaration of each switch. A later family may give it another default, as a scan does for `kernel`.
SWITCHES: dict[str, Option] = {}
for _preset in PRESETS.values():
    for _option in declared(_preset.options).values():
        if _option.is_switch:
            SWITCHES.setdefault(_option.name, _option)
