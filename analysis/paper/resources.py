"""What a table's job asks SLURM for, and how long all the jobs take."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from localformer.cli.overrides import key_of
from localformer.cli.settings import slurm_settings
from localformer.config.schema import JobConfig, RunConfig, SlurmConfig
from localformer.config.site import minutes, notice_seconds
from localformer.launch.jobs import Job
from paper.costs import Cost

# The keys of ARGS that fix a job's size, and those that fix its time limit.
SIZE_KEYS = {
    *(f"slurm.{key}" for key in ("nodes", "gpus", "cpus", "memory_gb")),
    *(f"hydra.launcher.{key}" for key in ("nodes", "gpus_per_node", "cpus_per_task", "mem_gb", "gres")),
    *("train.devices", "train.workers"),
}
TIME_KEYS = {"slurm.time", "hydra.launcher.timeout_min", "hydra.launcher.signal_delay_s"}
MARGIN, START_HOURS = 2, 0.25  # of a time limit. A job that still needs longer saves and is requeued


@dataclass(frozen=True)
class Site:
    """`most` is the largest job: that of site.yaml. A job that asks for less leaves the queue sooner."""

    most: SlurmConfig
    is_size_fixed: bool
    is_time_fixed: bool

    @classmethod
    def read(cls, overrides: Sequence[str]) -> "Site":
        given = set(map(key_of, overrides))
        return cls(slurm_settings(overrides), bool(given & SIZE_KEYS), bool(given & TIME_KEYS))

    def request(self, config: JobConfig, cost: Cost) -> SlurmConfig:
        slurm = self._sized(config)
        hours = math.ceil(MARGIN * self.wall_hours(config, cost) + START_HOURS)
        has_no_estimate = cost.is_on_gpu and not slurm.gpus
        if self.is_time_fixed or has_no_estimate or 60 * hours >= minutes(slurm.time):
            return slurm
        return replace(slurm, time=f"{hours}:00:00")

    def _sized(self, config: JobConfig) -> SlurmConfig:
        """A GPU for each micro-batch of a step, with its share of the node's cores and memory."""
        most = self.most
        if self.is_size_fixed or not most.gpus or not isinstance(config, RunConfig):
            return most
        usable = math.ceil(config.train.batch_size / config.train.micro_batch_size)
        if usable >= most.gpus:
            return replace(most, nodes=min(most.nodes, usable // most.gpus))
        memory = most.memory_gb and math.ceil(most.memory_gb * usable / most.gpus)
        return replace(
            most, nodes=1, gpus=usable, cpus=math.ceil(most.cpus * usable / most.gpus), memory_gb=memory
        )

    def wall_hours(self, config: JobConfig, cost: Cost) -> float:
        slurm = self._sized(config)
        return cost.hours / (max(slurm.nodes * slurm.gpus, 1) if cost.is_on_gpu else 1)

    def fitted(self, job: Job, cost: Cost | None) -> Job:
        """The job, to be submitted with its own request. A job with no `cost` is done."""
        slurm = self.request(job.config, cost) if cost else self.most
        job.config.launcher, job.config.slurm = "slurm", slurm
        own, most = _for_launcher(slurm), _for_launcher(self.most)
        return replace(job, resources=tuple((key, value) for key, value in own.items() if value != most[key]))

    def hours_until_done(self, rounds: Sequence[Sequence[Job]], costs: Mapping[Path, Cost]) -> float:
        """With `throttle` jobs at once and no wait in the queue. A round starts when the one before has ended."""
        ends: dict[Path | None, float] = {}
        for jobs in rounds:
            slots = [max(ends.values(), default=0.0)] * self.most.throttle
            for job in jobs:
                start = max(heapq.heappop(slots), ends.get(job.needs, 0))
                ends[job.path] = start + self.wall_hours(job.config, costs[job.path])
                heapq.heappush(slots, ends[job.path])
        return max(ends.values(), default=0.0)


def _for_launcher(slurm: SlurmConfig) -> dict[str, int]:
    """As in conf/launcher/slurm.yaml."""
    return {
        "nodes": slurm.nodes,
        "gpus_per_node": slurm.gpus,
        "cpus_per_task": slurm.cpus,
        "mem_gb": slurm.memory_gb or 0,
        "timeout_min": minutes(slurm.time),
        "signal_delay_s": notice_seconds(slurm.time),
    }
