"""`localformer-features`: the patch features of whole images, by windows, by tiles or by full attention.

Its folder has IMAGE.npy and IMAGE.json for each image, and settings.json for them all.
The names keep the image's ending, so that a.jpg and a.png do not collide.
"""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from localformer.config.options import WindowOptions, with_windows
from localformer.config.schema import FeaturesConfig, WindowConfig
from localformer.data.decoding import UnreadableImage, stored_size
from localformer.data.images import report_left_out
from localformer.errors import UserError, not_finite, require
from localformer.files import Json, Output, claim_folder
from localformer.training.ranks import Ranks
from localformer.weights.rebuilding import rebuild_classifier
from localformer.weights.saved import SavedModel
from localformer.windows import enable

log = logging.getLogger(__name__)
DEFAULT_WINDOW = 256
# The limits for one image. With patches of 14 pixels, these are about 13, 51 and 103 megapixels.
MAX_PATCHES = {"full": 2**16, "windows": 2**18, "tiles": 2**19}


class Extractor:
    """`method` is "windows", "tiles" or "full". A `tile` of None is the size of the model's position table."""

    def __init__(
        self,
        saved: SavedModel,
        method: str,
        device: torch.device,
        windows: WindowConfig | None = None,
        tile: int | None = None,
    ) -> None:
        require(
            saved.task == "classification" and hasattr(saved.architecture.skeleton, "dynamic_img_size"),
            f"{saved.source} is not a ViT that can take any size. Give one, such as hf:facebook/dinov2-small.",
        )
        saved = replace(saved, architecture=saved.architecture.changed(dynamic_img_size=True))
        self.settings: Json = {"method": method}
        model: Any
        if method == "windows":
            trained = saved.architecture.arguments
            chosen = with_windows({"window": DEFAULT_WINDOW} | trained, asdict(windows or WindowConfig()))
            options = {name: chosen.get(name, default) for name, default in asdict(WindowOptions()).items()}
            self.settings |= options
            if trained.get("window"):  # it keeps the curve that it was trained on
                model = rebuild_classifier(saved, windows=windows)
            else:
                model = rebuild_classifier(saved)
                enable(model, **options)
        else:
            model = rebuild_classifier(saved, windows=WindowConfig(0) if method == "full" else None)
        self.model = model.to(device)
        self.device, self.patch = device, self.model.patch_embed.patch_size[0]
        if method == "tiles":
            self.settings["tile"] = tile or max(self.model.patch_embed.img_size)
            require(
                self.settings["tile"] >= self.patch,
                f"tile={tile} is less than one patch. Give {self.patch} or more.",
            )
            largest = self.patch * math.isqrt(MAX_PATCHES["full"])
            require(
                self.settings["tile"] <= largest,
                f"tile={tile} is too large for full attention. Give {largest} or less, or use method=windows.",
            )

    def check_size(self, path: Path, size: tuple[int, int], scale: float) -> None:
        """Refuse an image that would run for hours, or out of memory."""
        method, patches = self.settings["method"], math.prod(self._grid(size, scale))
        other = "" if method == "tiles" else ", or use method=tiles"
        require(
            patches <= MAX_PATCHES[method],
            f"{path} would have {patches:,} patches, and method={method} takes up to {MAX_PATCHES[method]:,}. "
            f"Give a smaller scale or longest_side{other}.",
        )

    def _grid(self, size: tuple[int, int], scale: float) -> list[int]:
        return [max(1, round(side * scale / self.patch)) for side in size]

    def pixels(self, image: Image.Image, scale: float) -> Tensor:
        """RGB -> the model's input, [1, 3, H, W]: all of the image, at the whole patches nearest to `scale`."""
        width, height = (self.patch * side for side in self._grid(image.size, scale))
        resized = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BICUBIC)))
        return self.model.preprocess.normalize(resized.to(self.device).permute(2, 0, 1))[None].contiguous()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """[1, 3, H, W] -> the last block's features, [C, H / patch, W / patch]."""
        rows = [
            [self._maps(tile) for tile in row.tensor_split(self._cuts(pixels.shape[3]), 3)]
            for row in pixels.tensor_split(self._cuts(pixels.shape[2]), 2)
        ]
        return torch.cat([torch.cat(row, 2) for row in rows], 1)

    def _cuts(self, side: int) -> list[int]:
        """Where to cut a side into the fewest tiles of nearly equal size. Only method="tiles" makes any cuts."""
        patches = side // self.patch
        count = math.ceil(patches / (self.settings.get("tile", side) // self.patch))
        return [self.patch * (patches * i // count) for i in range(1, count)]

    def _maps(self, pixels: Tensor) -> Tensor:
        return self.model.forward_intermediates(pixels, 1, norm=True, intermediates_only=True)[0][0]


SETTINGS = "settings.json"
ARRAY_START = b"\x93NUMPY\x01\x00v\x00{'descr': '<f4'"  # of a .npy file of float32


def write_features(saved: SavedModel, paths: Sequence[Path], config: FeaturesConfig) -> None:
    """Write each image's features. An image that already has them is skipped, unless its content has changed."""
    images, out = Path(config.images), Path(config.out)
    root = images if images.is_dir() else images.parent
    output = claim_folder(out, "localformer-features", config.overwrite)
    paths = [path for path in paths if not path.resolve().is_relative_to(out.resolve())]  # earlier previews
    require(paths, f"All the images lie in out={out}. Choose another out.")
    files_of = {path: _Files(output, out / path.relative_to(root)) for path in paths}
    for path in filter(_is_cut_short, output.edited()):
        path.unlink()
    output.check([out / SETTINGS])
    for files in files_of.values():
        output.check([files.features, files.record, *([files.preview] if config.previews else [])])
    extractor = Extractor(saved, config.method, Ranks.alone().device, config.model, config.tile)
    for path in paths:
        if image_size := stored_size(path):
            extractor.check_size(path, image_size, _scale(image_size, config))
    reader = saved.preprocessing.with_range(config.pixel_range).reader
    size = {"longest_side": config.longest_side} if config.longest_side else {"scale": config.scale or 1.0}
    model = {"weights": saved.digest(), "model": [asdict(saved.architecture), asdict(saved.preprocessing)]}
    settings = {**model, **extractor.settings, **size, "pixel_range": reader.pixel_range}
    _keep_to_settings(output, out / SETTINGS, settings, saved.source)
    written, faults = 0, []
    for path in tqdm(paths, unit="image", disable=None):
        files = files_of[path]
        try:
            content = _content(path)
            image = None
            if not files.are_of(content):
                output.remove([files.record, files.features, files.preview])
                image = reader.read(path, content)
        except UserError as error:
            faults.append(error)
            continue
        if image is not None:
            features = extractor(extractor.pixels(image, _scale(image.size, config))).cpu().numpy()
            if not np.isfinite(features).all():
                raise not_finite(saved.source)
            files.write(features, image, content)
            written += 1
        if config.previews and not output.owns(files.preview):
            files.draw()
    done = len(paths) - written - len(faults)
    log.info(f"Wrote the features of {written:,} images to {out}. {done:,} were there already.")
    report_left_out(faults, len(paths))


def _scale(image_size: tuple[int, int], config: FeaturesConfig) -> float:
    return config.longest_side / max(image_size) if config.longest_side else config.scale or 1.0


class _Files:
    """The output files of one image. The JSON record is written last, so it shows that the features are complete."""

    def __init__(self, output: Output, name: Path) -> None:
        self.output = output
        self.features, self.record, self.preview = (
            Path(f"{name}.{end}") for end in ("npy", "json", "pca.png")
        )

    def are_of(self, content: bytes) -> bool:
        if not (self.output.owns(self.features) and self.output.owns(self.record)):
            return False
        return json.loads(self.record.read_bytes())["sha256"] == hashlib.sha256(content).hexdigest()

    def write(self, features: np.ndarray, image: Image.Image, content: bytes) -> None:
        with self.output.writing(self.features) as partial:
            np.save(partial, features)
        record = {
            "image_size": [image.height, image.width],
            "grid": features.shape[1:],
            "pixels_per_cell": [image.height / features.shape[1], image.width / features.shape[2]],
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        self.output.write_text(self.record, json.dumps(record) + "\n")

    def draw(self) -> None:
        features = np.load(self.features)
        with self.output.writing(self.preview) as partial:
            Image.fromarray(colours(features, features).repeat(4, 0).repeat(4, 1)).save(partial)


def _keep_to_settings(output: Output, file: Path, settings: Json, source: str) -> None:
    """A folder holds the features of one set of settings. With `overwrite`, those of another set are removed."""
    if output.owns(file):
        stored = json.loads(file.read_bytes())
        changed = [key for key, value in json.loads(json.dumps(settings)).items() if stored.get(key) != value]
        if not changed:
            return
        key = changed[0]
        require(
            output.overwrite,
            f"The features in {file.parent} were made with {key}={stored.get(key)}, not {settings[key]} (see its "
            f"{SETTINGS}). Choose another out, or add overwrite=true to start again.",
        )
    output.clear()
    output.write_text(file, json.dumps({"checkpoint": source, **settings}, indent=2) + "\n")


def _is_cut_short(path: Path) -> bool:
    """Whether `path` is a truncated features file. That is damage, not a user's edit, so the file may be replaced."""
    if path.suffix != ".npy" or not path.is_file():
        return False
    try:
        np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        with path.open("rb") as file:
            return ARRAY_START.startswith(file.read(len(ARRAY_START)))
    return False


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(f"Cannot read {path}: {error.strerror}.") from error


def colours(features: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """[C, h, w] -> uint8 [h, w, 3], by the first three principal components of `reference`."""
    rows = reference.reshape(len(reference), -1).T
    centred = rows - rows.mean(0)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, :-4:-1]
    low, high = np.quantile(rows @ axes, [0.01, 0.99], axis=0)
    shares = (features.transpose(1, 2, 0) @ axes - low) / np.maximum(high - low, 1e-6)
    return (255 * shares.clip(0, 1)).round().astype(np.uint8)
