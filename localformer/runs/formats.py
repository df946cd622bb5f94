"""The formats of stored files. Only this module knows what earlier ones held."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from localformer.config.families import PRESETS
from localformer.config.identity import OWN_DATA, is_public
from localformer.config.switches import aggregator_start, recorded_grid_conv
from localformer.errors import RunFailure, UserError
from localformer.files import Json

FORMAT_VERSION = 8  # of config.yaml, last.pt, cells.json and result.json
# Up to format 2, a model's switch held its default when it was not given.
OLD_SWITCH_DEFAULTS = {
    "pointwise": False,
    "identity_start": False,
    "every_block": False,
    "taps": "sequence",
    "kernel": 3,
    "merge": "curve",
    "tokens": "patches",
    "resize": "grid",
    "drop_path": 0,
}
# The values of the fact `rules`.
OWN_GROUPS, COUNTED_TWICE = "own groups", "counted twice"
GUESSES_AT_THE_CODE = ("structure", "fingerprint", "import_digests")


def read_stored(path: Path, fix: str) -> Json | None:
    """A run's YAML or JSON file, in today's format. `fix` is the advice if it is damaged."""
    if not os.path.lexists(path):
        return None
    try:
        text = path.read_bytes()
        content = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
        if not isinstance(content, dict):
            raise ValueError("it holds no settings or scores")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise RunFailure(f"{path} is damaged ({' '.join(str(error).split())}). {fix}") from error
    if path.suffix == ".yaml":  # its settings lie at the top, and those of the other files under `config`
        formats = {key: content[key] for key in ("format_version", "first_format") if key in content}
        content = formats | {"config": content}
    return upgraded(content, path)


def is_stored(path: Path) -> bool:
    """Whether the file is there and has a format of ours."""
    try:
        return read_stored(path, "") is not None
    except UserError:
        return False


def upgraded(content: object, path: Path) -> Json:
    """The content of a stored file in today's format. The file itself is left as it is.

    `first_format` keeps the format in which the run began. A fact that a format did not record stays missing.
    """
    if not isinstance(content, Mapping) or not isinstance(version := content.get("format_version"), int):
        raise UserError(f"{path} was not written by Localformer: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade localformer."
        )
    found = {"first_format": version, **content, "format_version": FORMAT_VERSION}
    # This applies even after the run was saved in a newer format, since a command may leave dataset.split null.
    if found["first_format"] <= 3 and _is_on_own_data(found):
        _update(found, "dataset", split="name")
    # Format 2 only added facts to format 1.
    # Format 8 only added ablations, and digests of single definitions. A digest of a whole file is still compared.
    steps = {2: _from_format_2, 3: _from_format_3, 4: _from_format_4, 5: _from_format_5, 6: _from_format_6}
    for last_format, upgrade in steps.items():
        if version <= last_format:
            upgrade(found)
    return found


def _section(content: Json, name: str) -> Json:
    """A section of the stored settings, such as `model`. Empty if the file has none."""
    config = content.get("config")
    return config[name] if isinstance(config, dict) and isinstance(config.get(name), dict) else {}


def _update(content: Json, name: str, **settings: object) -> None:
    content["config"] = content["config"] | {name: _section(content, name) | settings}


def _is_on_own_data(content: Json) -> bool:
    """Whether this is a training run on the user's own data."""
    is_own = _section(content, "dataset").get("name") in OWN_DATA
    return is_own and content["config"].get("task") != "extrapolation"


def _from_format_2(content: Json) -> None:
    model = _section(content, "model")
    if not_given := [key for key, value in model.items() if OLD_SWITCH_DEFAULTS.get(key) == value]:
        _update(content, "model", **dict.fromkeys(not_given))

    # In a checkpoint of that time, the parameter groups gave any aggregator the full learning rate.
    if "model" in content and "config" in content:
        content["new_layers"] = ["aggregator"]


def _from_format_3(content: Json) -> None:
    """Up to format 3, an aggregator started at random by default, and the code was identified only by heuristics.

    Checkpoints had no digests of their training images, so those can be recovered only from unchanged data.
    """
    if "model" in content and _is_on_own_data(content):
        content["unrecorded_runs"] = [{"dataset": _section(content, "dataset"), "data": content["data"]}]
    if "name" in (model := _section(content, "model")):
        has_init = content["config"].get("init") is not None
        _update(content, "model", identity_start=aggregator_start(model, has_init, default=False))
    for key in GUESSES_AT_THE_CODE:
        content.pop(key, None)


def _from_format_4(content: Json) -> None:
    """Up to format 4, checkpoints did not record that the training images of public or exported weights are unknown."""
    config = content.get("config")
    if "model" in content and isinstance(config, dict) and is_public(str(config.get("init"))):
        content["trained_on_unknown"] = True


def _from_format_5(content: Json) -> None:
    """Up to format 5, a scan had no convolution on the grid by default, and it ignored `model.kernel=3`."""
    model, architecture = _section(content, "model"), content.get("architecture")
    if (preset := PRESETS.get(model.get("name", ""))) is None or not preset.options.unrecorded:
        return
    grid_conv = recorded_grid_conv(model, has_init=content["config"].get("init") is not None, default=False)
    kernel = None if model.get("kernel") == 3 else model.get("kernel")
    _update(content, "model", grid_conv=grid_conv, kernel=kernel)
    if isinstance(architecture, dict) and isinstance(arguments := architecture.get("arguments"), dict):
        content["architecture"] = architecture | {"arguments": preset.options.unrecorded | arguments}


def _from_format_6(content: Json) -> None:
    """Up to format 6, no run had `OWN_GROUPS`, and recomputing a batch norm counted each batch twice."""
    if not ((train := _section(content, "train")) and "data" in content):
        return
    config = content["config"]
    # Our own models have batch norms only in segmentation's heads, which are not recomputed.
    is_others = config.get("task") == "classification" and config.get("model", {}).get("name") not in PRESETS
    is_twice = is_others and train.get("activation_checkpointing") and content.get("norm_batches") != []
    content["rules"] = [COUNTED_TWICE] if is_twice else []


def lists_its_files(format_version: object) -> bool:
    """Whether a run of this format recorded which files it wrote."""
    return format_version not in (1, 2, 3, 4)


def may_choose_best(first_format: int) -> bool:
    """Whether `load(RUN)` could open best.pt in the release that began the run."""
    return first_format > 3
