"""Loading batches in worker processes: from indices to normalised, augmented images on the device."""

import signal
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from copy import copy
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from localformer.config.schema import AugmentConfig
from localformer.data.decoding import UnreadableImage
from localformer.data.images import Images
from localformer.data.sampling import BatchIndices, Stream, evaluation_batches, generator
from localformer.data.transforms import Preprocessing, RandomView, erase, mix, shift_and_flip, to_device
from localformer.errors import UserError

RESIDENT_BYTES = 2**29  # a set up to this size is decoded once; CIFAR takes 150 MB
MANY_IMAGES, MOST_DECODERS = 10_000, 8
Arrays = tuple[np.ndarray, ...]  # an image, and its mask if it has one
PixelStream = Generator[tuple[BatchIndices, Tensor], None, None]


class Batch(NamedTuple):
    images: Tensor  # float [B, 3, H, W]
    labels: Tensor  # int64 [B]
    weight: float = 1.0  # of each image's own label; the rest belongs to `labels.flip(0)`


class BatchLoader:
    """Batches of `images`. Without `augment` they are preprocessed as for evaluation.

    `reused` says that the set will be read more than once, so a small one is decoded once. It then lives on
    the device, unless its random views are made one image at a time.
    """

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int = 0,
        augment: AugmentConfig | None = None,
        reused: bool = False,
    ) -> None:
        self.images, self.preprocessing, self.device, self.workers = images, preprocessing, device, workers
        self.augment = augment = augment or AugmentConfig()
        has_views = augment.crop_area or augment.rand_augment
        self.random_view = RandomView(augment, preprocessing) if has_views else None
        self.resident: Tensor | None = None
        shape = (len(images), *preprocessing.shape, 3)
        if reused and self.random_view is None and np.prod(shape) <= RESIDENT_BYTES:
            resident = torch.empty(shape, dtype=torch.uint8, device=device)
            # Nothing trains yet, so even on a CPU the cores are free to decode a large set.
            idle = min(torch.get_num_threads(), MOST_DECODERS) if len(images) >= MANY_IMAGES else 0
            decoders = workers or (idle if idle > 1 else 0)
            for index_batch, pixels in self._decoded(evaluation_batches(len(images), 256), decoders):
                resident[index_batch.indices] = pixels
            self.resident = resident
        self.decoded: list[Arrays] = []
        if reused and self.random_view:
            reader = preprocessing.reader
            self.decoded = decode_if_small(len(images), lambda index: (images.array(index, reader),))

    def select(self, indices: np.ndarray) -> "BatchLoader":
        """A loader for a subset of the images, with the same settings and caching."""
        part = copy(self)
        part.images = self.images.select(indices)
        part.resident = None if self.resident is None else self.resident[indices]
        part.decoded = [self.decoded[index] for index in indices] if self.decoded else []
        return part

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[Batch, None, None]:
        augment = self.augment
        flip = augment.flip and self.random_view is None  # a random view flips before its RandAugment
        with closing(self.pixels(index_batches)) as stream:
            for index_batch, pixels in stream:
                if augment.padding or flip:
                    pixels = shift_and_flip(pixels, index_batch, augment.padding, flip)
                images, weight = self.preprocessing.normalize(pixels.permute(0, 3, 1, 2)), 1.0
                if augment.erasing:
                    images = erase(images, index_batch, augment.erasing)
                if augment.mixup or augment.cutmix:
                    images, weight = mix(images, index_batch, augment.mixup, augment.cutmix)
                yield Batch(images, to_device(self.images.labels[index_batch.indices], self.device), weight)

    def pixels(self, index_batches: Iterable[BatchIndices]) -> PixelStream:
        """uint8 [B, H, W, 3] on the device."""
        if self.resident is not None:
            for index_batch in index_batches:
                yield index_batch, self.resident.index_select(0, to_device(index_batch.indices, self.device))
        else:
            yield from self._decoded(index_batches, self.workers)

    def _decoded(self, index_batches: Iterable[BatchIndices], workers: int) -> PixelStream:
        with closing(in_workers(self._views, index_batches, workers, self.device)) as stream:
            yield from ahead_on_device(stream, self.device)

    def _views(self, index_batch: BatchIndices) -> Tensor:
        reader = self.preprocessing.reader
        views = np.empty((len(index_batch.indices), *self.preprocessing.shape, 3), np.uint8)
        for i, index in enumerate(index_batch.indices):
            if self.random_view is None:
                views[i] = self.preprocessing.view(self.images.image(index, reader))
                continue
            if i == 0 or index != index_batch.indices[i - 1]:  # one decoding serves an image's repeats
                pixels = self.decoded[index][0] if self.decoded else self.images.array(index, reader)
            rng = generator(index_batch.seed, Stream.VIEW, index_batch.step, index_batch.first + i)
            views[i] = self.random_view(pixels, rng)
        return torch.from_numpy(views)


def decode_if_small(count: int, read: Callable[[int], Arrays]) -> list[Arrays]:
    """What `read` gives for every image, or nothing if that would take more than `RESIDENT_BYTES`."""
    sample = np.linspace(0, count - 1, 16).astype(int)
    if count * np.mean([sum(each.nbytes for each in read(index)) for index in sample]) > RESIDENT_BYTES:
        return []
    decoded, total = [], 0
    for index in range(count):
        decoded.append(read(index))
        if (total := total + sum(each.nbytes for each in decoded[-1])) > RESIDENT_BYTES:
            return []
    return decoded


Item = TypeVar("Item")
UNREADABLE_ADVICE = (
    "Restore the file. Or, for a classifier, write its path into a text file and repeat the command with "
    "dataset.skip=FILE. `python scripts/check_folder.py FOLDER --out FILE` lists every such image."
)


class _Batches(Dataset[tuple[BatchIndices, Item | UserError]]):
    def __init__(self, make: Callable[[BatchIndices], Item]) -> None:
        self.make = make

    def __getitem__(self, index_batch: BatchIndices) -> tuple[BatchIndices, Item | UserError]:
        try:
            return index_batch, self.make(index_batch)
        except UnreadableImage as error:
            return index_batch, UserError(f"{error} {UNREADABLE_ADVICE}")
        except UserError as error:  # returned, since torch would bury a raised one in a traceback
            return index_batch, error


def _outlive_stop_signals(worker: int) -> None:
    """SLURM and Ctrl-C signal every process of a job. A worker that died would end its rank before the save."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


def ahead_on_device(batches: Iterable[tuple[BatchIndices, Tensor]], device: torch.device) -> PixelStream:
    """Move pinned batches to a GPU on a stream of their own.

    The host runs ahead of the GPU, so each copy overlaps the step that is still being computed.
    """
    if device.type != "cuda":
        yield from batches
        return
    copying = torch.cuda.Stream(device)
    for index_batch, pixels in batches:
        with torch.cuda.stream(copying):
            moved = pixels.to(device, non_blocking=True)
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        moved.record_stream(computing)
        yield index_batch, moved


def in_workers(
    make: Callable[[BatchIndices], Item],
    index_batches: Iterable[BatchIndices],
    workers: int,
    device: torch.device,
) -> Generator[tuple[BatchIndices, Item], None, None]:
    """Yield `(index_batch, make(index_batch))` for each one. With no workers, this process makes them."""
    loader = DataLoader(
        _Batches(make),
        sampler=index_batches,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # starting up must not take a number from the model's generator
        worker_init_fn=_outlive_stop_signals,
        # A spawned rank would spawn its workers too, and each would import torch and copy the index.
        multiprocessing_context="fork" if workers else None,
    )
    batches = iter(loader)
    try:
        for index_batch, batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield index_batch, batch
    finally:
        if workers:  # shut down explicitly, since the workers ignore the SIGTERM sent at exit
            batches._shutdown_workers()  # type: ignore[attr-defined]
