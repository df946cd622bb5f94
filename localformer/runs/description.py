"""What a checkpoint says of itself, read without torch and without running anything."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any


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
