"""What the user sees of a run: the log, the progress bar, the metrics, the plot and wandb.

The local files hold the full record, so a wandb failure never stops training.
"""

import logging
import math
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import TypeVar

from matplotlib.axes import Axes
from torch import nn
from tqdm import tqdm

from localformer.config.schema import RunConfig
from localformer.files import write_text
from localformer.measures import multiply_adds
from localformer.plotting import figure
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import EMA, SCORES, Line, append_metrics, format_scores, rewind_metrics, series
from localformer.training.context import Stopped
from localformer.training.plan import StepPlan

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 90  # for one call; the client can wait for ever on a server or on its own helper process


class WandbLogger:
    """Sends metrics to wandb from rank 0, when `wandb.mode` is not `disabled`."""

    def __init__(self, config: RunConfig, folder: RunFolder, is_main_rank: bool) -> None:
        self.config, self.folder = config, folder
        self.working = is_main_rank and config.wandb.mode != "disabled"

    def __enter__(self) -> "WandbLogger":
        self._attempt(self._start)
        return self

    def log(self, line: Line) -> None:
        self._attempt(lambda: self.run.log(line))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._attempt(lambda: self._finish(error), 15 if isinstance(error, Stopped) else TIMEOUT_SECONDS)

    def _start(self) -> None:
        import wandb

        config, folder = self.config, self.folder
        usual_group = f"{config.dataset.name}-{config.model.name}-{config.flatten.name}"
        if not folder.wandb_id.exists():
            write_text(folder.wandb_id, uuid.uuid4().hex[:12])
        self.run = wandb.init(
            id=folder.wandb_id.read_text().strip(),
            resume="allow" if config.wandb.mode == "online" else None,
            mode=config.wandb.mode,  # type: ignore[arg-type]
            project=config.wandb.project,
            entity=config.wandb.entity,
            group=config.wandb.group or config.experiment or usual_group,
            name=folder.path.name,
            job_type=config.task,
            config=asdict(config),
            dir=folder.path,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, init_timeout=60, login_timeout=30),
        )
        # wandb's own counter cannot go back to a checkpoint, so the step is a field like any other.
        self.run.define_metric("*", step_metric="step")

    def _finish(self, error: BaseException | None) -> None:
        if error is None:
            content = result.content() if (result := self.folder.read_result()) else {}
            self.run.summary.update({key: value for key, value in content.items() if key != "config"})
        elif isinstance(error, Stopped):
            self.run.mark_preempting()
        self.run.finish(exit_code=int(error is not None))

    def _attempt(self, call: Callable[[], None], seconds: float = TIMEOUT_SECONDS) -> None:
        if not self.working:
            return
        faults: list[object] = []

        def guarded() -> None:
            try:
                call()
            except Exception as error:
                faults.append(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        thread.join(seconds)
        if faults or thread.is_alive():
            self.working = False
            reason = faults[0] if faults else f"no answer in {seconds} s"
            log.warning(f"wandb failed ({reason}). The run goes on, and its folder has the whole record.")


Item = TypeVar("Item")
PLOT_SECONDS = 60  # between redrawings, so that plotting does not outweigh short epochs


class Progress:
    """Every rank has one, and only the main rank's writes anything."""

    def __init__(
        self, folder: RunFolder, is_main_rank: bool, start: int, plan: StepPlan, wandb: WandbLogger
    ) -> None:
        self.folder, self.is_main_rank, self.plan, self.wandb = folder, is_main_rank, plan, wandb
        self.total = plan.total
        self.per_epoch = plan.sampler.steps_per_epoch
        self.batch = plan.sampler.batch_size
        is_over, has_bar = start == plan.total, is_main_rank and sys.stderr.isatty()
        self.lines = rewind_metrics(folder.metrics, start, rescoring=is_over) if is_main_rank else []
        self.bar = tqdm(total=plan.total, initial=start, unit="step", disable=not has_bar)
        self._start, self._began = start, time.monotonic()
        self._logged_step, self._logged_at, self._plotted_at = start, self._began, self._began
        self._waited = 0.0

    def timed(self, batches: Iterator[Item]) -> Iterator[Item]:
        """Pass the batches on, and count the time spent waiting for each."""
        while True:
            asked = time.monotonic()
            batch = next(batches)
            self._waited += time.monotonic() - asked
            yield batch

    def lacks_scores(self, step: int) -> bool:
        """Whether the run was stopped between its save at `step` and the evaluation that was due there."""
        scored = any(line["step"] == step and "num_images" in line for line in self.lines)
        return self.plan.evaluates(step) and not scored

    def training(self, step: int, loss: float, terms: Line, grad_norm: float | None, lr: float) -> None:
        """`terms` are the parts of `loss` that came from the model's `extra_losses`."""
        now = time.monotonic()
        elapsed = now - self._logged_at
        speed, wait = (step - self._logged_step) * self.batch / elapsed, self._waited / elapsed
        self._logged_step, self._logged_at, self._waited = step, now, 0.0
        left = round((now - self._began) / (step - self._start) * (self.total - step))
        norm = {} if grad_norm is None else {"grad_norm": grad_norm}
        timings = {"images_per_second": round(speed, 1), "data_wait": round(wait, 4), "seconds_left": left}
        self._write(step, {"loss": loss, **terms, **norm, "lr": lr, **timings})
        self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} img/s", refresh=False)
        parts = "".join(f"{name} {value:.4f}  " for name, value in terms.items())
        log.log(
            logging.INFO if self.bar.disable else logging.DEBUG,  # on a terminal the bar says the same
            f"{self._where(step)}  loss {loss:.4f}  {parts}"
            f"grad norm {math.inf if grad_norm is None else grad_norm:.3g}  lr {lr:.2e}  "
            f"{speed:,.0f} img/s  data wait {wait:.0%}  {tqdm.format_interval(left)} left",
        )

    def evaluated(self, step: int, scores: Line) -> None:
        self._write(step, scores)
        log.info(f"{self._where(step)}  {format_scores(scores)}")
        if self.is_main_rank and (step == self.total or time.monotonic() - self._plotted_at > PLOT_SECONDS):
            plot_run(self.lines, self.folder.path.name, self.folder.plot)
            self._plotted_at = time.monotonic()
        self._logged_at = time.monotonic()  # images per second excludes the time spent evaluating

    def close(self) -> None:
        self.bar.close()

    def _where(self, step: int) -> str:
        return f"epoch {step / self.per_epoch:.2f}  step {step}/{self.total}"

    def _write(self, step: int, values: Line) -> None:
        self.lines.append({"step": step, "epoch": round(step / self.per_epoch, 4), **values})
        if self.is_main_rank:
            append_metrics(self.folder.metrics, self.lines[-1])
            self.wandb.log(self.lines[-1])


def draw_series(axes: Axes, lines: Sequence[Line], key: str, label: str) -> None:
    if points := series(lines, key):
        axes.plot(*zip(*points, strict=True), label=label, marker="." if len(points) < 40 else None)
    axes.set_xlabel("epoch")
    axes.locator_params(axis="x", integer=True, min_n_ticks=2)


def plot_run(lines: Sequence[Line], title: str, path: Path) -> None:
    with figure(path, size=(7, 2.8)) as page:
        loss, score = page.subplots(1, 2)
        page.suptitle(title)
        draw_series(loss, lines, "loss", "training")
        for key, label in SCORES.items():
            draw_series(score, lines, key, label)
            draw_series(score, lines, EMA + key, f"{label}, EMA")
        loss.set_ylabel("training loss")
        score.set_ylabel("validation score (%)")
        score.legend()


def costs(model: nn.Module, shape: tuple[int, int], lines: Sequence[Line]) -> Line:
    """For a run's result: its model's size, one image's multiply-adds, and the median speed of its training."""
    found: Line = {"parameters": sum(weight.numel() for weight in model.parameters())}
    # A user's model may fail on the meta device. The finished run must still get its result.
    with suppress(Exception):
        found["multiply_adds"] = multiply_adds(deepcopy(model).to("meta"), shape)
    if speeds := [line["images_per_second"] for line in lines if "images_per_second" in line]:
        found["images_per_second"] = round(median(speeds), 1)
    return found
