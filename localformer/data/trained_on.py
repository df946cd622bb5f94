"""The images that a model was trained on, and keeping them out of its scores."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationData, DatasetConfig, RunConfig, SegmentationData
from localformer.data.datasets import open_dataset
from localformer.data.imagenet import IMAGENETS
from localformer.data.images import SIZED_IN_FULL, FileImages, Images, Splits, short_digest
from localformer.data.pairs import FilePairs, Pairs, PairSplits, open_pairs, read_held_out_pairs
from localformer.data.selection import content_digests
from localformer.errors import UserError
from localformer.files import Json
from localformer.runs.metrics import training_images_note
from localformer.runs.record import Facts, Kind

log = logging.getLogger(__name__)
ENOUGH = 10  # images that are left to score. Of a small set, a tenth is enough
ON_PURPOSE = "add score_training_images=true, which labels the score"
FILE_BENCHMARKS = (*IMAGENETS, "cifar10_folder", "ade20k")  # the published datasets whose images are files
# Datasets that share their training images, each with the name that stands for all of them.
SAME_IMAGES = {"imagenet100": "imagenet", "cifar10_folder": "cifar10"}
# The settings that say which images of a published dataset train.
CHOOSING = ("name", "holdout", "subset_classes")
Data = Splits | PairSplits  # the training and validation images of either task


@dataclass(frozen=True)
class TrainedOn:
    """The images that a run trained on, with those of the weights that it started from."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the user's own images
    # Runs from before digests were kept. Each has the settings `dataset` and the summary `data`.
    unrecorded: list[Json] = field(default_factory=list)
    # Published and built-in datasets, whose settings say which images trained. Each has `dataset` and `runs_dir`.
    benchmarks: list[Json] = field(default_factory=list)
    is_unknown: bool = False  # there may be more, as behind public weights

    def with_benchmark(self, config: Json) -> "TrainedOn":
        """Add the dataset of the run with the settings `config`, if it is published or built in."""
        if (dataset := config["dataset"])["name"] in OWN_DATA:
            return self
        own = {
            "dataset": dataset | {"skip": None} if "skip" in dataset else dataset,
            "runs_dir": config.get("runs_dir", "runs"),
        }
        return self if own in self.benchmarks else replace(self, benchmarks=[*self.benchmarks, own])

    def to_export(self) -> Json:
        """What `from_export` reads. It has no paths, so it names a benchmark without saying where that lies."""
        found = self.recovered(None, on_purpose=True)
        return {
            "trained_on": found.digests.astype("<i8").tobytes().hex(),
            "trained_on_benchmarks": [_choice(run["dataset"]) for run in found.benchmarks],
            "trained_on_unknown": found.is_unknown or bool(found.unrecorded),
        }

    @classmethod
    def from_export(cls, content: Json) -> "TrainedOn":
        """`content` is empty for public weights, and for an export of an earlier release."""
        digests = np.frombuffer(bytes.fromhex(content.get("trained_on", "")), "<i8").astype(np.int64)
        benchmarks = [{"dataset": _choice(each)} for each in content.get("trained_on_benchmarks", [])]
        # Up to format 6 an export named no benchmark, so one that lists nothing was trained on unknown images.
        is_unknown = content.get("trained_on_unknown", True) or not (len(digests) or benchmarks)
        return cls(digests, benchmarks=benchmarks, is_unknown=is_unknown)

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

    def to_score(
        self, images: Images | Pairs, on_purpose: bool, run: RunConfig | None = None
    ) -> tuple[np.ndarray, Json]:
        """Which of `images` are scored, as bool [N], and what the result records of that.

        `run` is the training run whose validation images they are, if there is one.
        """
        is_trained, is_unknown = np.zeros(len(images), bool), False
        if isinstance(images, FileImages | FilePairs):
            of_files = [each for each in self.benchmarks if each["dataset"]["name"] in FILE_BENCHMARKS]
            # Images without digests are a benchmark's validation split, which is scored as it was published.
            others = [] if images.digests is None else [_benchmark_digests(each, images) for each in of_files]
            known = np.concatenate([self.digests, *(each for each in others if each is not None)])
            is_unknown = self.is_unknown or any(each is None for each in others)
            if len(known):
                is_trained = np.isin(content_digests(images), known)
        if run and run.dataset.holdout and run.dataset.name not in OWN_DATA:
            is_unknown |= self.is_unknown
            for earlier in self.benchmarks:
                is_trained |= _trained_by(earlier["dataset"], images, run)
        unknown = {"training_images_unknown": True} if is_unknown else {}
        count = int(is_trained.sum())
        if on_purpose:
            scored = {"training_images_scored": "unknown" if self.unrecorded else count}
            return np.ones(len(images), bool), scored | unknown
        if len(images) - count < min(ENOUGH, len(images) / ENOUGH):
            raise UserError(
                f"{count:,} of the {len(images):,} images to score are training images of this model or of a run "
                f"that it started from, or copies of them. Too few are left. Give other images, give that run the same "
                f"dataset.holdout, or {ON_PURPOSE}."
            )
        return ~is_trained, ({"training_images_left_out": count} if count else {}) | unknown


def _choice(dataset: Json) -> Json:
    return {key: dataset[key] for key in CHOOSING if dataset.get(key)}


def _training_images(dataset: DatasetConfig, runs_dir: str) -> Images | Pairs:
    if isinstance(dataset, SegmentationData):
        return read_held_out_pairs(dataset)[0]
    assert isinstance(dataset, ClassificationData)
    return open_dataset(dataset, runs_dir).train


def _trained_by(earlier: Json, held_out: Images | Pairs, run: RunConfig) -> np.ndarray:
    """bool [N]: which of the images that `run` holds out of a published training set a run on `earlier` trained on."""
    own, names = run.dataset, (earlier["name"], run.dataset.name)
    if len({SAME_IMAGES.get(name, name) for name in names}) > 1 or _choice(earlier) == _choice(vars(own)):
        return np.zeros(len(held_out), bool)
    # One copy of CIFAR-10 has other bytes and another order than the other, so any image may have been trained on.
    if names[0] != names[1] and names[0] not in IMAGENETS:
        return np.ones(len(held_out), bool)
    everything: Json = {"holdout": 0.0}
    everything |= {"subset_classes": [], "skip": None} if isinstance(own, ClassificationData) else {}
    try:
        trained = _training_images(replace(own, **everything | _choice(earlier)), run.runs_dir)
    except UserError:  # this copy lacks classes that the earlier run had
        return np.ones(len(held_out), bool)
    if isinstance(trained, FileImages) and isinstance(held_out, FileImages):
        return np.isin(held_out.names, trained.names)  # reading all of ImageNet would take an hour
    return np.isin(content_digests(held_out), content_digests(trained))


def _benchmark_digests(run: Json, scored: FileImages | FilePairs) -> np.ndarray | None:
    """The digests of a benchmark's training images. None if they are no longer where the run read them."""
    if "runs_dir" not in run:  # it comes from an export
        return None
    kind = SegmentationData if run["dataset"]["name"] == "ade20k" else ClassificationData
    try:
        train = _training_images(kind(**run["dataset"]), run["runs_dir"])
    except UserError:
        return None
    if len(train) > SIZED_IN_FULL:  # of ImageNet, only the files that are named like a scored one are read
        names = {Path(scored.name(index)).name for index in range(len(scored))}
        train = train.select(np.array([train.name(i).rpartition("/")[2] in names for i in range(len(train))]))
    return content_digests(train)


def for_training(data: Data, before: TrainedOn, run: RunConfig) -> tuple[TrainedOn, np.ndarray, Json]:
    """What a run will have trained on, which validation images it scores, and the summary of its data.

    The summary's counts include the images that are left out, since those depend on more than the data.
    """
    summary = data.summary()
    trained_on = before.with_images(data, summary)
    is_scored, counts = trained_on.to_score(data.val, run.score_training_images, run)
    if not is_scored.all():
        summary["scored"] = short_digest(summary["scored"].encode(), is_scored.tobytes())
    log_note(counts)
    return trained_on, is_scored, summary | counts


def log_note(data: Json) -> None:
    if note := training_images_note(data):
        log.info(note)


def _is_same_data(stored: Json, found: Json) -> bool:
    return not Facts(stored).differences(Facts(found), Kind.DATA)
