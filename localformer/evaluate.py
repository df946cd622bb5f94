"""From checked settings to a finished evaluation."""

import logging

from localformer.config.schema import ExtrapolationConfig
from localformer.launch.holding import holding
from localformer.runs.folder import RunFolder
from localformer.runs.paths import run_path

log = logging.getLogger(__name__)


def evaluate(config: ExtrapolationConfig) -> None:
    folder = RunFolder(run_path(config))
    with holding(config, folder) as stop:
        from localformer.launch.ranks import launch
        from localformer.weights.sources import read_saved

        if (saved := read_saved(config.checkpoint)).task == "segmentation":
            from localformer.segmentation.scoring import evaluate_on_rank, open_evaluation
        else:
            from localformer.classification.extrapolation import evaluate_on_rank, open_evaluation  # type: ignore[assignment]
        if "chosen_on" in saved.scores:
            log.info(
                f"These are the weights of {saved.source}, which were chosen on their run's validation images."
            )
        opened = open_evaluation(config, saved)
        del saved  # each rank reads its own
        launch(evaluate_on_rank, config, folder, opened, config.devices, stop)
