"""Training rates: our loop, the peer's, and the bare step that is the ceiling of both."""

import copy
import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import timm
import torch

from benchmarks.peer import PeerStep, endless, peer_loader
from benchmarks.pipeline import repeated
from benchmarks.timing import interleaved, rate, ratio, spread
from localformer.classification.task import Classification, first_model, mixed_cross_entropy
from localformer.config.schema import ClassificationConfig
from localformer.config.sizes import image_shape
from localformer.data.folders import read_classes
from localformer.data.images import Splits
from localformer.data.loader import Batch
from localformer.data.sampling import Sampler
from localformer.machine import cores
from localformer.reports.sheet import Block, Cell
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from localformer.training.context import StopFlag
from localformer.training.extra_losses import Loss
from localformer.training.learner import Learner
from localformer.training.loop import Trainer
from localformer.training.progress import WandbLogger
from localformer.training.ranks import Ranks

LEAST_FILES = 20_000  # a shorter list is repeated. Full-size images are then too many to be kept decoded


class _Unscored(Classification):
    def evaluate(self, model: Any, final: bool) -> dict[str, Any]:
        return {"top1": 0, "num_images": 1}


def compare_loops(config: ClassificationConfig, folder: Path, rounds: int, steps: int) -> Block:
    """All three train the same model. Each measurement is of `steps` steps that follow a warm-up.

    With workers the warm-up lasts until their queues, filled during the pause, have emptied.
    """
    ranks, batch = Ranks.alone(), config.train.batch_size
    images, classes = read_classes(folder)
    most = cores() if ranks.device.type == "cpu" else min(cores(), 16)
    warm = max(steps, 4 * most) if ranks.device.type == "cuda" else 2 * most + 1
    schedule = {"epochs": None, "max_steps": warm + steps, "log_every": warm, "eval_every": 10**9}
    config = replace(config, train=replace(config.train, micro_batch_size=batch, **schedule))  # type: ignore[arg-type]
    data = Splits(
        repeated(images, max(LEAST_FILES, batch * (warm + steps))), images.select(slice(1)), classes
    )
    task = _Unscored(config, data, ranks, None, Path())

    def ours() -> float:
        """The real loop, at the rate that it logs."""
        with tempfile.TemporaryDirectory() as temporary:
            run = RunFolder(Path(temporary))
            Trainer(task, config, run, ranks, None, {}).run(StopFlag(), WandbLogger(config, run, False))
            lines = [line for line in read_metrics(run.metrics) if "loss" in line]
        return steps / sum(
            (line["step"] - last["step"]) / line["images_per_second"] for last, line in pairwise(lines)
        )

    sampler = Sampler(len(data.train), batch, batch, 0)
    held = repeat(*list(task.batches(sampler.index_batches(0, 1))))
    learner = Learner(copy.deepcopy(task.model), task.loss, sampler, config.train, config.optimizer, ranks)
    peer_step = PeerStep(copy.deepcopy(task.model), config, ranks.device)

    def warmed(work: Any) -> float:
        rate(work, warm, batch)
        return rate(work, steps, batch)

    def peer_with(workers: int) -> Any:
        stream = endless(peer_loader(config, folder, len(data.train), workers, ranks.device))
        return partial(warmed, lambda: peer_step(*next(stream)))

    counts = {0, 1, most} if ranks.device.type == "cpu" else {max(most // 2, 1), max(most - 1, 1), most}
    trials = {str(workers): peer_with(workers) for workers in sorted(counts)}
    tried = {workers: trial() for workers, trial in trials.items()}
    best = max(tried, key=tried.__getitem__)
    contenders = {
        "ours": ours,
        "peer": trials[best],
        "bare": partial(warmed, partial(learner.update, 0, 1e-4, held)),
    }
    del trials
    found = interleaved(contenders, rounds)
    labels = {"ours": "ours", "peer": f"peer, {best} worker(s)", "bare": "bare step"}
    rows: list[list[str | Cell]] = [
        [label, spread(found[key]), "-" if key == "ours" else ratio(found["ours"], found[key])]
        for key, label in labels.items()
    ]
    title = (
        f"Training {config.model.name} from {config.dataset.name}, batch {batch}, {learner.precision.name}"
    )
    return Block(title, ["Loop"], ["images a second", "ours / this"], rows)


def compare_steps(config: ClassificationConfig, rounds: int, steps: int) -> Block:
    """The same step function for both, so that only the models differ. Both have the drop path of `config`."""
    device, batch = Ranks.alone().device, config.train.batch_size
    images = torch.randn(batch, 3, 224, 224, device=device)
    labels = torch.zeros(batch, dtype=torch.int64, device=device)
    contenders = {}
    for name in ("localformer_b16", "vit_base_patch16_224"):
        model = timm.create_model(name, global_pool="avg", drop_path_rate=config.model.drop_path)
        step = PeerStep(model.to(device), config, device)
        contenders[name] = partial(rate, partial(step, images, labels), steps, batch)
    ours, theirs = interleaved(contenders, rounds).values()
    columns = ["Localformer-B", "timm's ViT-B", "time of timm's / ours"]
    return Block(
        f"One step at a drop path of {config.model.drop_path}, in {step.precision.name}: images a second",
        ["Batch"],
        columns,
        [[str(batch), spread(ours, 2), spread(theirs, 2), ratio(ours, theirs)]],
    )


def compare_ema(config: ClassificationConfig, rounds: int, steps: int) -> Block:
    """Our own step, on a batch that is already on the device."""
    ranks, batch = Ranks.alone(), config.train.batch_size
    model = first_model(config, list("0123456789"), None)[0].to(ranks.device)
    images = torch.randn(batch, 3, *image_shape(config.dataset.image_size), device=ranks.device)
    held = repeat(Batch(images, torch.zeros(batch, dtype=torch.int64, device=ranks.device)))

    def learner(ema: float | None) -> Any:
        return Learner(
            copy.deepcopy(model),
            lambda wrapped, given: Loss(mixed_cross_entropy(wrapped(given.images), given, 0)),
            Sampler(batch, batch, batch, 0),
            replace(config.train, ema=ema),
            config.optimizer,
            ranks,
        )

    without, with_ema = learner(None), learner(0.9999)
    work = {
        "plain": partial(without.update, 0, 1e-4, held),
        "averaged": partial(with_ema.update, 0, 1e-4, held),
        "update": partial(with_ema.ema.update, with_ema.model),
    }
    found = interleaved({name: partial(rate, each, steps, 1) for name, each in work.items()}, rounds)
    times = [spread([1000 / each for each in rates]) for rates in found.values()]
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    return Block(
        "One step with and without train.ema, in milliseconds",
        ["Parameters (M)", "Batch"],
        ["without", "with", "the averaging alone", "with / without"],
        [[f"{millions:.2f}", str(batch), *times, ratio(found["plain"], found["averaged"])]],
    )
