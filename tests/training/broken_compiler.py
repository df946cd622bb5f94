"""For imports=: each rank compiles by default, on a CPU too. With $FAULT, rank 1 fails at its backward pass."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config

from localformer.models import Localformer
from localformer.training import compiling

build = Localformer.__init__


def with_batch_norm(model, *args, **kwargs):
    """A trial that left a trace would show in its statistics."""
    build(model, *args, **kwargs)
    model.fc_norm = torch.nn.BatchNorm1d(model.embed_dim)


def compile_backward(graph, _):
    Path(f"workers of rank {dist.get_rank()}").write_text(str(config.compile_threads))
    if dist.get_rank() == 1:
        raise OSError("the compiler died")
    return graph


if dist.is_initialized():  # in a rank, and not in the process of the tests
    compiling.COMPILED_STEPS, compiling.COMPILED_DEVICES = 1, ("cpu",)
    Localformer.__init__ = with_batch_norm
    config.cpp.cxx = (None, os.environ.get("CXX", "g++"))  # torch has read the variable at its import
    if "FAULT" in os.environ:
        backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=compile_backward)
        torch.compile = partial(torch.compile, backend=backend)
