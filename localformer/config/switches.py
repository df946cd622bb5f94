"""Turn the user's switches (`model.NAME=...`) into a constructor's arguments.

`given` holds only the switches that the user set. The others come from the `init=` weights, or else the preset.
"""

from localformer.config.families import PRESETS, SWITCHES
from localformer.config.options import WINDOW_KEYS, Arguments, Option, Preset, declared, with_windows
from localformer.errors import UserError, require

# The switches whose default means the same for every model, so that a model without the switch has that value.
NEUTRAL: dict[str, object] = {
    name: each.default
    for name, each in SWITCHES.items()
    if each.is_neutral
    and all(preset.arguments.get(each.argument, each.default) == each.default for preset in PRESETS.values())
}


# Arguments that are never taken from the `init=` weights.
NOT_INHERITED = ("flatten", "img_size", "dynamic_img_size", "num_classes", "final_norm", "weight_init")
# These come from the weights even if the preset sets them, since a wrong value would cause no shape error.
UNSEEN_IN_SHAPES = ("global_pool", "num_heads")


def model_arguments(name: str, given: Arguments, others: Arguments, inherited: Arguments) -> Arguments:
    """The checked arguments of the model `name`. `others` are the non-switch arguments, which take priority."""
    preset = PRESETS.get(name)
    for key, value in given.items():
        SWITCHES[key].check(f"model.{key}", value)
    if preset is not None:
        given = {key: value for key, value in given.items() if _belongs_to(preset, SWITCHES[key], value)}
    switches = {SWITCHES[key].argument: value for key, value in given.items() if key not in WINDOW_KEYS}
    arguments = with_windows({**inherited, **switches, **others}, given)
    if preset is None:  # one of timm's models or the user's, which is checked when it is built
        return arguments
    for option in declared(preset.options).values():
        if _is_switched_off(preset, option, arguments):
            require(
                given.get(option.name, option.default) == option.default,
                f"model.{option.name} has no effect without the {option.needs}. Drop it, or choose a model "
                f"that has one: {_families(option, with_need=True)}.",
            )
            if option.argument not in others:
                arguments.pop(option.argument, None)
    preset.options.take(preset.arguments | arguments)
    return arguments


def inherited_arguments(preset: Preset, source: Arguments, is_same_model: bool) -> Arguments:
    """The arguments of `source` that its weights depend on. Both models are of one family.

    Weights of another preset do not override this preset's arguments, so they must fit it or be refused.
    """
    free = {each.argument for each in declared(preset.options).values() if not each.weights_depend}
    return {
        key: value
        for key, value in source.items()
        if key not in (*NOT_INHERITED, *free)
        and "drop" not in key  # timm's rates of dropout
        and (is_same_model or key not in preset.arguments or key in UNSEEN_IN_SHAPES)
    }


def effective_default(name: str, switch: str, has_init: bool) -> object:
    """A switch's value when it is not given. None if the weights decide, or if the model is not one of our presets."""
    preset, option = PRESETS.get(name), SWITCHES[switch]
    if preset is None or (has_init and option.weights_depend and hasattr(preset.options, switch)):
        return None
    return preset.default(option)


def aggregator_start(model: Arguments, has_init: bool, default: bool = True) -> bool | None:
    """`identity_start` as a run records it, from the settings `model`. It is None where nothing depends on it.

    Under `init=`, an aggregator is either trained already or residual, unless `residual` is switched off.
    """
    given, extra = model.get("identity_start"), model.get("extra", {})
    preset = PRESETS.get(model.get("name", ""))
    if preset is None or "identity_start" in extra:
        return given
    switch = model.get("aggregator")
    if not extra.get("aggregator", preset.arguments.get("aggregator") if switch is None else switch):
        return None
    if given is not None or (has_init and model.get("residual") is not False):
        return given
    return default


def recorded_grid_conv(model: Arguments, has_init: bool, default: bool = True) -> bool | None:
    """`grid_conv` as a run records it, from the settings `model`. It is None where the weights of `init=` decide."""
    given, preset = model.get("grid_conv"), PRESETS.get(model.get("name", ""))
    is_open = given is None and not has_init and "grid_conv" not in model.get("extra", {})
    return default if is_open and preset and hasattr(preset.options, "grid_conv") else given


def has_use_for(name: str, switch: str) -> bool:
    """Whether the switch has an effect on the preset `name` as it is."""
    preset = PRESETS[name]
    return switch in declared(preset.options) and not _is_switched_off(preset, SWITCHES[switch], {})


def _belongs_to(preset: Preset, option: Option, value: object) -> bool:
    """Another family's switch may be given at its default, so that one sweep can cover several families."""
    if option.name in declared(preset.options):
        return True
    if value != NEUTRAL.get(option.name):
        raise UserError(f"model.{option.name} is for {_families(option)}, not for {preset.name}. Drop it.")
    return False


def _is_switched_off(preset: Preset, option: Option, arguments: Arguments) -> bool:
    needed = declared(preset.options).get(option.needs or "")
    return needed is not None and not arguments.get(needed.argument, preset.default(needed))


def _families(option: Option, with_need: bool = False) -> str:
    """The models that have an option, as in "vit_*, mixer_*"."""
    presets = [each for each in PRESETS.values() if option.name in declared(each.options)]
    if with_need:
        alike = (each for each in presets if declared(each.options)[option.name] == option)
        presets = [each for each in alike if not _is_switched_off(each, option, {})]
    return ", ".join(dict.fromkeys(f"{each.name.partition('_')[0]}_*" for each in presets))
