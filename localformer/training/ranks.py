"""One process of a job: its rank, its device, and what it exchanges with the other ranks."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from localformer.files import Json
from localformer.machine import cores, cpu_name

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world: int = 1
    on_this_node: int = 1
    own_cores: int | None = None  # where SLURM has given this rank cores of its own

    @classmethod
    def alone(cls) -> "Ranks":
        return cls(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))

    @property
    def is_main_rank(self) -> bool:
        """Only rank 0 writes files and prints."""
        return self.rank == 0

    @property
    def cores(self) -> int:
        return self.own_cores or max(cores() // self.on_this_node, 1)

    def workers(self, wanted: int | None = None) -> int:
        """Loader processes for this rank. On a CPU the model has better use for the cores."""
        if wanted is not None:
            return wanted
        return min(max(self.cores - 1, 1), 16) if self.device.type == "cuda" else 0

    def sum(self, values: Tensor) -> Tensor:
        """Sum over all ranks, in place. A CPU tensor is reduced by gloo, which does not synchronise the GPU."""
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def max(self, value: int) -> int:
        if self.world == 1:
            return value
        values = torch.tensor(value)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Wait for all ranks. It goes by gloo, since torch's own barrier would also wait for the GPU."""
        self.max(0)

    def copy_from_main_rank(self, values: Tensor) -> None:
        if self.world > 1:
            dist.broadcast(values, src=0)

    def hardware(self) -> Json:
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        return {"cpu": cpu_name(), "cores": cores(), "gpu": gpu, "ranks": self.world}
