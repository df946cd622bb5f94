"""The global random generators of torch's CPU, of Python and of NumPy."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_generators(seed: int | None = None) -> Iterator[None]:
    """What the block draws leaves no trace outside it. With `seed`, the block draws the same numbers every time."""
    numpy = sys.modules.get("numpy")  # the curves do not need it
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()
    if seed is not None:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        if numpy:
            numpy.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])
