"""Compiling the model. If compiling fails, the run trains uncompiled, unless it set `train.compile=true`."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from localformer.config.families import PRESETS
from localformer.config.schema import RunConfig
from localformer.runs.failures import OUT_OF_MEMORY, explain
from localformer.training.ranks import Ranks

COMPILED_STEPS = 5000  # a run of this length wins back the minute or two that compiling takes
COMPILED_DEVICES = ("cuda",)


class CompileFailure(NamedTuple):
    cause: str  # one line, with the fix where we know it
    details: str  # torch's error and its traceback
    is_out_of_memory: bool = False  # then the compiler is not at fault


def should_compile(config: RunConfig, model: nn.Module, steps: int, device: torch.device) -> bool:
    """Only our own models are known to compile, so any other model has to ask for it."""
    if config.train.compile is not None:
        return config.train.compile
    return (
        device.type in COMPILED_DEVICES
        and config.model.name in PRESETS
        and steps >= COMPILED_STEPS
        and all(getattr(module, "is_compilable", True) for module in model.modules())
    )


def try_compiling(trial: Callable[[], None], ranks: Ranks) -> CompileFailure | None:
    """Run `trial`, which compiles the model. Every rank calls this, and all of them get the same answer.

    A tiny function is compiled first, so that no node compiles for minutes while another cannot compile at all.
    """
    from torch._inductor import config as inductor

    # By default, each rank starts a worker for every core of the node.
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        inductor.compile_threads = min(inductor.compile_threads or 1, ranks.cores)
    for attempt in (lambda: torch.compile(_probe)(torch.ones(8, device=ranks.device)), trial):
        failure = None
        try:
            attempt()
        except Exception as error:
            details = explain(error)
            is_full = OUT_OF_MEMORY in details
            cause = f"The memory is full. {OUT_OF_MEMORY}" if is_full else _missing(ranks.device)
            failure = CompileFailure(cause or _summary(error), details, is_out_of_memory=is_full)
        if first := next(filter(None, ranks.gather(failure)), None):
            return first
    return None


def _probe(values: torch.Tensor) -> torch.Tensor:
    return values.sin() + 1


def _missing(device: torch.device) -> str | None:
    """What this node lacks for compiling. For missing headers, torch's own error only quotes the failed command."""
    if not torch._dynamo.is_dynamo_supported():
        return f"torch {torch.__version__} cannot compile under this Python. Use an earlier Python or a later torch."
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return (
            f"Triton does not support the {torch.cuda.get_device_name(device)}. Use a GPU of sm_70 or later."
        )
    # Triton builds a C file, and the backend for CPUs builds C++.
    variable, usual = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else usual)):
        return f"No compiler was found. Install {usual[0]}, load its module, or set {variable} to its path."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h is missing. Install Python's headers (python3-dev or python3-devel)."
    return None


def _summary(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # torch wraps the error of its backend
    return f"{type(cause).__name__}: {cause}".splitlines()[0]
