"""The cells that summarise seeds, and the notes that say how to read them. Tables and comparisons share them."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.identity import OWN_DATA
from localformer.config.schema import RunConfig
from localformer.intervals import paired_difference
from localformer.runs.changes import OtherCode, ways_on
from localformer.runs.record import Kind, RunRecord
from localformer.runs.sheet import Cell

NOT_RUN = "not run"
OTHER_IMAGES = "scored on different images"
OTHER_CODE = "made with other code"
HOW_TO_READ = (
    "Scores are in percent. A cell is the mean ± standard deviation over n seeds, and a difference has its "
    "95% interval, paired by seed."
)


class Scored(NamedTuple):
    value: float
    record: RunRecord  # of the run or the evaluation that gave the value


def mean_cell(by_seed: Mapping[int, Scored]) -> Cell | str:
    if not (values := [each.value for each in by_seed.values()]):
        return NOT_RUN
    if not _on_same_images(by_seed.values()):
        return OTHER_IMAGES
    mean, count = statistics.fmean(values), len(values)
    if count == 1:
        return Cell(f"{mean:.2f} (n=1)", mean, n=1)
    spread = statistics.stdev(values)
    return Cell(f"{mean:.2f} ± {spread:.2f} (n={count})", mean, spread, n=count)


def difference_cell(first: Mapping[int, Scored], second: Mapping[int, Scored]) -> Cell | str:
    """`first` minus `second`, over the seeds that both have."""
    if not (first and second):
        return NOT_RUN
    if not _on_same_images([*first.values(), *second.values()]):
        return OTHER_IMAGES
    if any(code_between(first, second)):
        return OTHER_CODE
    if not (seeds := sorted(first.keys() & second.keys())):
        return "no seed in common"
    mean, low, high, count = paired_difference(*([side[s].value for s in seeds] for side in (first, second)))
    interval = "" if low is None else f" [{low:+z.2f}, {high:+z.2f}]"
    return Cell(f"{mean:+z.2f}{interval} (n={count})", mean, None, low, high, count)


def code_between(first: Mapping[int, Scored], second: Mapping[int, Scored]) -> Iterator[OtherCode]:
    for ours, theirs in product(first.values(), second.values()):
        if found := ours.record.other_code(theirs.record, shared_only=True):
            yield found


def other_code_notes(found: Iterable[OtherCode], runs: Path) -> list[str]:
    if not (found := list(found)):
        return []
    return [f"Runs of other code are not pooled or subtracted. {ways_on(found, runs)}"]


def _on_same_images(scores: Iterable[Scored]) -> bool:
    return not any(
        first.record.facts.differences(second.record.facts, Kind.SCORED_IMAGES)
        for first, second in combinations(scores, 2)
    )


def scored_images(results: Iterable[RunRecord]) -> str:
    """In words, for a table's caption."""
    return " and ".join(dict.fromkeys(map(_scored_images, results)))


def _scored_images(result: RunRecord) -> str:
    dataset, scores = result.config.dataset, result.details.get("cells", [result.details])[0]
    name = Path(dataset.root).name if dataset.name in (*OWN_DATA, None) and dataset.root else dataset.name
    if result.is_held_out:
        return f"{scores['num_images']:,} held-out training images of {name}"
    split = "test" if str(dataset.name).startswith(("cifar", "digits")) else "validation"
    return f"{scores['num_images']:,} {split} images of {name}"


def training_images_note(data: Mapping[str, Any]) -> str | None:
    """What a score did about the model's training images. `data` is the summary in its result."""
    if count := data.get("training_images_left_out"):
        return f"Left out of the score: {count:,} image(s) that the model was trained on, or copies of them."
    if count := data.get("training_images_scored"):
        included = "an unknown number of images" if count == "unknown" else f"{count:,} image(s)"
        return f"Not a held-out score: it includes {included} that the model was trained on."
    return None


def shortfalls(results: Iterable[RunRecord]) -> list[str]:
    """For the caution above a table."""
    cautions = set()
    for result in results:
        cautions.add(result.shortfall)
        if (data := result.facts.data) and data.get("training_images_scored"):
            cautions.add(training_images_note(data))
    return sorted(filter(None, cautions))


def seeds_and_hardware(results: Sequence[RunRecord]) -> Iterator[str]:
    if trained := [result for result in results if isinstance(result.config, RunConfig)]:
        seeds = sorted({result.config.seed for result in trained})
        machines = {_machine(result.details["hardware"]) for result in trained}
        yield f"{len(trained)} run(s) with seeds {', '.join(map(str, seeds))}, on {'; '.join(sorted(machines))}."


def _machine(used: Mapping[str, Any]) -> str:
    if used["gpu"]:
        return f"{used['ranks']} x {used['gpu']}"
    return f"{used['cores']} {'core' if used['cores'] == 1 else 'cores'} of {used['cpu']}"
