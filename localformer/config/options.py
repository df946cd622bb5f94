"""How a family of models declares its options and its sizes, and the options that several families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from localformer.errors import UserError, check_choice, check_range, require

Arguments = dict[str, Any]  # of `timm.create_model`


def option(
    default: object,
    *,
    weights_depend: bool,
    limits: tuple[float, float] | None = None,
    needs: str | None = None,
    timm: str | None = None,
    is_switch: bool = True,
    is_neutral: bool = True,
) -> Any:
    """Declare a field of a family's options. Its annotation is its type, and a `Literal` lists its choices.

    Args:
        weights_depend: whether changing the value changes what trained weights compute. If so, `init=`
            takes the value from them, unless the user gives one.
        limits: the closed range of a number.
        needs: another option, without which this one has no effect.
        timm: its name as one of timm's own arguments. The constructor passes those on to timm's class.
        is_switch: whether commands take it as `model.NAME`.
        is_neutral: whether the default also describes a model without this option, which then accepts that value.
    """
    metadata = {"weights_depend": weights_depend, "limits": limits, "needs": needs, "timm": timm}
    return field(default=default, metadata=metadata | {"is_switch": is_switch, "is_neutral": is_neutral})


@dataclass(frozen=True)
class Option:
    """An option that was declared with `option`, with its name and its type."""

    name: str
    annotation: Any
    default: Any
    weights_depend: bool
    limits: tuple[float, float] | None
    needs: str | None
    timm: str | None
    is_switch: bool
    is_neutral: bool

    @property
    def argument(self) -> str:
        return self.timm or self.name

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.annotation) if get_origin(self.annotation) is Literal else ()

    def check(self, key: str, value: Any) -> None:
        if self.choices:
            check_choice(key, str(value), self.choices)
        if self.limits:
            check_range(key, value, *self.limits)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that every family has."""

    is_backbone: ClassVar[bool] = False  # whether the family serves segmentation
    # What stored weights mean if their arguments lack these options. The weights are older than the option.
    unrecorded: ClassVar[Arguments] = {}

    patch_size: int | None = option(None, weights_depend=True, limits=(1, 256), timm="patch_size")
    drop_path: float = option(0.0, weights_depend=False, limits=(0, 0.99), timm="drop_path_rate")

    def check(self) -> None:
        """Refuse a combination that cannot be built."""

    @classmethod
    def side_multiple(cls, arguments: Arguments) -> int:
        """The sides of the grid of patches must be multiples of this."""
        return 1

    @classmethod
    def takes_several_curves(cls, arguments: Arguments) -> bool:
        """Whether its blocks can take several curves in turn, as in `zigzag+column`."""
        return False

    @classmethod
    def take(cls, arguments: Mapping[str, Any]) -> tuple[Self, Arguments]:
        """For a constructor: the checked options among its arguments, and the other arguments."""
        own = {name: each for name, each in declared(cls).items() if not each.timm}
        options = cls(**{name: value for name, value in arguments.items() if name in own})
        options.check()
        for name, each in own.items():
            each.check(name, getattr(options, name))
        return options, {name: value for name, value in arguments.items() if name not in own}


def declared(options: type) -> dict[str, Option]:
    return {
        each.name: Option(each.name, each.type, each.default, **each.metadata) for each in fields(options)
    }


def nano_patch(side: int) -> int:
    """A power of two that leaves at least 8 patches a side, kept within 2 to 16: 4 on CIFAR."""
    return max(patch for patch in (2, 4, 8, 16) if patch == 2 or (side >= 8 * patch and side % patch == 0))


@dataclass(frozen=True)
class Preset:
    """A named size of a family, such as vit_b16."""

    name: str
    options: type[Options]
    side: int  # of the images that it is made for
    arguments: Arguments  # the constructor arguments that the name implies
    choose_patch: Callable[[int], int] = nano_patch  # from the image's shorter side, if `arguments` has none

    def default(self, option: Option) -> Any:
        """A family may declare a shared switch again, with a default of its own."""
        return self.arguments.get(option.argument, getattr(self.options, option.name, option.default))

    def complete(self, given: Mapping[str, Any]) -> Arguments:
        """All the constructor's arguments. An image size that the model cannot take is refused."""
        arguments = {"img_size": self.side, **self.arguments, **given}
        shape = _pair(arguments["img_size"])
        patch = _pair(arguments.setdefault("patch_size", self.choose_patch(min(shape))))[0]
        check_whole_patches(self.name, shape, _pair(patch * self.options.side_multiple(arguments)))
        return arguments


def check_whole_patches(model: str, shape: Sequence[int], patch: Sequence[int]) -> None:
    """Refuse an image size whose last rows or columns the model would never read."""
    for side, step in zip(shape, patch, strict=True):
        require(
            side % step == 0,
            f"{model} cannot cut images of {shape[0]}x{shape[1]} pixels into whole patches. Make the image size "
            f"a multiple of {step}, such as {max(round(side / step), 1) * step}.",
        )


def _pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


@dataclass(frozen=True, kw_only=True)
class TokenOptions(Options):
    # A token is a patch, or a run of pixels along the curve.
    tokens: Literal["patches", "runs"] = option("patches", weights_depend=True)


@dataclass(frozen=True, kw_only=True)
class PositionOptions(Options):
    # How the position table is brought to another size: in 2-D, or along the curve.
    resize: Literal["grid", "sequence"] = option("grid", weights_depend=False)


@dataclass(frozen=True, kw_only=True)
class NeighbourOptions(Options):
    """Of the depthwise convolution that mixes each token with its neighbours: see `models/layers.py`."""

    taps: Literal["sequence", "direction", "grid"] = option(
        "sequence", weights_depend=True, needs="aggregator"
    )
    # The convolution's kernel size, in tokens.
    kernel: int = option(3, weights_depend=True, limits=(1, 1023), needs="aggregator")

    def check(self) -> None:
        require(self.kernel % 2 == 1, f"kernel={self.kernel} needs an odd number.")
        require(
            self.taps != "direction" or self.kernel == 3, "taps=direction has two neighbours. Drop kernel."
        )


WINDOW_KEYS = ("window", "pool", "keys")


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    # The tokens in a window. As a setting, 0 brings back full attention.
    window: int | None = option(None, weights_depend=True, limits=(0, 2**24))
    # The mean number of far tokens for each pooled key. 0 is windows alone.
    pool: int = option(16, weights_depend=True, limits=(0, 2**24))
    # A fixed number of keys for each window, in place of `pool`.
    keys: int | None = option(None, weights_depend=True, limits=(0, 2**24))


def with_windows(arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> Arguments:
    """`arguments`, updated with the window settings in `settings` that are not None."""
    given = {key: settings[key] for key in WINDOW_KEYS if settings.get(key) is not None}
    if not given:
        return dict(arguments)
    budget = given.keys() - {"window"}
    require(len(budget) < 2, "Give pool or keys, not both.")
    kept = {key: value for key, value in arguments.items() if not (budget and key in ("pool", "keys"))}
    if (changed := kept | given).get("window"):
        return changed
    require(not budget, "pool and keys are for attention in windows. Also give a window, such as 256.")
    return {key: value for key, value in changed.items() if key not in WINDOW_KEYS}


def check_windows(window: int | None, pool: int, keys: int | None) -> None:
    """A `window` of None means full attention."""
    for name, number, least in (("window", window, 1), ("pool", pool, 0), ("keys", keys, 1)):
        if number is None and name != "pool":
            continue
        if not isinstance(number, int) or isinstance(number, bool) or number < least:
            raise UserError(f"{name} must be a whole number of at least {least}, not {number!r}.")
    if keys is not None and window is None:
        raise UserError(f"keys={keys} is the budget of a window. Give window too, such as window=256.")
    if keys is not None and window is not None and keys <= window:
        raise UserError(
            f"keys counts the window's own tokens, so it must be more than window={window}, not {keys}. "
            "For windows alone, drop keys and give pool=0."
        )
