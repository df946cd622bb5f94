"""Segmenting images with a trained model: masks, overlays and, given the truth, scores."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from tqdm import tqdm

from localformer.config.schema import PredictConfig
from localformer.data.decoding import ImageReader
from localformer.data.formats.masks import Labelling, refuse_twins
from localformer.data.formats.pairs import FilePairs, check_pairs
from localformer.data.image_files import report_left_out
from localformer.data.trained_on import log_note
from localformer.errors import UserError, require
from localformer.outputs import claim_folder
from localformer.runs.metrics import format_scores
from localformer.segmentation.evaluation import areas, report
from localformer.segmentation.model import rebuild_segmenter
from localformer.text import write_csv
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
LEGEND = ["value", "class", "colour"]
OPACITY = 0.55  # of a mask over its image


def predict_masks(saved: SavedModel, paths: Sequence[Path], config: PredictConfig) -> None:
    """Write OUT/masks/, OUT/overlays/ and OUT/legend.csv. With `masks`, also OUT/per_class.csv."""
    require(
        config.out and not (config.features or config.image_size or config.top_k > 1),
        f"{saved.source} is a segmentation model. Give out=FOLDER, and drop features, top_k and image_size.",
    )
    out, images = Path(str(config.out)), Path(config.images)
    require(
        out.suffix.lower() != ".csv",
        f"A segmentation model writes a folder of masks, not {out}. Set out=FOLDER",
    )
    output = claim_folder(out, "localformer-predict", config.overwrite)
    root = images if images.is_dir() else images.parent
    ours = [(out / name).resolve() for name in ("masks", "overlays")]
    if config.masks and any(map(Path(config.masks).resolve().is_relative_to, ours)):
        raise UserError(
            f"The predictions would replace the true masks in {config.masks}. Choose another out."
        )
    paths = [path for path in paths if not any(map(path.resolve().is_relative_to, ours))]
    if not paths:
        raise UserError(f"The predictions would replace the images in {images}. Choose another out.")
    on_purpose = config.score_training_images
    legend = out / "legend.csv"
    table = out / ("per_class_with_training_images.csv" if on_purpose else "per_class.csv")
    masks = [out / "masks" / path.relative_to(root).with_suffix(".png") for path in paths]
    overlays = [out / "overlays" / path.relative_to(root).with_suffix(".jpg") for path in paths]
    # An edited file of an earlier prediction could not be cleared, and would pass for part of this one.
    output.check(sorted({legend, *masks, *overlays, *([table] if config.masks else []), *output.edited()}))
    labelling = Labelling(**saved.segmenter["labelling"])
    reader = ImageReader(config.pixel_range or saved.preprocessing.pixel_range)
    refuse_twins(paths, root)
    truth = FilePairs.of(paths, root, Path(config.masks), labelling, reader) if config.masks else None
    if truth:
        check_pairs(truth)  # a score must not lack an image because it cannot be read
        is_scored, counts = saved.trained_on.recovered(None, on_purpose).to_score(truth, on_purpose)
    model = rebuild_segmenter(saved, config.flatten, config.test, config.model).to(Ranks.alone().device)

    output.clear()
    palette = labelling.palette[:, :3]
    colors = labelling.mask_colors or ["#" + color.tobytes().hex() for color in palette]
    with output.writing(legend) as partial:
        write_csv(partial, LEGEND, zip(labelling.values, saved.classes, colors, strict=True))
    total = torch.zeros(4, len(saved.classes), dtype=torch.int64)
    faults = []
    for index, path in enumerate(tqdm(paths, unit="image", disable=None)):
        try:
            image = reader.read(path)
        except UserError as error:
            faults.append(error)
            continue
        labels = model.segment(image)
        with output.writing(masks[index]) as partial:
            labelling.as_mask(labels).save(partial)
        with output.writing(overlays[index]) as partial:
            Image.blend(image, Image.fromarray(palette[labels]), OPACITY).save(partial, quality=90)
        if truth and is_scored[index]:
            total += areas(
                torch.from_numpy(labels), torch.from_numpy(truth.pair(index)[1]), len(saved.classes)
            )
    log.info(f"Wrote {len(paths) - len(faults):,} masks and overlays to {out}")
    if truth:
        with output.writing(table) as partial:
            scores, text = report(total, saved.classes, int(is_scored.sum()), partial)
        log.info(f"{text}\n{format_scores(scores)}")
        log_note(counts)
    report_left_out(faults, len(paths))
