"""Which images each step takes, and where its randomness comes from.

Everything is a function of the seed, the step and the index in the global batch. So there is no generator
state to save for a resume, and the number of ranks or workers changes neither the images nor their views.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """Independent uses of one seed."""

    SHUFFLE = 0
    VIEW = 1
    SHIFT = 2
    ERASE = 3
    MIX = 4
    MODEL = 5


def generator(seed: int, stream: Stream, step: int, index: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, step, index])


def seed_libraries(rng: np.random.Generator) -> None:
    """Seed the global generators of Python and NumPy, which other libraries' transforms use."""
    python_seed, numpy_seed = rng.integers(2**32, size=2).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)


@dataclass(frozen=True)
class BatchIndices:
    """The images of one micro-batch: a slice, beginning at `first`, of the global batch of `step`."""

    indices: np.ndarray
    seed: int = 0
    step: int = 0
    first: int = 0

    def uniform(self, stream: Stream, count: int) -> np.ndarray:
        """[images, count] numbers in [0, 1), the same for an image however the batch is sliced."""
        rows = self.first + len(self.indices)
        return generator(self.seed, stream, self.step).random((rows, count))[self.first :]


@dataclass(frozen=True)
class Sampler:
    """Shuffles each epoch, takes each image `repeats` times in a row, and drops the last partial batch.

    As in DeiT, an epoch is `size` samples whatever the repeats. Repeats are adjacent, so one decoding serves
    them all.
    """

    size: int
    batch_size: int
    micro_batch_size: int
    seed: int
    repeats: int = 1
    rank: int = 0
    world: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size

    @property
    def slices(self) -> list[range]:
        """This rank's part of the global batch, one slice for each micro-batch. Sizes differ by one at most."""
        share = _split(range(self.batch_size), self.world)[self.rank]
        return _split(share, math.ceil(len(share) / self.micro_batch_size))

    def index_batches(self, start: int, stop: int) -> Iterator[BatchIndices]:
        slices = self.slices
        for step in range(start, stop):
            epoch, batch = divmod(step, self.steps_per_epoch)
            if step == start or batch == 0:
                shuffled = generator(self.seed, Stream.SHUFFLE, epoch).permutation(self.size)
            for part in slices:
                positions = batch * self.batch_size + np.arange(part.start, part.stop)
                yield BatchIndices(shuffled[positions // self.repeats], self.seed, step, part.start)


def evaluation_batches(size: int, batch_size: int, rank: int = 0, world: int = 1) -> list[BatchIndices]:
    """This rank's batches of a set that is read once. No image is repeated, so a rank may get none."""
    share = _split(range(size), world)[rank]
    starts = range(0, len(share), batch_size)
    return [BatchIndices(np.array(share[start : start + batch_size])) for start in starts]


def _split(whole: range, parts: int) -> list[range]:
    return [whole[len(whole) * i // parts : len(whole) * (i + 1) // parts] for i in range(parts)]
