"""Labelling images with a trained classifier."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from localformer.data.images import FileImages
from localformer.data.loader import BatchLoader
from localformer.data.sampling import evaluation_batches
from localformer.errors import UserError
from localformer.files import check_writable
from localformer.text import write_csv
from localformer.training.ranks import Ranks
from localformer.weights.rebuilding import rebuild_classifier
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)


@torch.no_grad()
def predict_labels(saved: SavedModel, paths: Sequence[Path], out: Path, batch_size: int) -> None:
    """Write each image's path, likeliest label and probability to the CSV file `out`."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"A classifier's predictions go to a CSV file, not to {out}. Set out=FILE.csv")
    if not saved.classes:
        raise UserError(
            f"{saved.source} has no classification head. Train one first, with init={saved.source}"
        )
    ranks = Ranks.alone()
    model = rebuild_classifier(saved).to(ranks.device)
    loader = BatchLoader(FileImages.unlabelled(paths), saved.preprocessing, ranks.device, ranks.workers())
    index_batches = evaluation_batches(len(paths), batch_size)
    check_writable(out)
    guesses: list[tuple[str, float]] = []
    for batch in tqdm(loader.batches(index_batches), total=len(index_batches), unit="batch", disable=None):
        chances, labels = model(batch.images).softmax(1).max(1)
        guesses += [
            (saved.classes[i], round(p, 6)) for i, p in zip(labels.tolist(), chances.tolist(), strict=True)
        ]
    rows = [(str(path), *guess) for path, guess in zip(paths, guesses, strict=True)]
    write_csv(out, ("path", "label", "probability"), rows)
    log.info(f"Wrote {len(paths):,} predictions to {out}")
