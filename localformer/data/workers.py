"""Preparing batches in worker processes, in order."""

import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from localformer.data.decoding import UnreadableImage
from localformer.data.sampling import BatchIndices
from localformer.errors import UserError

Batch = TypeVar("Batch")
UNREADABLE_ADVICE = (
    "Restore the file. Or, for a classifier, write its path into a text file and repeat the command with "
    "dataset.skip=FILE. `python scripts/check_folder.py FOLDER --out FILE` lists every such image."
)


class _Batches(Dataset[Any], Generic[Batch]):
    def __init__(self, make: Callable[[BatchIndices], Batch]) -> None:
        self.make = make

    def __getitem__(self, index_batch: Any) -> tuple[BatchIndices, Batch | UserError]:
        try:
            return index_batch, self.make(index_batch)
        except UnreadableImage as error:
            return index_batch, UserError(f"{error} {UNREADABLE_ADVICE}")
        except UserError as error:  # returned, since torch would bury a raised one in a traceback
            return index_batch, error


def _unchanged(item: Any) -> Any:
    return item


def _outlive_stop_signals(worker: int) -> None:
    """SLURM and Ctrl-C signal every process of a job. A worker that died would end its rank before the save."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


def ahead_on_device(
    batches: Iterable[tuple[BatchIndices, Tensor]], device: torch.device
) -> Iterator[tuple[BatchIndices, Tensor]]:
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
    make: Callable[[BatchIndices], Batch],
    index_batches: Iterable[BatchIndices],
    workers: int,
    device: torch.device,
) -> Generator[tuple[BatchIndices, Batch], None, None]:
    """Yield `(index_batch, make(index_batch))` for each one. With no workers, this process makes them."""
    loader = DataLoader(
        _Batches(make),
        sampler=index_batches,
        batch_size=None,
        collate_fn=_unchanged,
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
        if workers:  # not left to the interpreter's exit, whose SIGTERM they ignore
            batches._shutdown_workers()  # type: ignore[attr-defined]
