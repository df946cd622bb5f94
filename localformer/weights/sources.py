"""Reading weights from wherever the user names: a run, `hf:REPO` or `timm:NAME`."""

from pathlib import Path

from localformer.config.sizes import Size
from localformer.runs.folder import RunFolder
from localformer.training.checkpoint import read_checkpoint
from localformer.weights.from_hub import read_hub
from localformer.weights.from_timm import read_timm
from localformer.weights.saved import SavedModel


def read_saved(
    source: str | Path, keep_layer_scale: bool = False, timm_image_size: Size | None = None
) -> SavedModel:
    """The two options are for public weights that a run starts from. `read_timm` explains the second."""
    kind, _, name = str(source).partition(":")
    if kind == "hf" and name:
        return read_hub(name, keep_layer_scale)
    if kind == "timm" and name:
        return read_timm(name, keep_layer_scale, timm_image_size)
    path = Path(source).expanduser()
    path = RunFolder(path).weights() if path.is_dir() else path
    return SavedModel.from_checkpoint(read_checkpoint(path), str(path))
