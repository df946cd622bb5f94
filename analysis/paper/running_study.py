"""`make study`, as far as the runs that are finished have decided it."""

from localformer.cli.overrides import key_of
from localformer.errors import require
from localformer.launch.jobs import result_of
from localformer.runs.record import RunRecord
from paper.layout import Layout, Training
from paper.options import Options
from paper.plan import Planner
from paper.records import read_record
from paper.study import study_layout


def study_so_far(options: Options, plan: Planner) -> Layout:
    require(
        not options.seeds, "The study fixes its seeds, so that none both screens and confirms. Drop SEEDS."
    )
    for key in map(key_of, options.overrides):
        require(
            key not in ("optimizer.lr", "dataset.holdout"),
            f"ARGS cannot set {key}. The study sets it for each run.",
        )

    def result(arm: Training) -> RunRecord | None:
        """With RUN the user's own runs make every choice, and the project's records make none."""
        config = plan.job(arm, 0).config
        return result_of(config) or (None if options.run else read_record(config))

    return study_layout(options.scale, result)
