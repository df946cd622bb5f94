"""What reading from shards costs against reading from folders, and how large their index is."""

import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.pipeline import loader_and_sampler, repeated
from benchmarks.timing import interleaved, rate, ratio, spread
from localformer.config.schema import ClassificationConfig
from localformer.config.sizes import DATASET_SIZES
from localformer.data.folders import imagenet_wnids, read_classes
from localformer.data.imagenet import indexed_images, read_shards
from localformer.reports.sheet import Block
from scripts.prepare_imagenet import write_shards

MOST_IMAGES = 2000  # that are copied into shards


def compare_layouts(config: ClassificationConfig, photos: Path, rounds: int, steps: int) -> Block:
    """Both read the same images in the same order, on one thread, by CPU time. The files are in the page cache."""
    folders, classes = read_classes(photos)
    folders, batch = (
        folders.select(slice(None, None, -(-len(folders) // MOST_IMAGES))),
        config.train.batch_size,
    )
    with tempfile.TemporaryDirectory() as temporary:
        write_shards({"train": (folders, classes)}, root := Path(temporary))
        contenders = {}
        for name, images in {"shards": read_shards(root, "train", root)[0], "folders": folders}.items():
            loader, sampler = loader_and_sampler(config, repeated(images, batch))
            stream = loader.pixels(sampler.index_batches(0, 10**9))
            contenders[name] = partial(rate, stream.__next__, steps, batch, time.process_time)
        found = interleaved(contenders, rounds)
    row = [spread(found["shards"]), spread(found["folders"]), ratio(found["shards"], found["folders"])]
    columns = ["shards", "folders", "shards / folders"]
    return Block(
        "ImageNet pipeline: images per CPU-second", ["Stages"], columns, [["up to a uint8 batch", *row]]
    )


def measure_index() -> Block:
    """From made-up members with the keys and the count of ImageNet's, since scanning real shards is disk work."""
    count, wnids = DATASET_SIZES["imagenet"][0], imagenet_wnids()
    labels = np.random.default_rng(0).integers(len(wnids), size=count)
    keys = np.array([f"{wnids[label]}_{i}".encode() for i, label in enumerate(labels.tolist())])
    index = {"keys": keys, "labels": labels, "places": np.zeros((count, 3), np.int64)}
    stored = sum(array.nbytes for array in index.values())
    tracemalloc.start()
    images = indexed_images(index, [Path("imagenet1k-train-0000.tar")], wnids)[0]
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    sizes = [f"{size / 1e6:.0f}" for size in (stored, kept, stored + peak)]
    return Block(
        "The index of shards, in MB",
        ["Images"],
        ["on disk", "in memory", "at the peak"],
        [[f"{len(images):,}", *sizes]],
    )
