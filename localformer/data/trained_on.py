"""The images that a model was trained on, and keeping them out of its scores."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from localformer.config.schema import ClassificationData, SegmentationData
from localformer.data.datasets import open_dataset
from localformer.data.imagenet import IMAGENETS
from localformer.data.images import SIZED_IN_FULL, FileImages, Images, Splits, short_digest
from localformer.data.pairs import FilePairs, Pairs, PairSplits, open_pairs, read_pair_splits
from localformer.data.selection import content_digests
from localformer.errors import UserError
from localformer.files import Json
from localformer.runs.record import Facts, Kind
from localformer.runs.sheet import training_images_note

log = logging.getLogger(__name__)
ENOUGH = 10  # images that are left to score. Of a small set, a tenth is enough
ON_PURPOSE = "add score_training_images=true, which labels the score"
FILE_BENCHMARKS = (*IMAGENETS, "cifar10_folder", "ade20k")  # the published datasets whose images are files
Data = Splits | PairSplits  # the training and validation images of either task


@dataclass(frozen=True)
class TrainedOn:
    """The images that a run trained on, with those of the weights that it started from."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the user's own images
    # Runs from before digests were kept. Each has the settings `dataset` and the summary `data`.
    unrecorded: list[Json] = field(default_factory=list)
    # Published datasets, which are too large to hash at every start. Each has the settings `dataset` and `runs_dir`.
    benchmarks: list[Json] = field(default_factory=list)
    is_unknown: bool = False  # there may be more, as behind public weights

    def with_benchmark(self, config: Json) -> "TrainedOn":
        """Add the dataset of the run with the settings `config`, if it is a benchmark of image files."""
        if (dataset := config["dataset"])["name"] not in FILE_BENCHMARKS:
            return self
        own = {
            "dataset": dataset | {"skip": None} if "skip" in dataset else dataset,
            "runs_dir": config["runs_dir"],
        }
        return self if own in self.benchmarks else replace(self, benchmarks=[*self.benchmarks, own])

    def to_export(self) -> Json:
        """What `from_export` reads. It has no paths, so it cannot say where a benchmark lies."""
        found = self.recovered(None, on_purpose=True)
        is_unknown = found.is_unknown or bool(found.unrecorded or found.benchmarks)
        return {"trained_on": found.digests.astype("<i8").tobytes().hex(), "trained_on_unknown": is_unknown}

    @classmethod
    def from_export(cls, content: Json) -> "TrainedOn":
        """`content` is empty for public weights, and for an export of an earlier release."""
        digests = np.frombuffer(bytes.fromhex(content.get("trained_on", "")), "<i8").astype(np.int64)
        return cls(digests, is_unknown=content.get("trained_on_unknown", True))

    def with_images(self, data: Data, summary: Json) -> "TrainedOn":
        """Add the training images of `data`. A benchmark's images have no digests, and add nothing."""
        if (digests := getattr(data.train, "digests", None)) is None:
            return self
        unrecorded = [run for run in self.unrecorded if not _is_same_data(run["data"], summary)]
        return replace(self, digests=np.union1d(self.digests, digests), unrecorded=unrecorded)

    def recovered(self, other_root: str | None, on_purpose: bool) -> "TrainedOn":
        """Add the images of the unrecorded runs. Their data must be unchanged, in its original root or `other_root`."""
        found = self
        for run in self.unrecorded:
            for root in dict.fromkeys(filter(None, (run["dataset"]["root"], other_root))):
                if run in found.unrecorded:
                    found = found._with_run(run, root)
        if found.unrecorded and not on_purpose:
            raise UserError(
                "These weights come from a run of an earlier release, which did not record its training images, "
                f"and {found.unrecorded[0]['dataset']['root']} no longer holds its data unchanged. So any image "
                f"may be one that it trained on. Restore that folder, or train again. To go on anyway, {ON_PURPOSE}."
            )
        return found

    def _with_run(self, run: Json, root: str) -> "TrainedOn":
        log.info(f"An earlier release recorded no training images, so they are looked for in {root}.")
        settings = run["dataset"] | {"root": root}
        with suppress(UserError):
            data: Data
            if settings["name"] == "folder":
                data = open_dataset(ClassificationData(**settings))
            else:
                data = open_pairs(SegmentationData(**settings))
            if _is_same_data(run["data"], summary := data.summary()):
                return self.with_images(data, summary)
        return self

    def to_score(self, images: Images | Pairs, on_purpose: bool) -> tuple[np.ndarray, Json]:
        """Which of `images` are scored, as bool [N], and what the result records of that."""
        is_trained, is_unknown = np.zeros(len(images), bool), False
        if isinstance(images, FileImages | FilePairs):
            # Images without digests are a benchmark's validation split, which is scored as it was published.
            others = (
                []
                if images.digests is None
                else [_benchmark_digests(each, images) for each in self.benchmarks]
            )
            known = np.concatenate([self.digests, *(each for each in others if each is not None)])
            is_unknown = self.is_unknown or any(each is None for each in others)
            if len(known):
                is_trained = np.isin(
                    content_digests(images) if images.digests is None else images.digests, known
                )
        unknown = {"training_images_unknown": True} if is_unknown else {}
        count = int(is_trained.sum())
        if on_purpose:
            return np.ones(len(images), bool), {
                "training_images_scored": "unknown" if self.unrecorded else count,
                **unknown,
            }
        if len(images) - count < min(ENOUGH, len(images) / ENOUGH):
            raise UserError(
                f"{count:,} of the {len(images):,} images to score are training images of this model or of a run "
                f"that it started from, or copies of them. Too few are left. Give other images, or {ON_PURPOSE}."
            )
        return ~is_trained, ({"training_images_left_out": count} if count else {}) | unknown


def _benchmark_digests(run: Json, scored: FileImages | FilePairs) -> np.ndarray | None:
    """The digests of a benchmark's training images. None if they are no longer where the run read them."""
    train: Any
    try:
        if run["dataset"]["name"] == "ade20k":
            train = read_pair_splits(SegmentationData(**run["dataset"]))[0]
        else:
            train = open_dataset(ClassificationData(**run["dataset"]), run["runs_dir"]).train
    except UserError:
        return None
    if len(train) > SIZED_IN_FULL:  # of ImageNet, only the files that are named like a scored one are read
        names = {Path(scored.name(index)).name for index in range(len(scored))}
        train = train.select(np.array([train.name(i).rpartition("/")[2] in names for i in range(len(train))]))
    return content_digests(train)


def for_training(data: Data, before: TrainedOn, on_purpose: bool) -> tuple[TrainedOn, np.ndarray, Json]:
    """What a run will have trained on, which validation images it scores, and the summary of its data.

    The summary's counts include the images that are left out, since those depend on more than the data.
    """
    summary = data.summary()
    trained_on = before.with_images(data, summary)
    is_scored, counts = trained_on.to_score(data.val, on_purpose)
    if not is_scored.all():
        summary["scored"] = short_digest(summary["scored"].encode(), is_scored.tobytes())
    log_note(counts)
    return trained_on, is_scored, summary | counts


def log_note(data: Json) -> None:
    if note := training_images_note(data):
        log.info(note)


def _is_same_data(stored: Json, found: Json) -> bool:
    return not Facts(stored).differences(Facts(found), Kind.DATA)
