"""Reading weights from wherever the user names: a run, `hf:REPO` or `timm:NAME`."""

from pathlib import Path

from localformer.training.checkpoint import read_checkpoint
from localformer.weights.from_hub import read_hub
from localformer.weights.from_timm import read_timm
from localformer.weights.saved import SavedModel


def read_saved(source: str | Path) -> SavedModel:
    kind, _, name = str(source).partition(":")
    if kind in ("hf", "timm") and name:
        return read_hub(name) if kind == "hf" else read_timm(name)
    path = Path(source).expanduser()
    path = path / "last.pt" if path.is_dir() else path
    return SavedModel.from_checkpoint(read_checkpoint(path), str(path))
