"""One process of a job: its rank, its device, and the precision in which it computes."""

import warnings
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from localformer.errors import UserError
from localformer.files import Json
from localformer.runs.source import cores, cpu_name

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


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        cuda = device.type == "cuda"
        has_bf16 = not cuda or torch.cuda.is_bf16_supported(including_emulation=False)
        if name == "bf16" and not has_bf16:
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
        if name == "auto":
            name = "fp32" if not cuda else "bf16" if has_bf16 else "fp16"
        if name == "bf16" and device.type == "cpu" and not cpu_has_bf16():
            emulate_bf16()
        if cuda:
            torch.backends.cudnn.benchmark = True
            # TF32 keeps 10 bits of a float's 23. Left alone, convolutions use it and matrix products do not.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = name != "fp32"
        self.name, self.device = name, device

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.name != "fp32")

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.name == "fp16")


OPERATORS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")


def cpu_has_bf16() -> bool:
    """Whether torch has fast bf16 kernels for this CPU."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fp32_kernels() -> torch.library.Library:
    """Run the CPU's bf16 matmuls and convolutions on fp32 kernels, for as long as the returned library is alive.

    Without instructions for bf16, torch's own kernels are about ten times slower than fp32. Those instructions add
    up in fp32 and round the result, and so does this. A bf16 run can therefore be repeated on any CPU.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        for name in OPERATORS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_in_fp32, kernel), "CPU", with_keyset=True)
    return library


@cache
def emulate_bf16() -> torch.library.Library:
    """Apply `fp32_kernels` for the rest of this process. The cache keeps the library alive."""
    return fp32_kernels()


def _in_fp32(kernel: Any, keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
    if any(torch.is_tensor(each) and each.dtype != torch.bfloat16 for each in arguments):
        return kernel.call_boxed(keys, *arguments, **options)
    widened = [each.float() if torch.is_tensor(each) else each for each in arguments]
    result = kernel.call_boxed(keys, *widened, **options)
    if torch.is_tensor(result):
        return result.bfloat16()
    return tuple(None if each is None else each.bfloat16() for each in result)
