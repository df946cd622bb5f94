"""What each of our settings for a CPU gains, and what Muon's bf16 costs there."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import product, repeat
from pathlib import Path
from unittest import mock

import torch

from benchmarks.timing import interleaved, rate, ratio, spread
from localformer.classification.task import first_model, mixed_cross_entropy
from localformer.cli.settings import compose
from localformer.data.loader import Batch
from localformer.data.sampling import Sampler
from localformer.reports.sheet import Block, Cell
from localformer.train import train
from localformer.training.cpu import keep_freed_memory
from localformer.training.extra_losses import Loss
from localformer.training.learner import Learner
from localformer.training.ranks import Ranks
from localformer.weights.saved import read_checkpoint

# Each model's settings, and the steps in one measurement.
MODELS = {
    "vit_nano": (("dataset=cifar10", "train.batch_size=128"), 8),
    "vit_t16": (("train.batch_size=16",), 1),
}
WITHOUT_AVX512 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


@cache
def _learner(model: str, precision: str, optimizer: str) -> tuple[Learner, Batch]:
    words = [f"model={model}", *MODELS[model][0], f"train.precision={precision}", f"optimizer={optimizer}"]
    config = compose("train_cls", words)
    size, side = config.train.batch_size, config.dataset.image_size
    learner = Learner[Batch](
        first_model(config, list("0123456789"), None)[0],
        lambda wrapped, batch: Loss(mixed_cross_entropy(wrapped(batch.images), batch, 0)),
        Sampler(size, size, size, 0),
        config.train,
        config.optimizer,
        Ranks(torch.device("cpu")),
    )
    images = torch.randn(size, side, side, 3).permute(0, 3, 1, 2)  # channels last, as our loader gives them
    return learner, Batch(images, torch.zeros(size, dtype=torch.int64))


def _step_rate(model: str, precision: str, is_fused: bool) -> float:
    learner, batch = _learner(model, precision, "adamw")
    layers = [layer for layer in learner.model.modules() if hasattr(layer, "fused_attn")]
    learner.unfused_layers = [] if is_fused else layers
    return rate(partial(learner.update, 0, 1e-4, repeat(batch)), MODELS[model][1], len(batch.images))


def _optimizer_ms(model: str, optimizer: str, is_emulated: bool) -> float:
    with nullcontext() if is_emulated else mock.patch("localformer.training.optimizer.prepare_bf16"):
        learner, _ = _learner(model, "fp32", optimizer)
    for parameter in learner.parameters:
        parameter.grad = torch.randn_like(parameter)
    return 1000 / rate(learner.optimizer.step, 1, 1)


@contextmanager
def _process(
    environment: Mapping[str, str], first: Callable[[], object] = os.getpid
) -> Iterator[Callable[..., float]]:
    """Calls functions in a new process, since none of these settings can be undone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(first).result()
        yield lambda *call: pool.submit(*call).result()


def compare_settings(rounds: int) -> Iterator[Block]:
    with _process({}) as usual, _process({}, keep_freed_memory) as keeping:
        for model in MODELS:
            contenders = {
                f"{precision}, {attention} attention, freed memory {memory}": partial(
                    call, _step_rate, model, precision, attention == "fused"
                )
                for precision, attention, (memory, call) in product(
                    ("fp32", "bf16"), ("fused", "unfused"), (("returned", usual), ("kept", keeping))
                )
            }
            found = interleaved(contenders, rounds)
            plain = next(iter(found.values()))
            rows: list[list[str | Cell]] = [
                [name, spread(own), ratio(own, plain)] for name, own in found.items()
            ]
            yield Block(
                f"A training step of {model}", ["Settings"], ["images a second", "this / the first"], rows
            )


def measure_muon(rounds: int) -> Iterator[Block]:
    """torch's own bf16 kernels for a CPU without AVX-512 are too slow to time on more than the nano."""
    with ExitStack() as stack:
        own, emulating, slow = (
            stack.enter_context(_process(each)) for each in ({}, WITHOUT_AVX512, WITHOUT_AVX512)
        )
        contenders = {
            "AdamW": partial(own, _optimizer_ms, "vit_nano", "adamw", True),
            "Muon": partial(own, _optimizer_ms, "vit_nano", "muon", True),
            "Muon with AVX2 alone": partial(emulating, _optimizer_ms, "vit_nano", "muon", True),
            "the same, without our emulation": partial(slow, _optimizer_ms, "vit_nano", "muon", False),
        }
        times: list[list[str | Cell]] = [
            [name, spread(ms, 1)] for name, ms in interleaved(contenders, rounds).items()
        ]
    yield Block("The optimizer's step for vit_nano", ["Optimizer"], ["milliseconds"], times)
    gaps: list[list[str | Cell]] = [[name, f"{_gap_of_ranks(name):.0e}"] for name in ("adamw", "muon")]
    title = "Two ranks against one, after 20 steps on digits in fp32"
    yield Block(title, ["Optimizer"], ["distance between the weights, over their norm"], gaps)


def _gap_of_ranks(optimizer: str) -> float:
    words = ["model=vit_nano", "dataset=digits", "train.precision=fp32", "train.max_steps=20"]
    weights = []
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), tempfile.TemporaryDirectory() as folder:
        for devices in (1, 2):
            run = Path(folder, str(devices))
            train(
                compose(
                    "train_cls",
                    [*words, f"optimizer={optimizer}", f"train.devices={devices}", f"run_dir={run}"],
                )
            )
            weights.append(
                torch.cat([each.flatten() for each in read_checkpoint(run / "last.pt")["model"].values()])
            )
    return float((weights[0] - weights[1]).norm() / weights[0].norm())
