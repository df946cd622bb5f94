"""A few real steps, a save, a resume and a short evaluation, on every rank."""

import gc
import json
import math
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from localformer.config.schema import RunConfig
from localformer.config.site import minutes
from localformer.config.sizes import image_shape
from localformer.data.trained_on import Data
from localformer.files import Json, write_text
from localformer.launch.findings import (
    FAILURE,
    GIB,
    MEASUREMENT,
    OK,
    WARNING,
    Finding,
    Measurement,
    disk_finding,
    judged,
    shared_memory_finding,
)
from localformer.measures import multiply_adds
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import logging_to, read_metrics
from localformer.training.context import StopFlag
from localformer.training.loop import TaskType, Trainer, make_trainer
from localformer.training.plan import total_memory
from localformer.training.progress import WandbLogger
from localformer.training.ranks import Ranks

FINDINGS = "findings.json"  # in the rehearsal's folder, where the main rank leaves them for its parent
FIRST_STEPS = 3
EVALUATED_BATCHES = 4  # on each rank
NEVER = 10**12


@dataclass(frozen=True)
class Rehearsal:
    task_type: TaskType
    data: Data
    seconds: float  # for how long to time training
    checkpoint: Path | None  # the real run's. The model is built from it, since a resume does not need `init`


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    start: float
    step: float
    save: float
    evaluation: float
    data_wait: float  # as a share of a step


def rehearse(
    rehearsal: Rehearsal, config: RunConfig, folder: RunFolder, ranks: Ranks, stop: StopFlag
) -> None:
    """`folder` is a scratch folder."""
    data, findings = rehearsal.data, list[Finding]()

    def note(*found: Finding) -> None:
        findings.extend(found)
        if ranks.is_main_rank:  # after each stage, so that a crash keeps what was found before it
            write_text(folder.path / FINDINGS, json.dumps(findings))

    note(_all_reduce(ranks))
    train = replace(config.train, eval_every=NEVER, checkpoint_every=NEVER, log_every=1)
    quiet = replace(config, continue_from=None, train=train)
    per_batch = config.train.micro_batch_size if config.task == "classification" else 1
    # Enough to keep every worker busy.
    micro_batches = max(EVALUATED_BATCHES, 3 * ranks.workers(config.train.workers))
    scored = min(len(data.val), micro_batches * per_batch * ranks.world)
    sample = np.linspace(0, len(data.val) - 1, scored).astype(int)
    silent = WandbLogger(config, folder, is_main_rank=False)
    with logging_to(is_main_rank=False):
        trainer = make_trainer(rehearsal.task_type, data, quiet, folder, ranks, rehearsal.checkpoint)
        trainer.task.evaluate_only(sample)
        trainer.run(stop, silent, until=FIRST_STEPS)
        save = _timed(trainer.save)
        note(*_setup_findings(config, trainer, folder))
        steps = ranks.max(_steps_to_time(folder, trainer, rehearsal.seconds) if ranks.is_main_rank else 0)
        reached = trainer.step
        del trainer
        gc.collect()

        began = time.monotonic()
        quiet.train.log_every = max(steps // 5, 1)
        trainer = make_trainer(rehearsal.task_type, data, quiet, folder, ranks)
        start = time.monotonic() - began
        trainer.task.evaluate_only(sample)
        fact = f"saved at step {reached}, and resumed at step {trainer.step}"
        fix = "The ranks do not see the same folder. Set runs_dir to a file system that all nodes share."
        note(judged(trainer.step == reached, "resume", fact, fix, FAILURE))
        trainer.run(stop, silent, until=reached + steps)
        evaluation = _timed(trainer.evaluate) * len(data.val) / scored
    peak = ranks.max(_peak_memory(ranks.device))
    if ranks.is_main_rank:
        step, data_wait = _step_seconds(folder, trainer, reached)
        measurement = Measurement(
            config.model.name,
            ranks.hardware()["gpu"],
            multiply_adds(trainer.task.model, image_shape(config.dataset.image_size)),
            step * ranks.world / trainer.plan.sampler.batch_size,
            evaluation * ranks.world / len(data.val),
            data_wait,
            config.train.activation_checkpointing,
        )
        write_text(folder.path / MEASUREMENT, json.dumps(measurement))
        timings = Timings(start, step, save, evaluation, data_wait)
        note(*_speed_findings(config, trainer, timings, peak, scored))


def _timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def _all_reduce(ranks: Ranks) -> Finding:
    total = int(ranks.sum(torch.full((2**20,), ranks.rank + 1, device=ranks.device)).min())
    name = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "the CPU"
    fact = f"{ranks.world} on {name}; an all-reduce of 1 to {ranks.world} gave {total}"
    fix = "The ranks exchange wrong values. Run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1."
    return judged(total == ranks.world * (ranks.world + 1) // 2, "ranks", fact, fix, FAILURE)


def _setup_findings(config: RunConfig, trainer: Trainer, folder: RunFolder) -> Iterator[Finding]:
    ranks, workers = trainer.ranks, trainer.ranks.workers(config.train.workers)
    micro_batches = len(trainer.plan.sampler.slices)
    fact = f"{micro_batches} micro-batch(es) of {trainer.micro_batch_size} images and {workers} worker(s) in each rank"
    compiled = "compiled" if trainer.is_compiled else "uncompiled"
    yield Finding(OK, "steps", f"in {trainer.learner.precision.name}, {compiled}; {fact}")
    if failure := trainer.compile_failure:
        fault = "the memory ran out" if failure.is_out_of_memory else "it failed"
        yield Finding(WARNING, "compiling", f"{fault}, so the run would train uncompiled", failure.cause)
    # Each worker prepares two micro-batches ahead, with up to four bytes a pixel.
    pixels = trainer.micro_batch_size * math.prod(image_shape(config.dataset.image_size))
    yield shared_memory_finding(ranks.on_this_node * workers * 2 * pixels * 4)
    if ranks.is_main_rank:
        count = config.train.most_checkpoints(trainer.plan.total)
        yield disk_finding(folder.path, count * folder.checkpoint.stat().st_size)


def _training_lines(folder: RunFolder) -> list[Json]:
    return [line for line in read_metrics(folder.metrics) if "loss" in line]


def _steps_to_time(folder: RunFolder, trainer: Trainer, seconds: float) -> int:
    """How many steps to time: enough to empty the workers' queues, which would otherwise hide a wait for data."""
    rate = _training_lines(folder)[-1]["images_per_second"] / trainer.plan.sampler.batch_size
    queued = 2 * trainer.ranks.workers(trainer.config.train.workers) / len(trainer.plan.sampler.slices)
    return max(round(seconds * rate), math.ceil(3 * queued), 2)


def _step_seconds(folder: RunFolder, trainer: Trainer, resumed_at: int) -> tuple[float, float]:
    """Seconds per step, and the share spent waiting for data. The first interval after the resume is left out."""
    lines = _training_lines(folder)
    intervals = [(line["step"] - last["step"], line) for last, line in pairwise([{"step": 0}, *lines])]
    timed = [each for each in intervals if each[1]["step"] > resumed_at][1:] or intervals[-1:]
    batch_size = trainer.plan.sampler.batch_size
    durations = [steps * batch_size / max(line["images_per_second"], 0.01) for steps, line in timed]
    waited = sum(duration * line["data_wait"] for duration, (_, line) in zip(durations, timed, strict=True))
    return sum(durations) / sum(steps for steps, _ in timed), waited / sum(durations)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.max_memory_reserved(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _speed_findings(
    config: RunConfig, trainer: Trainer, timings: Timings, peak: int, scored: int
) -> Iterator[Finding]:
    plan, ranks, total = trainer.plan, trainer.ranks, total_memory(trainer.ranks.device)
    fact = f"{scored:,} images were scored; all take about {timings.evaluation:,.0f} s"
    yield Finding(OK, "evaluation", fact)
    fact = f"{peak / GIB:.1f} of {total / GIB:.1f} GiB at the peak, in one rank"
    yield judged(peak < 0.95 * total, "memory", fact, "Memory is nearly full. Halve train.micro_batch_size.")
    rate = plan.sampler.batch_size / timings.step
    fact = f"{rate:,.1f} images a second; {timings.data_wait:.0%} of the time waits for data"
    fix = "Raise cpus in site.yaml or train.workers, or copy the data to a local disk."
    yield judged(timings.data_wait < 0.1 or ranks.device.type == "cpu", "speed", fact, fix)
    evaluations = math.ceil(plan.total / (config.train.eval_every or plan.sampler.steps_per_epoch))
    saves = evaluations + plan.total // config.train.checkpoint_every
    wall = timings.start + plan.total * timings.step + evaluations * timings.evaluation + saves * timings.save
    fact = f"{plan.total:,} steps and {evaluations:,} evaluations take {wall:,.0f} s, which is {wall / 3600:,.1f} h"
    if ranks.device.type == "cuda":
        fact += f" and {ranks.world * wall / 3600:,.1f} GPU-hours"
    if config.launcher == "slurm":
        jobs = math.ceil(wall / 60 / minutes(config.slurm.time))
        fact += f", in about {jobs} job(s) of {config.slurm.time}"
    yield Finding(OK, "projection", fact)
