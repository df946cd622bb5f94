"""Detecting a collapsed run, and building the command that continues a diverged or collapsed run."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from localformer.config.schema import RunConfig, SlurmConfig
from localformer.provenance.weights import read_description
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import SCORES, Line, read_metrics
from localformer.runs.record import RunRecord
from localformer.runs.recovery import damage

Losses = list[tuple[int, float]]  # (step, loss)
USUAL_LRS = {"adamw": 1e-3, "muon": 5e-3, "sgd": 0.05}


def highest(lines: list[Line], peak: Line | None, key: str) -> Line | None:
    """The best evaluation among `lines` and `peak`, which may be from a run that this one continues."""
    scored = [line for line in (peak, *lines) if line and key in line]
    return max(scored, key=lambda line: line[key], default=None)


def collapse(peak: Line, result: RunRecord) -> str | None:
    """A run has collapsed if it had learned, and ends near chance or with under half of its best lead over chance."""
    best, last, chance = peak[result.score_key], result.score, result.chance
    # Four standard errors of a percentage, taken at 50%, where the error is largest.
    noise = max(4 * 50 / math.sqrt(chance.images), 2)
    has_halved = best - last > max((best - chance.score) / 2, noise)
    if not (chance.is_beaten(best) and (chance.is_near(last) or has_halved)):
        return None
    fall = f"from {best:.2f} at step {peak['step']:,} to {last:.2f}"
    return f"The run collapsed: its {SCORES[result.score_key]} fell {fall}. Chance is {chance.score:.2f}."


def near_chance_advice(result: RunRecord) -> str:
    return (
        f"the run's {SCORES[result.score_key]} of {result.score:.1f} is near chance: always answering the commonest "
        f"class scores {result.chance.score:.1f}. Check the classes in per_class.csv. With few images, start from "
        "pretrained weights with init=. Otherwise train for longer, or change optimizer.lr."
    )


def rescue_advice(
    config: RunConfig, folder: RunFolder, unlogged: Losses, precision: str, before: int | None
) -> str:
    """The command that rescues the run. Writes nothing: every rank calls this, and the first to fail kills the rest."""
    logged = [(line["step"], line["loss"]) for line in read_metrics(folder.metrics) if "loss" in line]
    last_step = min(_last_sound_step(logged + unlogged), math.inf if before is None else before)
    steps = dict(_checkpoints(folder))
    program = "localformer-train-seg" if config.task == "segmentation" else "localformer-train-cls"
    changes = [*_steadier(config, precision), *_where_to_run(config)]
    if not steps:
        again = [program, "--config-path", str(folder.path), "--config-name", "config", *changes]
        return f"There is no checkpoint. Retrain at a lower learning rate with:\n  {shlex.join(again)}"
    step = max((step for step in steps if step <= last_step), default=min(steps))
    command = shlex.join([program, f"continue_from={steps[step]}", *changes])
    return f"This continues from step {step:,} at a lower learning rate, with clipping:\n  {command}"


def _last_sound_step(losses: Losses) -> int:
    """The last step whose weights kept half of the loss's total drop. Step n's loss measures step n - 1's weights."""
    if not (finite := [loss for _, loss in losses if math.isfinite(loss)]):
        return 0
    first, lowest = finite[0], min(finite)
    limit = lowest + max((first - lowest) / 2, abs(first) / 10)
    return max(step for step, loss in losses if loss <= limit) - 1


def _checkpoints(folder: RunFolder) -> Iterator[tuple[int, Path]]:
    """Checkpoints that are never overwritten come last, so they are preferred when two have the same step."""
    for path in (folder.previous_checkpoint, folder.checkpoint, *folder.earlier_checkpoints()):
        if path.exists() and not damage(path):
            yield read_description(path)["step"], path


def _steadier(config: RunConfig, precision: str) -> Iterator[str]:
    optimizer = config.optimizer
    lr = min(optimizer.lr / 2, USUAL_LRS[optimizer.name])
    yield f"optimizer.lr={lr:g}"
    for key, value in (("warmup_lr", optimizer.warmup_lr), ("min_lr", optimizer.min_lr)):
        if value > lr:
            yield f"optimizer.{key}={lr * min(value / optimizer.lr, 1):g}"
    yield f"optimizer.clip_norm={min(optimizer.clip_norm or 1, 1):g}"
    if precision == "fp16":
        yield "train.precision=fp32"


def _where_to_run(config: RunConfig) -> Iterator[str]:
    """The overrides that a new run does not inherit from a stored one: imports, wandb, folders and SLURM."""
    if config.imports:
        yield f"imports=[{','.join(config.imports)}]"
    if config.wandb.mode != "disabled":
        yield from (f"wandb.{key}={value}" for key, value in asdict(config.wandb).items() if value)
    key, place = ("run_dir", f"{config.run_dir}-rescued") if config.run_dir else ("runs_dir", config.runs_dir)
    yield f"{key}={place}"
    if config.launcher == "slurm":
        yield from ("launcher=slurm", "-m")
        for key, value in asdict(config.slurm).items():
            if isinstance(value, str | int) and value != getattr(SlurmConfig(), key):
                yield f"slurm.{key}={value}"
