"""The record of a run, and the one answer to "is this the same run?".

A record holds settings and facts: the data, weights and code that the run used. To add a fact, declare it in `Facts`
and gather it in `Facts.of`. It is then stored, read, and compared by every command.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from localformer.config.identity import PATH_SETTINGS, identity, implied, is_public, scoring_settings
from localformer.config.schema import (
    ClassificationConfig,
    EvaluationConfig,
    JobConfig,
    RunConfig,
    from_settings,
)
from localformer.config.sizes import shortfall
from localformer.errors import RunFailure
from localformer.files import Json
from localformer.provenance.order_digests import Orders
from localformer.provenance.source import Code
from localformer.provenance.versions import Change, OtherCode, Version, other_code
from localformer.provenance.weights import weights_digest
from localformer.runs.chance import Chance
from localformer.runs.formats import FORMAT_VERSION
from localformer.text import read_skip_lines


class Kind(Enum):
    """What a difference is about. Callers decide which kinds matter to them."""

    SETTING = "settings"
    SCORING = "settings for scoring"
    DATA = "data"
    SKIPPED = "skipped images"
    SCORED_IMAGES = "validation images"
    WEIGHTS = "weights to start from or to score"
    CODE = "code"
    ORDER = "orders under the same name"
    MICRO_BATCH = "images in a micro-batch"
    PRECISION = "precision"
    RULES = "rules of training"


class Difference(NamedTuple):
    kind: Kind
    key: str
    there: object
    here: object

    def __str__(self) -> str:
        return f"{self.key}: {self.there} there, {self.here} here"


class Outdated(NamedTuple):
    """Why a stored result is not what its settings would give today."""

    mark: str  # for a table's cell
    note: str


def _fact(kind: Kind) -> Any:
    return field(default=None, metadata={"kind": kind})


@dataclass(frozen=True)
class Facts:
    """What a run used. Each field is stored under its name. None means unknown, and never counts as a difference."""

    data: Json | None = None  # the counts and digests of the images, which are compared one by one
    skip_list: list[str] | None = _fact(Kind.SKIPPED)  # known without opening the data, unlike data.skipped
    init_digest: str | None = _fact(Kind.WEIGHTS)  # of the weights of `init`, or of those that are scored
    continued_digest: str | None = _fact(Kind.WEIGHTS)  # of the weights of `continue_from`
    code: Code | None = None  # that the run began with. `RunRecord.other_code` compares it
    orders: Orders | None = None  # that the run read. Those that both runs read are compared one by one
    precision: str | None = _fact(Kind.PRECISION)  # what "auto" resolved to
    # The batch sizes from which batch norm took statistics.
    norm_batches: list[int] | None = _fact(Kind.MICRO_BATCH)
    has_extra_losses: bool | None = None  # which may compare the images of a micro-batch
    # Where a fix has changed what these settings train: the earlier or the later rule that this run followed.
    rules: list[str] | None = _fact(Kind.RULES)

    @classmethod
    def of(cls, config: JobConfig, data: Json | None = None, hash_public_weights: bool = True) -> Self:
        """Collect the facts that follow from the given arguments."""
        found: Json = {"data": data}
        if isinstance(config, RunConfig):
            if config.init and (hash_public_weights or not is_public(config.init)):
                found["init_digest"] = weights_digest(config.init)
            found["continued_digest"] = config.continue_from and weights_digest(config.continue_from)
        if isinstance(config, EvaluationConfig) and not is_public(config.checkpoint):
            found["init_digest"] = weights_digest(config.checkpoint)
        if isinstance(config, ClassificationConfig):
            lines = read_skip_lines(config.dataset.skip, config.dataset.root) if config.dataset.skip else []
            found["skip_list"] = sorted({"/".join(Path(line).parts[-2:]) for line in lines})  # CLASS/FILE
        return cls(**found)

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        return cls(**{each.name: content.get(each.name) for each in fields(cls)})

    def resumed_from(self, stored: "Facts") -> Self:
        """Add the facts that only `stored` knows, since the weights that the run started from may be gone by now."""
        return replace(
            self,
            init_digest=stored.init_digest,
            continued_digest=self.continued_digest or stored.continued_digest,
            orders=stored.orders,
            norm_batches=stored.norm_batches,
            rules=sorted({*(stored.rules or ()), *(self.rules or ())}),
        )

    def differences(self, other: "Facts", *kinds: Kind) -> list[Difference]:
        found = list(_data_differences(self.data, other.data)) if self.data and other.data else []
        for key, order in (self.orders or {}).items():
            if (others := (other.orders or {}).get(key, order)) != order:
                found.append(Difference(Kind.ORDER, "order", order, others))
        for each in fields(self):
            there, here = getattr(self, each.name), getattr(other, each.name)
            if each.metadata and None not in (there, here) and there != here:
                found.append(Difference(each.metadata["kind"], each.name, there, here))
        return [each for each in found if not kinds or each.kind in kinds]


def _data_differences(there: Json, here: Json) -> Iterator[Difference]:
    there, here = ({"skipped": [], **data} for data in (there, here))
    of_scoring = ("scored", "training_images_left_out", "training_images_scored", "training_images_unknown")
    kinds = {"skipped": Kind.SKIPPED, "weights": Kind.WEIGHTS} | dict.fromkeys(of_scoring, Kind.SCORED_IMAGES)
    changed = [key for key in there if key in here and there[key] != here[key]]
    for key in changed:
        # These two leave out the skipped files, which may be gone.
        if key not in ("content", "files") or "skipped" not in changed:
            yield Difference(kinds.get(key, Kind.DATA), f"data.{key}", there[key], here[key])
    # Without a digest of the validation images alone, only the same data shows that they are the same.
    unlike = [key for key in changed if key != "weights"]
    if unlike and not ("scored" in there and "scored" in here):
        yield Difference(Kind.SCORED_IMAGES, f"data.{unlike[0]}", there[unlike[0]], here[unlike[0]])


@dataclass(frozen=True)
class RunRecord:
    """The record of a training run or an evaluation, either stored or requested by a command."""

    config: JobConfig
    facts: Facts = field(default_factory=Facts)
    first_format: int = FORMAT_VERSION  # the format in which the run began
    is_finished: bool = False
    # The rest of a result: scores, hardware and versions.
    details: Json = field(default_factory=dict)
    harmless: Sequence[Change] = ()  # the code changes declared harmless in the run's folder
    folder: Path | None = None  # where a stored run lies
    outdated: Outdated | None = None  # only where `Today.marked` has looked

    @classmethod
    def read(cls, content: Mapping[str, Any], path: Path, fix: str, is_result: bool = False) -> Self:
        """`content` is that of the file `path`, in today's format. `fix` is the advice if it is not whole."""
        try:
            config, facts = from_settings(content["config"]), Facts.read(content)
            own = {"config", "format_version", "first_format", *vars(facts)}
            details = {key: value for key, value in content.items() if is_result and key not in own}
            record = cls(config, facts, content["first_format"], is_result, details)
            record.identity  # noqa: B018  (it fails on settings of the wrong form)
            if is_result:
                record._check_result()
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise RunFailure(f"{path} is damaged ({type(error).__name__}: {error}). {fix}") from error
        return record

    def _check_result(self) -> None:
        if not (self.facts.data and self.details["hardware"].keys() >= {"cpu", "cores", "gpu", "ranks"}):
            raise ValueError("it does not say on which data and hardware it ran")
        for scores in [self.details] if isinstance(self.config, RunConfig) else self.details["cells"]:
            key = "miou" if "miou" in scores else self.score_key  # an evaluation may be of either task
            if not (math.isfinite(scores[key]) and scores["num_images"] > 0):
                raise ValueError(f"its {key} is {scores[key]}")

    def content(self) -> Json:
        """The record as a dict to store, which `read` takes back."""
        formats = {"format_version": FORMAT_VERSION, "first_format": self.first_format}
        return {**formats, **self.details, "config": asdict(self.config), **asdict(self.facts)}

    @property
    def training(self) -> RunConfig:
        """`config`, where the record is known to be that of a training run."""
        assert isinstance(self.config, RunConfig)
        return self.config

    def source(self, key: str) -> Path:
        """The path in one of the `RUN_SETTINGS`. It is empty if the job does not set it."""
        return Path(getattr(self.config, key, None) or "")

    @property
    def score_key(self) -> str:
        return "miou" if self.config.task == "segmentation" else "top1"

    @property
    def score(self) -> float:
        return float(self.details[self.score_key])

    @property
    def collapse(self) -> str | None:
        """A description of the collapse, if the run lost what it had learned. No mean includes such a run."""
        return self.details.get("collapse")

    @property
    def chance(self) -> Chance:
        """A finished training run's chance level. If the result did not record one, this is a lower bound."""
        classes = (self.facts.data or {}).get("classes", math.inf)
        least = 100 / classes if self.score_key == "top1" else 0
        return Chance(self.details.get("chance", least), self.details["num_images"])

    @property
    def is_near_chance(self) -> bool:
        """Always False for an evaluation, whose low score is a finding about a model that did learn."""
        return isinstance(self.config, RunConfig) and self.chance.is_near(self.score)

    @property
    def is_held_out(self) -> bool:
        """Whether it is scored on a part of the training set, and has not seen the real validation set."""
        return bool(getattr(self.config.dataset, "holdout", 0))

    @property
    def shortfall(self) -> str | None:
        """A warning if a known dataset was incomplete. An evaluation stores it, as its settings may name no dataset."""
        if isinstance(self.config, RunConfig) and self.facts.data:
            return shortfall(self.config.dataset, self.facts.data)
        return self.details.get("incomplete")

    @cached_property
    def identity(self) -> Json:
        return identity(self.config)

    @cached_property
    def scoring(self) -> Json:
        return scoring_settings(self.config)

    def differences(self, other: "RunRecord", *kinds: Kind) -> list[Difference]:
        """What differs in `other`: of these kinds, or of any."""
        found = [*self._setting_differences(other), *self.facts.differences(other.facts)]
        sizes = self._micro_batch_sizes(other)
        if sizes and sizes[0] != sizes[1]:
            found.append(Difference(Kind.MICRO_BATCH, "images in a micro-batch", *sizes))
        if (not kinds or Kind.CODE in kinds) and (code := self.other_code(other)):
            found.append(Difference(Kind.CODE, "code", code.there.digest, code.here.digest))
        return [each for each in found if not kinds or each.kind in kinds]

    def other_code(self, other: "RunRecord", shared_only: bool = False) -> OtherCode | None:
        return other_code(self.version, other.version, shared_only)

    @cached_property
    def version(self) -> Version | None:
        return Version(self.facts.code, self.folder, self.harmless) if self.facts.code else None

    @property
    def began(self) -> str:
        """When the run began, as text that sorts. It is empty before format 5, so those runs count as the oldest."""
        return str(self.details.get("began", ""))

    @cached_property
    def signature(self) -> str:
        """Runs with the same settings and signature are interchangeable in any comparison with another run."""
        run = self.without_seed() if isinstance(self.config, RunConfig) else self
        train = getattr(self.config, "train", None)
        how = train and (train.precision, train.devices, train.micro_batch_size)
        return repr((run.facts, self.harmless, self.details.get("hardware", {}).get("ranks"), how))

    def _setting_differences(self, other: "RunRecord") -> Iterator[Difference]:
        for kind, settings in ((Kind.SETTING, attrgetter("identity")), (Kind.SCORING, attrgetter("scoring"))):
            ours, theirs = settings(self), settings(other)
            for key in sorted({*ours, *theirs}):
                if ours.get(key) != theirs.get(key) and not self._has_moved(key, other):
                    there = ours.get(key, implied(self.config, key))
                    here = theirs.get(key, implied(other.config, key))
                    yield Difference(kind, key, there, here)

    def _has_moved(self, key: str, other: "RunRecord") -> bool:
        """Whether a path changed only because a folder above it was renamed. The facts cover its content."""
        if key not in PATH_SETTINGS or not (key in self.identity and key in other.identity):
            return False
        old, new = (Path(attrgetter(key)(record.config)) for record in (self, other))
        named_by = 2 if old.suffix == ".pt" else 1
        return old.is_absolute() and not old.exists() and old.parts[-named_by:] == new.parts[-named_by:]

    def _micro_batch_sizes(self, other: "RunRecord") -> tuple[int, int] | None:
        """The images in one micro-batch of each, where that matters: to mixup, batch norm and extra losses."""
        if not (
            isinstance(self.config, ClassificationConfig) and isinstance(other.config, ClassificationConfig)
        ):
            return None
        augment, facts = self.config.augment, self.facts
        if not (augment.mixup or augment.cutmix or facts.norm_batches or facts.has_extra_losses):
            return None
        ours, devices = self.details.get("hardware", {}).get("ranks", 1), other.config.train.devices
        asked = ours if devices in (None, self.config.train.devices) else devices
        theirs = other.details.get("hardware", {}).get("ranks", asked)
        return self._micro_batch_size(self.config, ours), self._micro_batch_size(other.config, theirs)

    def _micro_batch_size(self, config: RunConfig, ranks: int) -> int:
        images = self.facts.data["train"] if self.facts.data else math.inf
        share = math.ceil(min(config.train.batch_size, images) / ranks)
        return math.ceil(share / math.ceil(share / config.train.micro_batch_size))

    def pooling_differences(self, other: "RunRecord") -> list[Difference]:
        """What keeps two seeds of an experiment from being averaged: any fact in which they differ.

        The caller has matched their settings. A rescue (see `find_rescue`) may change the precision; its table says so.
        """
        kinds = set(Kind) - {Kind.SETTING, Kind.SCORING}
        if not isinstance(self.config, RunConfig):  # each seed's evaluation has that seed's weights
            return self.differences(other, *kinds - {Kind.WEIGHTS})
        if self.config.train.precision != other.training.train.precision:
            kinds.remove(Kind.PRECISION)
        return self.without_seed().differences(other.without_seed(), *kinds)

    def without_seed(self) -> "RunRecord":
        """The record without its seed, also in the path of an `init` or `continue_from` run of the same seed."""
        config, facts, own = replace(self.training, seed=0), self.facts, f"-seed{self.training.seed}/"
        for key, digest in (("init", "init_digest"), ("continue_from", "continued_digest")):
            if own in (source := getattr(config, key) or ""):
                setattr(config, key, source.replace(own, "-seedN/"))
                facts = replace(facts, **{digest: None})
        return replace(self, config=config, facts=facts)


def distinct(seeds: Iterable[RunRecord]) -> list[RunRecord]:
    """One run for each signature. Comparing these takes the place of comparing every pair of many seeds."""
    return list({each.signature: each for each in seeds}.values())
