"""A folder of features: IMAGE.npy and IMAGE.json for each image, and settings.json for them all.

The names keep the image's ending, so that a.jpg and a.png do not collide.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from localformer.config.schema import FeaturesConfig
from localformer.data.decoding import UnreadableImage, stored_size
from localformer.data.image_files import report_left_out
from localformer.errors import UserError, not_finite, require
from localformer.features.extractor import Extractor
from localformer.features.preview import colours
from localformer.outputs import Output, claim_folder
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
SETTINGS = "settings.json"
ARRAY_START = b"\x93NUMPY\x01\x00v\x00{'descr': '<f4'"  # of a .npy file of float32


def write_features(saved: SavedModel, paths: Sequence[Path], config: FeaturesConfig) -> None:
    """An image whose features are there is skipped, unless its content has changed."""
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
    reader = replace(
        saved.preprocessing, pixel_range=config.pixel_range or saved.preprocessing.pixel_range
    ).reader
    size = {"longest_side": config.longest_side} if config.longest_side else {"scale": config.scale or 1.0}
    settings = {"weights": _digest(saved), **extractor.settings, **size, "pixel_range": reader.pixel_range}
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
    """Those of one image. The record is written last, so it vouches for the others."""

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


def _keep_to_settings(output: Output, file: Path, settings: dict[str, Any], source: str) -> None:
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
    """What an interrupted copy leaves of the features is damage, and no edit that the user could lose."""
    if path.suffix != ".npy" or not path.is_file():
        return False
    try:
        np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        with path.open("rb") as file:
            return ARRAY_START.startswith(file.read(len(ARRAY_START)))
    return False


def _digest(saved: SavedModel) -> str:
    """Of the model itself, since the same name may stand for other weights later."""
    total = hashlib.sha256(repr((saved.architecture, saved.preprocessing)).encode())
    for _, weight in sorted(saved.weights.items()):
        total.update(weight.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(f"Cannot read {path}: {error.strerror}.") from error
