"""What a table says about its runs: their images, their seeds, their hardware and their code."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path

from localformer.config.identity import OWN_DATA
from localformer.config.schema import RunConfig
from localformer.errors import first_few
from localformer.files import Json
from localformer.provenance.versions import accept_command
from localformer.reports.names import readable
from localformer.runs.metrics import training_images_note
from localformer.runs.record import RunRecord

HOW_TO_READ = (
    "Scores are in percent. A cell is the mean ± standard deviation over n seeds, and a difference has its "
    "95% interval, paired by seed."
)


def caption(title: str, results: Sequence[RunRecord], names_model: bool = False) -> str:
    """For a table in a paper: the data, the seeds, and what the interval is."""
    seeds = sorted({each.training.seed for each in results if isinstance(each.config, RunConfig)})
    if not seeds:
        return f"{title}."
    models = {each.config.model.name for each in results if isinstance(each.config, RunConfig)}
    of_model = f" of {readable(models.pop())}" if names_model and len(models) == 1 else ""
    return (
        f"{title}{of_model}, scored in percent on {readable(scored_images(results))}. A score is the mean ± "
        f"standard deviation over n seeds ({first_few(seeds, 12, ', ')}). A difference is paired by seed, with its "
        "95% t interval in brackets."
    )


def dead_run_note(result: RunRecord) -> str:
    return result.collapse or (
        f"It ended at {result.score:.2f}, where chance is {result.chance.score:.2f}, far below the seeds that learned."
    )


def unpooled_note(subject: str, versions: Sequence[Sequence[RunRecord]]) -> str | None:
    """If different code keeps an arm's seeds from being pooled, a note with the command that would pool them."""
    found = [code for first, second in combinations(versions, 2) if (code := first[0].other_code(second[0]))]
    if not found:
        return None
    command = accept_command(run.version for runs in versions for run in runs if run.version)
    return (
        f"{subject}: seeds of other code are not pooled. What differs: {'; '.join(dict.fromkeys(map(str, found)))}. "
        f"again=true trains them anew. Only if the change cannot affect a result, this pools them:\n  {command}"
    )


def scored_images(results: Iterable[RunRecord]) -> str:
    """Describe the scored images, for a table's caption."""
    return " and ".join(dict.fromkeys(map(_scored_images, results)))


def _scored_images(result: RunRecord) -> str:
    dataset, scores = result.config.dataset, result.details.get("cells", [result.details])[0]
    name = Path(dataset.root).name if dataset.name in (*OWN_DATA, None) and dataset.root else dataset.name
    if result.is_held_out:
        return f"{scores['num_images']:,} held-out training images of {name}"
    split = "test" if str(dataset.name).startswith(("cifar", "digits")) else "validation"
    return f"{scores['num_images']:,} {split} images of {name}"


def shortfalls(results: Iterable[RunRecord]) -> list[str]:
    """Warnings about incomplete datasets and scored training images, to print above a table."""
    cautions = set()
    for result in results:
        cautions.add(result.shortfall)
        data = result.facts.data or {}
        if data.get("training_images_scored") or data.get("training_images_unknown"):
            cautions.add(training_images_note(data))
    return sorted(filter(None, cautions))


def seeds_and_hardware(results: Sequence[RunRecord]) -> Iterator[str]:
    if trained := [result for result in results if isinstance(result.config, RunConfig)]:
        seeds = sorted({result.training.seed for result in trained})
        machines = {_machine(result.details["hardware"]) for result in trained}
        yield f"{len(trained)} run(s) with seeds {', '.join(map(str, seeds))}, on {'; '.join(sorted(machines))}."


def _machine(used: Json) -> str:
    if used["gpu"]:
        return f"{used['ranks']} x {used['gpu']}"
    return f"{used['cores']} {'core' if used['cores'] == 1 else 'cores'} of {used['cpu']}"
