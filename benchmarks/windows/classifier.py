"""What windows cost an ImageNet classifier at its own size."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import localformer
from benchmarks.timing import precision
from benchmarks.windows.arms import FULL, Arm
from benchmarks.windows.records import Records, Row
from localformer.data.decoding import read_image

# These images have a few hundred tokens, so only a small window leaves anything to pool.
ARMS = (FULL, Arm("windows", 64, pool=4), Arm("windows", 64, pool=4, curve="zigzag"))


def compare_labels(
    records: Records, source: str, labels: dict[Path, int], device: torch.device
) -> Iterator[Row]:
    @cache
    def model(arm: Arm) -> Any:
        return localformer.load(source, **arm.arguments()).to(device)

    @torch.no_grad()
    def measure(arm: Arm, path: Path) -> Row:
        pixels = model(arm).preprocess(read_image(path))[None].to(device)
        with precision(device):
            predicted = int(model(arm)(pixels).argmax())
        return {"predicted": predicted, "accuracy": float(predicted == labels[path])}

    for path in labels:
        for arm in ARMS:
            identity = {"classifier": source, "image": f"{path.parent.name}/{path.name}", "arm": str(arm)}
            yield records.row(partial(measure, arm, path), part="imagenet", **identity)
