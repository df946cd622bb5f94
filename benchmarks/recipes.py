"""The paper's ImageNet recipes on one GPU: the speed and the memory of a step, compiled and not."""

import gc
from functools import partial
from itertools import repeat

import torch

from benchmarks.timing import rate, spread
from localformer.classification.task import first_model, mixed_cross_entropy
from localformer.cli.settings import compose
from localformer.config.schema import ClassificationConfig
from localformer.data.loader import Batch
from localformer.data.sampling import Sampler
from localformer.errors import UserError
from localformer.reports.sheet import Block, Cell
from localformer.training.extra_losses import Loss
from localformer.training.learner import Learner
from localformer.training.ranks import Ranks

EXPERIMENTS = ("localformer_s14", "localformer_b16", "localformer_l14", "swin_s3_t")
SHARE = 256  # of the batch, for each of four GPUs


def compare_recipes(rounds: int, steps: int) -> Block:
    """One after another, since each needs the GPU's memory to itself."""
    rows: list[list[str | Cell]] = []
    for name in EXPERIMENTS:
        config = compose("train_cls", [f"experiment={name}"])
        (eager, eager_peak), (compiled, peak) = (
            _measure(config, each, rounds, steps) for each in (False, True)
        )
        rows.append([name, str(config.train.micro_batch_size), eager, compiled, eager_peak, peak])
    columns = ["eager", "compiled", "GiB, eager", "GiB, compiled"]
    title = (
        f"A step on {SHARE} images that are already on the GPU: images a second, and the most memory reserved"
    )
    return Block(title, ["Experiment", "Micro-batch"], columns, rows)


def _measure(config: ClassificationConfig, compiled: bool, rounds: int, steps: int) -> tuple[str | Cell, str]:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    ranks, micro_batch = Ranks.alone(), config.train.micro_batch_size
    with ranks.device:
        model = first_model(config, [str(label) for label in range(1000)], None)[0].to(ranks.device)
        images = torch.randn(micro_batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        held = repeat(Batch(images, torch.randint(1000, (micro_batch,))))
    learner = Learner[Batch](
        model,
        lambda wrapped, batch: Loss(
            mixed_cross_entropy(wrapped(batch.images), batch, config.augment.smoothing)
        ),
        Sampler(SHARE, SHARE, micro_batch, 0),
        config.train,
        config.optimizer,
        ranks,
    )
    if compiled and (failure := learner.compile([next(held)])):
        raise UserError(f"Compiling failed. {failure.cause}")
    _, *rates = (rate(partial(learner.update, 0, 1e-4, held), steps, SHARE) for _ in range(rounds + 1))
    return spread(rates), f"{torch.cuda.max_memory_reserved() / 2**30:.1f}"
