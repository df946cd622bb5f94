"""The project's own results, kept in git without their weights. They stand in until a user has run the same."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from localformer.config.schema import JobConfig, RunConfig, from_settings
from localformer.runs.finding import find_run, run_folders
from localformer.runs.folder import RunFolder
from localformer.runs.record import RunRecord
from localformer.runs.reuse import matching_result

RECORDS = Path(__file__).parents[2] / "results" / "records"  # laid out like a folder of runs
RECIPES = RECORDS.with_name("recipes")  # the runs that chose and confirmed the recipes. No table shows them


def read_record(config: JobConfig) -> RunRecord | None:
    return matching_result(config, RunFolder(record_folder(config)))


def recorded_trainings() -> list[RunRecord]:
    results = (folder.read_result() for root in (RECORDS, RECIPES) for folder in run_folders(root))
    return [result for result in results if result and isinstance(result.config, RunConfig)]


def record_folder(config: JobConfig) -> Path:
    if config.run_dir is None:
        return find_run(config, RECORDS)
    return RECORDS / Path(config.run_dir).relative_to(config.runs_dir)


def portable(result: RunRecord) -> RunRecord:
    """With its paths counted from `data` and `runs`, so that it says nothing of the machine's folders."""
    homes = {result.config.runs_dir: "runs", result.config.data_dir: "data"}

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        for home, name in homes.items():
            if isinstance(value, str) and Path(value).is_relative_to(home):
                return str(name / Path(value).relative_to(home))
        return value

    return replace(result, config=from_settings(moved(asdict(result.config)) | {"command": ""}))
