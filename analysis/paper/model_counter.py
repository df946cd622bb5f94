"""Models' multiply-adds and parameters, by torch's counter.

The counts of the tables' own models are kept in a file, so that a plan or a submission does not wait for torch.
`python analysis/count_models.py` writes it again.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from localformer.config.identity import leaves
from localformer.config.sizes import Size, image_shape, size_label
from localformer.user_modules import import_modules

COUNTS = Path(__file__).with_name("model_counts.json")
FREE = ("drop_path", "resize", "identity_start", "sincos_start")  # the switches that change neither number


class ModelCounter:
    def __init__(self, counts: dict[str, list[int]] | None = None) -> None:
        self.counts: dict[str, list[int]] = json.loads(COUNTS.read_bytes()) if counts is None else counts

    def __call__(self, config: Any, image_size: Size, classes: int) -> list[int]:
        model = replace(config.model, **dict.fromkeys(FREE))
        settings = {**asdict(model), "head": asdict(config.head) if config.task == "segmentation" else {}}
        given = [f"{key}={value}" for key, value in leaves(settings) if value is not None]
        key = " ".join([size_label(image_size), f"classes={classes}", *given])
        if key not in self.counts:
            self.counts[key] = _count(replace(config, model=model), image_size, classes)
        return self.counts[key]


def _count(config: Any, image_size: Size, classes: int) -> list[int]:
    import torch

    from localformer.measures import multiply_adds
    from localformer.weights.transfer import choose_architecture

    import_modules(config.imports)
    with torch.device("meta"), torch.no_grad():
        architecture = choose_architecture(config.model, "hilbert", image_size, classes, None)
        if config.task == "segmentation":
            from localformer.segmentation.model import Segmenter

            model: torch.nn.Module = Segmenter(architecture, classes, config.head, config.test)
        else:
            model = architecture.build()
        parameters = sum(weight.numel() for weight in model.parameters())
        return [multiply_adds(model, image_shape(image_size)), parameters]
