"""`make doctor` and `localformer-doctor`."""

import argparse
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from localformer.cli.overrides import key_of
from localformer.cli.settings import compose, slurm_request
from localformer.config.checks import serves
from localformer.config.schema import RunConfig
from localformer.config.site import minutes
from localformer.errors import check_choice, reporting_errors, require
from localformer.launch.doctor import clean_up, examine, keep_speed, prepare, read_report
from localformer.launch.findings import FAILURE, GLOO_INTERFACE, GPU_BINDING, Finding, as_text, would_fail
from localformer.launch.jobs import Job, QueueError, Submission, queued
from localformer.launch.slurm import submit
from localformer.provenance.source import Snapshot
from localformer.runs.folder import RunFolder

JOB_MINUTES = 30  # enough to list or index ImageNet on a slow file system


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Rehearse a training run, and say what would go wrong and how long it would take.",
        epilog="Example: localformer-doctor experiment=localformer_b16 launcher=slurm",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="those of train_cls.py or train_seg.py"
    )
    parser.add_argument("--run", default="", type=str.lower, help="local, or slurm for one short job")
    parser.add_argument("--seconds", type=float, default=20, help="for how long to time training")
    given = parser.parse_intermixed_args()
    with reporting_errors():
        require(0 <= given.seconds <= 3600, "--seconds takes a number from 0 to 3600.")
        words = given.overrides
        if given.run:
            check_choice("RUN", given.run, ("local", "slurm"))
            words = [*words, f"launcher={given.run}"]
        config = prepare(compose(_command(words), words), given.seconds)
        try:
            if config.launcher == "slurm":
                findings = _in_a_job(config, words)
            else:
                examine(config)
                findings = read_report(config)
            findings += keep_speed(config)
        finally:
            clean_up(config)
    print(f"\nlocalformer-doctor {shlex.join(words)}\n\n{as_text(findings)}")
    if would_fail(findings):
        raise SystemExit(1)


def _command(words: list[str]) -> str:
    """train_seg if `dataset=` or `experiment=` names a segmentation config, else train_cls."""
    given = ((key_of(word), word.partition("=")[2]) for word in words)
    chosen = (choice for choice in given if choice[0] in ("dataset", "experiment"))
    return "train_seg" if any(serves("train_seg", *choice) for choice in chosen) else "train_cls"


def _in_a_job(config: RunConfig, words: list[str]) -> list[Finding]:
    if "slurm.time" not in map(key_of, words):
        words = [*words, f"slurm.time={min(minutes(config.slurm.time), JOB_MINUTES)}"]
    folder = RunFolder(Path(str(config.run_dir)))
    try:
        submit(slurm_request(words), [Job(config)], Snapshot(), work=examine)
        print("Waiting for the job. Ctrl-C cancels it.", flush=True)
        _wait(config, folder)
    finally:
        if submission := Submission.read(folder):
            subprocess.run(["scancel", f"--name={submission.name}"], check=False)
    assert submission is not None
    if findings := read_report(config):
        shutil.rmtree(Path(submission.logs).parent, ignore_errors=True)
        return findings
    log = submission.log()
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-15:]) if log else "It wrote no log."
    fix = (
        "Check setup and memory_gb in site.yaml. If it ran out of time, add slurm.time=60. If its ranks hung, there "
        f"are two usual causes.\n{GPU_BINDING}\n{GLOO_INTERFACE}\nLogs: {submission.logs}"
    )
    return [Finding(FAILURE, "job", f"The job ended without a report.\n{ending}", fix)]


def _wait(config: RunConfig, folder: RunFolder) -> None:
    submission, pause = Submission.read(folder), 0.5
    assert submission is not None
    while not read_report(config):
        with suppress(QueueError):
            if not queued([submission]):
                return
        time.sleep(pause)
        pause = min(pause * 1.1, 15)


if __name__ == "__main__":
    main()
