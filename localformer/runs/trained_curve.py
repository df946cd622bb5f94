"""The curve that the weights of `init=` were trained along, found without torch."""

import json
from pathlib import Path
from typing import Any

from localformer.families import PRESETS
from localformer.runs.description import read_description
from localformer.runs.folder import RunFolder


def trained_curve(source: str) -> str | None:
    """The curve that the weights of `init=` belong to. None if they fit every curve, or name none."""
    if source.startswith(("hf:", "timm:")):
        architecture = _exported(source)
    else:
        path = Path(source).expanduser()
        architecture = read_description(RunFolder(path).weights() if path.is_dir() else path).get(
            "architecture"
        )
    if not isinstance(architecture, dict):
        return None
    preset = PRESETS.get(architecture["name"])
    arguments = (preset.arguments if preset else {}) | architecture["arguments"]
    is_plain_vit = (
        arguments.get("aggregator") is False
        and arguments.get("tokens") != "runs"
        and not arguments.get("window")
    )
    return None if is_plain_vit else arguments.get("flatten")


def _exported(source: str) -> dict[str, Any] | None:
    """Of public weights, only our own exports have a curve."""
    kind, _, place = source.removeprefix("timm:").partition(":")
    try:
        if kind == "hf-hub":
            from huggingface_hub import hf_hub_download

            repo, _, revision = place.partition("@")
            file = Path(hf_hub_download(repo, "config.json", revision=revision or None))
        elif kind == "local-dir":
            file = Path(place, "config.json").expanduser()
        else:
            return None
        config = json.loads(file.read_bytes())
        return {"name": config["architecture"], "arguments": config["model_args"]}
    except (OSError, ValueError, KeyError):  # what is wrong is reported when the weights are read
        return None
