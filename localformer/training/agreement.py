"""Do the processes of a job train one run? Each compares the facts that a run records with the first process's."""

from dataclasses import replace
from pathlib import Path

from localformer.config.identity import PATH_SETTINGS, role
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError, first_few
from localformer.files import Json
from localformer.provenance.source import Snapshot
from localformer.provenance.weights import read_description, weights_digest
from localformer.runs.folder import RunFolder
from localformer.runs.formats import read_stored
from localformer.runs.record import Facts, Kind, RunRecord
from localformer.training.meeting import Meeting

# These change no result, but all ranks must take part in the same collectives. So the first process's values count.
IN_STEP = (
    "compile",
    "activation_checkpointing",
    "checkpoint_every",
    "keep_checkpoints",
    "eval_every",
    "log_every",
)
SAME_COMMAND = (
    "All the processes of one torchrun or srun train one run. Give them the same settings, data, weights and code. "
    "Start separate runs with srun --ntasks=1 each, or with -m launcher=slurm."
)
SAME_FOLDER = "All nodes must see the same run folder. Set runs_dir to a file system that they share."


def check_same(others: Meeting, fact: str, value: object, advice: str) -> None:
    (first, there), (own, here) = others.exchange(fact, value)
    if there != here:
        raise UserError(f"The nodes differ in {fact}: {there} on {first}, and {here} on {own}. {advice}")
    others.wait_for_all(f"{fact} checked")


def check_same_settings(others: Meeting, config: JobConfig) -> None:
    """This comes before any work. It also gives `config` the first process's values of `IN_STEP`."""
    if others.size == 1:
        return
    first = _compare(others, "settings", RunRecord(config)).config
    if isinstance(config, RunConfig) and isinstance(first, RunConfig):
        config.train = replace(config.train, **{key: getattr(first.train, key) for key in IN_STEP})
    cells = {key: value for key, value in vars(config).items() if role(config.task, key) == "cells"}
    check_same(others, "what they score", cells, SAME_COMMAND)


def check_same_start(others: Meeting, config: JobConfig, data: Json, folder: RunFolder) -> None:
    """Compare the data, the code, the initial weights, and what the run's folder holds so far."""
    facts = Facts.of(config, data, hash_public_weights=False)  # those may not be downloaded yet
    _compare(others, "inputs", RunRecord(config, replace(facts, code=Snapshot().running(config).code)))
    check_same(others, "what the run's folder holds", _progress(folder), SAME_FOLDER)


def _progress(folder: RunFolder) -> str:
    if folder.checkpoint.exists():
        step = read_description(folder.checkpoint).get("step")
        return f"step {step} with the weights {weights_digest(str(folder.checkpoint))}"
    scored = read_stored(folder.cells, "Delete it.")
    return f"{len(scored.get('cells', ()))} score(s)" if scored else "nothing"


def _compare(others: Meeting, topic: str, record: RunRecord) -> RunRecord:
    """Returns the first process's record."""
    (name, content), (own, _) = others.exchange(topic, record.content())
    first = RunRecord.read(content, Path(name), "Install the same release on every node.")
    refuse_differences(first, record, name, own)
    others.wait_for_all(f"{topic} checked")
    return first


def refuse_differences(first: RunRecord, other: RunRecord, first_name: str, other_name: str) -> None:
    found = [
        each
        for each in first.differences(other)
        if each.kind is not Kind.SETTING or each.key not in PATH_SETTINGS or None in (each.there, each.here)
    ]
    if not found:
        return
    kinds = ", ".join(dict.fromkeys(each.kind.value for each in found))
    lines = [f"{each.key}: {each.there} on {first_name}, {each.here} on {other_name}" for each in found]
    if code := first.other_code(other):
        lines.append(f"the code differs in {code}")
    listed = first_few(lines, 12, "\n  ")
    raise UserError(f"The nodes differ in their {kinds}:\n  {listed}\n{SAME_COMMAND}")
