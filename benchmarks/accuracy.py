"""Time to accuracy: whole commands that train `vit_nano` on CIFAR-10, from the start of Python to the test score."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.timing import ratio, spread
from localformer.cli.overrides import quote
from localformer.cli.settings import compose
from localformer.errors import require
from localformer.reports.sheet import NOTHING, Block, Cell
from localformer.runs.folder import RunFolder
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks

REPO = Path(__file__).parents[1]
NANO = ("model=vit_nano", "dataset=cifar10_folder")
# The last commit before Muon, and its best recipe, which scores 74.70 on the test images over three seeds.
ADAMW_COMMIT, ADAMW_EPOCHS, ADAMW_RECIPE = "4e59f97", 30, ("augment.padding=4",)
EPOCHS = 6  # on held-out images, Muon only just reaches that recipe's score in 5
# What our commands do by themselves on a CPU.
TUNED = {
    "TIMM_FUSED_ATTN": "0",
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


def compare_commands(root: Path, rounds: int, epochs: int | None = None) -> Block:
    """`root` has train/ and val/. Each round has a seed of its own. `epochs` shortens every command, for a trial."""
    with tempfile.TemporaryDirectory() as earlier:
        _check_out(ADAMW_COMMIT, Path(earlier))
        muon, adamw = epochs or EPOCHS, epochs or ADAMW_EPOCHS
        contenders: dict[str, Callable[[int], float]] = {
            f"ours, Muon, {muon} epochs": partial(_train, REPO, root, [f"train.epochs={muon}"]),
            f"a timm loop, Muon, {muon} epochs": partial(_timm_loop, root, muon, {}),
            "that loop, with our settings for a CPU": partial(_timm_loop, root, muon, TUNED),
            f"ours at {ADAMW_COMMIT}, AdamW, {adamw} epochs": partial(
                _train, Path(earlier), root, [f"train.epochs={adamw}", *ADAMW_RECIPE]
            ),
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        scores: dict[str, list[float]] = {name: [] for name in contenders}
        for path in root.rglob("*.*"):  # so that the first command, too, finds the images in the page cache
            path.read_bytes()
        for seed in range(rounds):
            for name in list(contenders)[:: -1 if seed % 2 else 1]:
                began = time.perf_counter()
                scores[name].append(contenders[name](seed))
                seconds[name].append(time.perf_counter() - began)
    ours = next(iter(seconds.values()))
    rows: list[list[str | Cell]] = [
        [name, spread(scores[name], 2), spread(own), NOTHING if own is ours else ratio(own, ours)]
        for name, own in seconds.items()
    ]
    return Block(
        "Time to accuracy: vit_nano on CIFAR-10", ["Command"], ["test top-1", "seconds", "this / ours"], rows
    )


def _check_out(commit: str, folder: Path) -> None:
    files = ("localformer", "conf", "train_cls.py")
    done = subprocess.run(["git", "archive", commit, *files], cwd=REPO, capture_output=True)
    require(
        not done.returncode,
        f"The part accuracy needs commit {commit}. Run it in a clone with the whole history.",
    )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")


def _run(words: Sequence[object], environment: Mapping[str, str]) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, words)], env={**os.environ, **environment}, capture_output=True, text=True
    )
    require(not done.returncode, f"{words[0]} failed:\n{done.stderr}")
    return done.stdout


def _train(checkout: Path, root: Path, recipe: Sequence[str], seed: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        paths = f"dataset.root={quote(str(root))}", f"run_dir={quote(run)}"
        _run([checkout / "train_cls.py", *NANO, *recipe, f"seed={seed}", *paths], {})
        result = RunFolder(Path(run)).read_result()
    assert result is not None
    return result.score


def _timm_loop(root: Path, epochs: int, environment: Mapping[str, str], seed: int) -> float:
    """With our default recipe's numbers, and with as many loader workers as we would start."""
    config, ranks = compose("train_cls", NANO), Ranks.alone()
    options = {
        "epochs": epochs,
        "seed": seed,
        "batch-size": config.train.batch_size,
        "workers": ranks.workers(),
        "lr": config.optimizer.lr,
        "weight-decay": config.optimizer.weight_decay,
        "warmup-epochs": config.train.warmup_epochs,
        "precision": "bf16" if Precision("auto", ranks.device).name == "bf16" else "fp32",
    }
    script = [
        Path(__file__).with_name("timm_loop.py"),
        root,
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    return float(_run(script, environment).split()[-1])
