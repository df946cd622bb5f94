"""What the ImageNet input pipeline costs, and how that grows with the number of images."""

import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.peer import endless, peer_loader
from benchmarks.timing import interleaved, rate, ratio, spread
from localformer.config.schema import ClassificationConfig
from localformer.data.folders import read_classes
from localformer.data.images import FileImages
from localformer.data.loader import BatchLoader
from localformer.data.sampling import Sampler
from localformer.data.transforms import Preprocessing
from localformer.reports.sheet import Block, Cell

CPU = torch.device("cpu")


def loader_and_sampler(config: ClassificationConfig, images: FileImages) -> tuple[BatchLoader, Sampler]:
    dataset, batch = config.dataset, config.train.batch_size
    preprocessing = Preprocessing(dataset.image_size, 1, tuple(dataset.mean), tuple(dataset.std))
    return BatchLoader(images, preprocessing, CPU, 0, config.augment), Sampler(
        len(images), batch, batch, 0, config.augment.repeats
    )


def repeated(images: FileImages, least: int) -> FileImages:
    return images.select(np.resize(np.arange(len(images)), max(least, len(images))))


def compare_pipelines(config: ClassificationConfig, photos: Path, rounds: int, steps: int) -> Block:
    """In this process and on one thread, by CPU time. Every image is read from its file."""
    batch = config.train.batch_size
    loader, sampler = loader_and_sampler(config, repeated(read_classes(photos)[0], batch))
    streams = {
        "ours to uint8": loader.pixels(sampler.index_batches(0, 10**9)),
        "timm to uint8": endless(peer_loader(config, photos, batch, 0, CPU, mixing=False).loader),
        "ours whole": loader.batches(sampler.index_batches(0, 10**9)),
        "timm whole": endless(peer_loader(config, photos, batch * steps * (rounds + 2), 0, CPU)),
    }
    found = interleaved(
        {
            name: partial(rate, stream.__next__, steps, batch, time.process_time)
            for name, stream in streams.items()
        },
        rounds,
    )
    stages = {
        "to uint8": "read, crop, flip, RandAugment, collate",
        "whole": "those, then normalise, erase, mix",
    }
    rows: list[list[str | Cell]] = []
    for key, label in stages.items():
        ours, theirs = found[f"ours {key}"], found[f"timm {key}"]
        rows.append([label, spread(ours), spread(theirs), ratio(ours, theirs)])
    return Block(
        "ImageNet pipeline: images per CPU-second", ["Stages"], ["ours", "timm", "ours / timm"], rows
    )


def measure_growth(config: ClassificationConfig, photos: Path, rounds: int) -> Block:
    """The listing reads a tree shaped like ImageNet, whose classes are links to one folder of empty files."""
    images = read_classes(photos)[0]

    def epoch(count: int) -> float:
        loader, sampler = loader_and_sampler(
            replace(config, train=replace(config.train, batch_size=30)), repeated(images, count)
        )
        return 1 / rate(
            lambda: sum(1 for _ in loader.batches(sampler.index_batches(0, count // 30))),
            1,
            1,
            time.process_time,
        )

    with tempfile.TemporaryDirectory() as temporary:
        (files := Path(temporary, "files")).mkdir()
        for number in range(1282):
            (files / f"n01440764_{number:06}.JPEG").touch()
        trees = {classes: Path(temporary, str(classes)) for classes in (100, 1000)}
        for classes, tree in trees.items():
            tree.mkdir()
            for number in range(classes):
                (tree / f"n{number:08}").symlink_to(files)

        def listing(classes: int) -> float:
            return 1 / rate(partial(read_classes, trees[classes]), 1, 1, time.process_time)

        contenders = {"list": partial(listing, 100), "list more": partial(listing, 1000)}
        found = interleaved(
            contenders | {"feed": partial(epoch, 120), "feed more": partial(epoch, 1200)}, rounds
        )
        tracemalloc.start()
        index = read_classes(trees[1000])[0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    labels = {"list": "listing 128,200 files", "feed": "feeding 120 images"}
    rows: list[list[str | Cell]] = [
        [
            label,
            spread(found[key], 2),
            spread(found[f"{key} more"], 2),
            ratio(found[f"{key} more"], found[key]),
        ]
        for key, label in labels.items()
    ]
    kept = (index.names.nbytes + index.labels.nbytes) / 1e6
    title = f"Growth, in CPU-seconds. The index of {len(index):,} files: {kept:.0f} MB, at its peak {peak / 1e6:.0f} MB"
    return Block(title, ["Work"], ["once", "ten times as many", "ratio"], rows)
