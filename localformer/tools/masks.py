"""Segmenting images with a trained model: masks, overlays and, given the truth, scores."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from localformer.config.schema import PredictConfig
from localformer.data.decoding import ImageReader
from localformer.data.masks import Labelling, refuse_twins
from localformer.data.pairs import FilePairs, check_pairs
from localformer.data.selection import content_digests
from localformer.data.trained_on import log_note
from localformer.errors import UserError, require
from localformer.files import claim_folder
from localformer.runs.metrics import format_scores
from localformer.segmentation.evaluation import areas, report
from localformer.segmentation.model import rebuild_segmenter
from localformer.text import write_csv
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
LEGEND = ["value", "class", "colour"]
OPACITY = 0.55  # of a mask over its image


class MaskWriter:
    """Writes OUT/masks/, OUT/overlays/ and OUT/legend.csv. With `masks`, also OUT/per_class.csv."""

    batch_size = 1

    def __init__(
        self, config: PredictConfig, saved: SavedModel, paths: Sequence[Path], device: torch.device
    ) -> None:
        self.out = out = _output_folder(config, saved)
        self.output = claim_folder(out, "localformer-predict", config.overwrite)
        self.paths: Sequence[Path] = _without_predictions(paths, config, out)
        images, on_purpose = Path(config.images), config.score_training_images
        root = images if images.is_dir() else images.parent
        names = [path.relative_to(root) for path in self.paths]
        self.masks = [out / "masks" / name.with_suffix(".png") for name in names]
        self.overlays = [out / "overlays" / name.with_suffix(".jpg") for name in names]
        self.table = out / ("per_class_with_training_images.csv" if on_purpose else "per_class.csv")
        files = {out / "legend.csv", *self.masks, *self.overlays, *([self.table] if config.masks else [])}
        # An edited file of an earlier prediction could not be cleared, and would pass for part of this one.
        self.output.check(sorted({*files, *self.output.edited()}))
        self.labelling = Labelling(**saved.segmenter["labelling"])
        self.reader = ImageReader(config.pixel_range or saved.preprocessing.pixel_range)
        refuse_twins(self.paths, root)
        self.truth = None
        if config.masks:
            self.truth = FilePairs.of(self.paths, root, Path(config.masks), self.labelling, self.reader)
            check_pairs(self.truth)  # a score must not lack an image because it cannot be read
            self.truth = replace(self.truth, digests=content_digests(self.truth))
            trained_on = saved.trained_on.recovered(None, on_purpose)
            self.is_scored, self.counts = trained_on.to_score(self.truth, on_purpose)
        self.model = rebuild_segmenter(saved, config.flatten, config.test, config.model).to(device)
        self.classes, self.palette = saved.classes, self.labelling.palette[:, :3]
        self.total, self.written = torch.zeros(4, len(self.classes), dtype=torch.int64), 0
        self.output.clear()
        colors = self.labelling.mask_colors or ["#" + color.tobytes().hex() for color in self.palette]
        with self.output.writing(out / "legend.csv") as partial:
            write_csv(partial, LEGEND, zip(self.labelling.values, self.classes, colors, strict=True))

    def read(self, path: Path) -> np.ndarray:
        return np.array(self.reader.read(path))

    def add(self, images: dict[int, np.ndarray]) -> None:
        for index, pixels in images.items():
            image = Image.fromarray(pixels)
            labels = self.model.segment(image)
            with self.output.writing(self.masks[index]) as partial:
                self.labelling.as_mask(labels).save(partial)
            with self.output.writing(self.overlays[index]) as partial:
                Image.blend(image, Image.fromarray(self.palette[labels]), OPACITY).save(partial, quality=90)
            self.written += 1
            if self.truth and self.is_scored[index]:
                truth = torch.from_numpy(self.truth.pair(index)[1])
                self.total += areas(torch.from_numpy(labels), truth, len(self.classes))

    def finish(self) -> None:
        log.info(f"Wrote {self.written:,} masks and overlays to {self.out}")
        if self.truth:
            with self.output.writing(self.table) as partial:
                scores, text = report(self.total, self.classes, int(self.is_scored.sum()), partial)
            log.info(f"{text}\n{format_scores(scores)}")
            log_note(self.counts)


def _output_folder(config: PredictConfig, saved: SavedModel) -> Path:
    require(
        config.out and not (config.features or config.image_size or config.top_k > 1),
        f"{saved.source} is a segmentation model. Give out=FOLDER, and drop features, top_k and image_size.",
    )
    out = Path(str(config.out))
    require(
        out.suffix.lower() != ".csv",
        f"A segmentation model writes a folder of masks, not {out}. Set out=FOLDER",
    )
    return out


def _without_predictions(paths: Sequence[Path], config: PredictConfig, out: Path) -> list[Path]:
    """Leave out earlier masks and overlays, since `out` may be inside the folder of images."""
    ours = [(out / name).resolve() for name in ("masks", "overlays")]
    if config.masks and any(map(Path(config.masks).resolve().is_relative_to, ours)):
        raise UserError(
            f"The predictions would replace the true masks in {config.masks}. Choose another out."
        )
    others = [path for path in paths if not any(map(path.resolve().is_relative_to, ours))]
    require(others, f"The predictions would replace the images in {Path(config.images)}. Choose another out.")
    return others
