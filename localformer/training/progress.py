"""What the user sees of a run: the log, the progress bar, the metrics and the plot."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from typing import TypeVar

from tqdm import tqdm

from localformer.runs.folder import RunFolder
from localformer.runs.metrics import Line, append_metrics, format_scores, rewind_metrics
from localformer.runs.plot import plot_run
from localformer.training.plan import StepPlan
from localformer.training.wandb_logger import WandbLogger

log = logging.getLogger(__name__)
Item = TypeVar("Item")
PLOT_SECONDS = 60  # between redrawings, so that plotting does not outweigh short epochs


class Progress:
    """Every rank has one, and only the main rank's writes anything."""

    def __init__(
        self, folder: RunFolder, is_main_rank: bool, start: int, plan: StepPlan, wandb: WandbLogger
    ) -> None:
        self.folder, self.is_main_rank, self.plan, self.wandb = folder, is_main_rank, plan, wandb
        self.total, self.per_epoch, self.batch = (
            plan.total,
            plan.sampler.steps_per_epoch,
            plan.sampler.batch_size,
        )
        self.lines = (
            rewind_metrics(folder.metrics, start, rescoring=start == plan.total) if is_main_rank else []
        )
        self.bar = tqdm(
            total=plan.total, initial=start, unit="step", disable=not (is_main_rank and sys.stderr.isatty())
        )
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

    def owes_scores(self, step: int) -> bool:
        """Whether the run was stopped between its save at `step` and the evaluation that was due there."""
        scored = any(line["step"] == step and "num_images" in line for line in self.lines)
        return self.plan.evaluates(step) and not scored

    def training(self, step: int, loss: float, grad_norm: float | None, rate: float) -> None:
        now = time.monotonic()
        elapsed = now - self._logged_at
        speed, wait = (step - self._logged_step) * self.batch / elapsed, self._waited / elapsed
        self._logged_step, self._logged_at, self._waited = step, now, 0.0
        left = round((now - self._began) / (step - self._start) * (self.total - step))
        norm = {} if grad_norm is None else {"grad_norm": grad_norm}
        timings = {"images_per_second": round(speed, 1), "data_wait": round(wait, 4), "seconds_left": left}
        self._write(step, {"loss": loss, **norm, "lr": rate, **timings})
        self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} img/s", refresh=False)
        log.log(
            logging.INFO if self.bar.disable else logging.DEBUG,  # on a terminal the bar says the same
            f"{self._where(step)}  loss {loss:.4f}  grad norm {math.inf if grad_norm is None else grad_norm:.3g}  "
            f"lr {rate:.2e}  {speed:,.0f} img/s  data wait {wait:.0%}  {tqdm.format_interval(left)} left",
        )

    def evaluated(self, step: int, scores: Line) -> None:
        self._write(step, scores)
        log.info(f"{self._where(step)}  {format_scores(scores)}")
        if self.is_main_rank and (step == self.total or time.monotonic() - self._plotted_at > PLOT_SECONDS):
            plot_run(self.lines, self.folder.path.name, self.folder.plot)
            self._plotted_at = time.monotonic()
        self._logged_at = time.monotonic()  # the rate is that of training alone

    def close(self) -> None:
        self.bar.close()

    def _where(self, step: int) -> str:
        return f"epoch {step / self.per_epoch:.2f}  step {step}/{self.total}"

    def _write(self, step: int, values: Line) -> None:
        self.lines.append({"step": step, "epoch": round(step / self.per_epoch, 4), **values})
        if self.is_main_rank:
            append_metrics(self.folder.metrics, self.lines[-1])
            self.wandb.log(self.lines[-1])
