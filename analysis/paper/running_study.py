"""`make study` and `make orders`, as far as the runs that are finished have decided them, or as a forecast."""

from collections.abc import Sequence

from localformer.cli.overrides import key_of
from localformer.errors import require
from localformer.runs.record import RunRecord
from paper.layout import Layout, Training
from paper.options import Options
from paper.orders import Benchmark
from paper.plan import Planner
from paper.results import Results
from paper.study import study_layout


def study_so_far(options: Options, plan: Planner, is_forecast: bool = False) -> Layout:
    require(
        not options.seeds, "The study fixes its seeds, so that none both screens and confirms. Drop SEEDS."
    )
    _refuse_overrides(options, "The study")
    found = _results(options, plan)
    return study_layout(options.scale, lambda arm: found.of(arm).get(0), is_forecast)


def orders_so_far(options: Options, plan: Planner, is_forecast: bool = False) -> Layout:
    require(
        0 not in options.seeds,
        'Seed 0 chooses the learning rates, so it cannot confirm them. Give SEEDS="1 2 3".',
    )
    _refuse_overrides(options, "The benchmark", "model.window", "model.by_direction", "model.taps")
    found = _results(options, plan)

    def results(arm: Training) -> Sequence[RunRecord | None]:
        return [found.of(arm).get(seed) for seed in plan.seeds(arm)]

    return Benchmark(options.scale, results, options.curves, options.models, is_forecast).layout()


def _refuse_overrides(options: Options, subject: str, *keys: str) -> None:
    for key in map(key_of, options.overrides):
        require(
            key not in ("optimizer.lr", "dataset.holdout", *keys),
            f"ARGS cannot set {key}. {subject} sets it for each run.",
        )


def _results(options: Options, plan: Planner) -> Results:
    """With RUN the user's own runs make every choice, and the project's records make none."""
    return Results(plan, uses_records=not options.run)
