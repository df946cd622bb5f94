"""`make study`. Its second half depends on the results of its first."""

from collections.abc import Callable

from localformer.cli.overrides import key_of
from localformer.cli.table_options import Options
from localformer.config.checks import require
from localformer.config.schema import JobConfig
from localformer.sweeps.schedule import complete
from localformer.sweeps.state import matching_result
from localformer.tables.filling import fill
from localformer.tables.layout import Training
from localformer.tables.plan import Plan
from localformer.tables.records import read_record
from localformer.tables.sheet import Sheet
from localformer.tables.study import screening, with_confirmations


def run_study(
    options: Options, plan: Plan, start: Callable[[list[JobConfig]], None]
) -> tuple[Sheet, list[str]]:
    """The study as far as it has run, and the runs that failed. With RUN, what is missing is trained first."""
    require(
        not options.seeds, "The study fixes its seeds, so that none both screens and confirms. Drop SEEDS."
    )
    for key in map(key_of, options.overrides):
        require(
            key not in ("optimizer.lr", "dataset.holdout"),
            f"ARGS cannot set {key}. The study sets it for each run.",
        )

    def top1(arm: Training) -> float | None:
        config = plan.job(arm, 0).config
        result = matching_result(config) or read_record(config)
        return None if result is None else float(result["top1"])

    failed = []
    if options.run:
        failed = complete([job for job, _ in plan.jobs(screening(options.scale).arms()).values()], start)
    layout = with_confirmations(options.scale, top1)
    if options.run and not failed:
        failed = complete([job for job, _ in plan.jobs(layout.arms()).values()], start)
    return fill(layout, plan, None, with_papers=False), failed
