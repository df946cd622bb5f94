"""Measuring time and memory, and comparing several contenders fairly."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from localformer.reports.sheet import Cell

T = TypeVar("T")
Contender = Callable[[], float]  # one measurement


def precision(device: torch.device) -> torch.autocast:
    """bf16 on a GPU, where full attention then gets its flash kernel, and fp32 on a CPU."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result of `work`, and its seconds."""
    if device.type == "cuda":
        work()  # the first call at a size chooses kernels, which takes longer than the pass
        torch.cuda.synchronize()
    began, result = time.perf_counter(), work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def cost(work: Callable[[], T], device: torch.device) -> tuple[T, dict[str, float]]:
    """The result of `work`, its seconds, and the peak MiB of the tensors that it allocated."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        result, seconds = timed(work, device)
        peak = torch.cuda.max_memory_allocated() - held
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            result, seconds = timed(work, device)
        peak = _peak_bytes(profiler)
    return result, {"seconds": seconds, "mib": peak / 2**20}


def _peak_bytes(profiler: profile) -> int:
    """The CPU's allocator keeps no peak, but it reports each allocation and release to the profiler."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder) / "trace.json"))
        events = json.loads(trace.read_bytes())["traceEvents"]
    held = peak = 0
    for event in sorted((each for each in events if each.get("name") == "[memory]"), key=lambda e: e["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak


def interleaved(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Each is run once unrecorded, then once a round. The order alternates, so that drift favours none."""
    names, found = list(contenders), {name: list[float]() for name in contenders}
    for number in range(rounds + 1):
        for name in names if number % 2 else names[::-1]:
            found[name].append(contenders[name]())
    return {name: values[1:] for name, values in found.items()}


def rate(
    work: Callable[[], object], calls: int, images: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Images a second over `calls` calls of `images` images each, with the device's queue drained at both ends."""

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return clock()

    began = now()
    for _ in range(calls):
        work()
    return calls * images / (now() - began)


def spread(values: Sequence[float], digits: int = 0) -> Cell:
    """The median, with the least and the greatest."""
    middle = statistics.median(values)
    return Cell(
        f"{middle:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})",
        middle,
        n=len(values),
    )


def ratio(first: Sequence[float], second: Sequence[float]) -> Cell:
    return spread([a / b for a, b in zip(first, second, strict=True)], 2)
