"""What weights say of themselves, read without torch and without running anything."""

import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from localformer.families import PRESETS
from localformer.runs.folder import RunFolder


class _WithoutTensors(pickle.Unpickler):
    """It imports nothing. Each tensor becomes None."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else lambda *_: None

    def persistent_load(self, key: Any) -> None:
        return None


def read_description(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's plain values. Empty if it is damaged, which is reported when its weights are read."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(_WithoutTensors(archive.open(name)).load())
    except Exception:  # a damaged pickle raises many kinds
        return {}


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
