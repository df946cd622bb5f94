"""From checked settings to a finished evaluation, for both tasks."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from localformer.config.schema import EvaluationConfig
from localformer.files import Json
from localformer.provenance.software import software
from localformer.runs.decision import Action, StoredRun, decide, make_way
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import logging_to
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import refuse_other_scores
from localformer.training.agreement import check_same_settings, check_same_start
from localformer.training.context import StopFlag, job_context
from localformer.training.meeting import Meeting, meeting
from localformer.training.placement import is_first_process

if TYPE_CHECKING:
    from localformer.classification.scoring import ClassifierScoring
    from localformer.segmentation.evaluation import SegmenterScoring
    from localformer.training.ranks import Ranks
    from localformer.weights.saved import SavedModel

    Scoring = ClassifierScoring | SegmenterScoring

log = logging.getLogger(__name__)


def evaluate(config: EvaluationConfig) -> None:
    """Run an evaluation, with every check before the first image is scored. Each node calls this once."""
    with meeting() as others:
        check_same_settings(others, config)
        _evaluate(config, others)


def _evaluate(config: EvaluationConfig, others: Meeting) -> None:
    folder = RunFolder(run_path(config))
    with logging_to(is_main_rank=is_first_process()):
        if decide(stored := StoredRun(config, folder)).action is Action.REDO:
            make_way(stored, is_first_process())
    with job_context(config, folder, stored.snapshot) as stop:
        from localformer.training.processes import launch
        from localformer.weights.rebuilding import open_weights

        saved = open_weights(config.checkpoint, config.other_order)
        if "chosen_on" in saved.scores:
            log.info(
                f"These are the weights of {saved.source}, which were chosen on their run's validation images."
            )
        scoring = _scoring(config, saved)
        trained_on = saved.trained_on.recovered(config.dataset.root, config.score_training_images)
        images = scoring.open_images(saved)
        is_scored, counts = trained_on.to_score(images, config.score_training_images)
        scored: Any = images.select(is_scored)  # of the kind that `scoring` opened
        weights = saved.digest() + "".join(saved.changed_orders.values())  # another order makes another model
        data = {"val": len(scored), **scoring.digests(scored), "weights": weights, **counts}
        if others.size > 1:
            check_same_start(others, config, data, folder)
        del saved  # each rank loads its own copy
        launch(partial(_evaluate_on_rank, scoring, scored, data), config, folder, config.devices, stop)


def _scoring(config: EvaluationConfig, saved: "SavedModel") -> "Scoring":
    if saved.task == "segmentation":
        from localformer.segmentation.evaluation import SegmenterScoring

        return SegmenterScoring(config, saved)
    from localformer.classification.scoring import ClassifierScoring

    return ClassifierScoring(config, saved)


def _evaluate_on_rank(
    scoring: "Scoring",
    images: Any,
    data: Json,
    config: EvaluationConfig,
    folder: RunFolder,
    ranks: "Ranks",
    stop: StopFlag,
) -> None:
    """`data` holds the counts and digests that identify the images and the weights."""
    from localformer.data.trained_on import log_note
    from localformer.training.precision import Precision
    from localformer.weights.rebuilding import read_saved

    if earlier := folder.read_result():
        refuse_other_scores(folder, earlier.facts, data)
    scoring.prepare(read_saved(config.checkpoint), folder, data)
    precision = Precision(config.precision, ranks.device, "fp32" if ranks.device.type == "cpu" else None)
    if lacking := scoring.shortfall(images):
        log.warning(f"Warning: {lacking} The result is marked as incomplete.")
    ranks.barrier()  # all ranks have read the folder before the main rank writes to it
    if ranks.is_main_rank:
        folder.begin(config)
    scoring.score(images, ranks, precision, stop)
    if ranks.is_main_rank:
        details = scoring.report(images) | {"hardware": ranks.hardware(), **software()}
        if lacking:
            details["incomplete"] = lacking
        facts = replace(Facts.of(config, data), precision=precision.name)
        folder.write_result(RunRecord(config, facts, details=details))
        log_note(data)
        log.info(f"Done: {scoring.main_file}")
