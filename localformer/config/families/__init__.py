"""The families of models: each one's options and presets, in a module that needs no torch."""

from localformer.config.families import fpn_mlp, localformer, mixer, scan, swin
from localformer.config.options import Option, Preset, declared

# The Localformer family is first, so its switches and its sizes come first in every list.
PRESETS: dict[str, Preset] = {
    preset.name: preset for family in (localformer, fpn_mlp, mixer, scan, swin) for preset in family.PRESETS
}
# Families that share a switch inherit it from one declaration.
SWITCHES: dict[str, Option] = {
    name: each
    for preset in PRESETS.values()
    for name, each in declared(preset.options).items()
    if each.is_switch
}
