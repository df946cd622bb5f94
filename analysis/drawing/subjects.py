"""The models that a figure shows, under names that say what they are, and the images that they all see."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localformer.data.images import images_at
from localformer.errors import UserError
from localformer.loading import rebuild
from localformer.models import Localformer
from localformer.training.ranks import Ranks
from localformer.weights.rebuilding import open_weights
from localformer.weights.saved import SavedModel


@dataclass(frozen=True)
class Subject:
    label: str
    saved: SavedModel
    model: Any

    def inputs(self, paths: Sequence[Path]) -> Tensor:
        """By this model's own preprocessing, on its device."""
        batch = torch.stack(
            [self.saved.preprocessing(self.saved.preprocessing.reader.read(path)) for path in paths]
        )
        return batch.to(next(self.model.parameters()).device)


def describe(saved: SavedModel) -> str:
    """Public weights go by their source. A run goes by what it trained, whatever its folder is called."""
    if not saved.dataset:
        return saved.source
    architecture = saved.architecture
    details = [architecture.curve]
    if architecture.arguments.get("tokens") == "runs":
        details.append("runs")
    if "aggregator" in architecture.arguments:
        details.append("with aggregator" if architecture.arguments["aggregator"] else "no aggregator")
    return f"{architecture.name} ({', '.join(details)})"


def open_subjects(
    sources: Sequence[str], task: str = "classification", vits_only: bool = False
) -> list[Subject]:
    subjects = []
    for source in dict.fromkeys(sources):
        saved = open_weights(source)
        if saved.task != task or (vits_only and not isinstance(saved.architecture.skeleton, Localformer)):
            kind = "a ViT or Localformer classifier" if vits_only else f"a {task} model"
            raise UserError(
                f"{source} is a {saved.task} model, {saved.architecture.name}. This figure needs {kind}."
            )
        subjects.append(Subject(describe(saved), saved, rebuild(saved).to(Ranks.alone().device)))
    counts = Counter(subject.label for subject in subjects)
    return [
        replace(each, label=f"{each.label} #{number}") if counts[each.label] > 1 else each
        for number, each in enumerate(subjects, start=1)
    ]


def sample_batches(images: Path, batches: int, batch_size: int, seed: int) -> list[list[Path]]:
    """Drawn without replacement. Too few images give fewer batches, which are as even as can be."""
    if batches < 1 or not 1 <= batch_size <= 4096 or seed < 0:
        raise UserError(
            "Give --batches of at least 1, --batch-size from 1 to 4096, and a --seed of at least 0."
        )
    paths = images_at(images.expanduser())
    chosen = np.random.default_rng(seed).permutation(len(paths))[: batches * batch_size]
    return [[paths[i] for i in part] for part in np.array_split(chosen, math.ceil(len(chosen) / batch_size))]
