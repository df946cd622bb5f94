"""Running the real commands, and making data for them."""

import csv
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from localformer.classification.task import Classification
from localformer.cli import commands
from localformer.cli.overrides import COMMANDS
from localformer.config.schema import ClassificationData
from localformer.data import datasets

REPO = Path(__file__).parents[1]
DATA = Path(os.environ.get("TEST_DATA", REPO.parent / "shared" / "data"))
CURVES = ("zigzag", "hilbert", "morton", "snake", "random")
DIGITS = ("model=localformer_nano", "dataset=digits")
FULL_AUGMENTATION = (
    "augment.crop_area=[0.6,1]",
    "augment.flip=true",
    "augment.rand_augment=rand-m9-mstd0.5-inc1",
    "augment.erasing=0.25",
    "augment.repeats=3",
)
MIXING = ("augment.mixup=0.8", "augment.cutmix=1", "model.drop_path=0.1")


def need(available, reason):
    """Users may lack what a test needs. CI may not."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def on_hub(repo):
    """Skips, outside CI, for a user who cannot reach the hub."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repo, "config.json")
    except Exception as error:
        need(False, f"needs {repo} from the Hugging Face hub ({type(error).__name__})")
    return repo


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def unpack(archive, target):
    need((DATA / archive).exists(), f"needs the sample data {archive}; TEST_DATA names its folder")
    with tarfile.open(DATA / archive) as opened:
        opened.extractall(target, filter="data")
    return target


def command(name, *arguments):
    """A command's real `main`, in this process, which saves importing torch each time."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        (getattr(commands, name) if name in COMMANDS else import_module(f"localformer.cli.{name}").main)()


def tables(*arguments):
    script("analysis/tables.py", *arguments)


def train(*arguments):
    command("train_cls", *arguments)


def stop_at(step, *words):
    """Train, and send the stop signal during that step."""
    loss, calls = Classification.loss, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classification, "loss", counted)
        train(*words)


def script(path, *arguments):
    import runpy

    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]):
        runpy.run_path(str(REPO / path), run_name="__main__")


def manuals_script(page):
    """Runs the onnxruntime script of a page in docs/, and returns its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)
    [code] = [block for block in blocks if "onnxruntime" in block]
    exec(code, variables := {})
    return variables


def make(*words, **options):
    """The real Makefile, run in the working folder with this Python."""
    line = ["make", "--no-print-directory", "-f", REPO / "Makefile", f"PYTHON={sys.executable}", *words]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, **options)


def table(path):
    """A table's CSV as {(block, row, column): line}."""
    return {(line["block"], line["row"], line["column"]): line for line in rows(path)}


def unpadded(path):
    """A Markdown file, without the spaces that align its columns."""
    return re.sub(" +", " ", Path(path).read_text())


def written(path):
    """The newest file of a table. Its name has a suffix if ARGS changed the results."""
    path = Path(path)
    return max(path.parent.glob(f"{path.stem}*{path.suffix}"), key=lambda each: each.stat().st_mtime_ns)


def refusal(function, *arguments):
    """The message with which a command ends."""
    with pytest.raises(SystemExit) as ended:
        function(*arguments)
    assert str(ended.value.code).startswith("Error: ")
    return ended.value.code


@contextmanager
def started(*arguments, entry="train_cls.py", python=()):
    """A command in a process group of its own, which is gone afterwards."""
    words = [sys.executable, *python, str(REPO / entry), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def two_nodes(first, second, entry="train_cls.py"):
    """The status and the output of two `torchrun`s, each with its own arguments.

    NCCL is told that they are two hosts, so that they may share a GPU.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    with ExitStack() as stack:
        nodes = []
        for node, arguments in enumerate((first, second)):
            torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", *meeting]
            with mock.patch.dict(
                os.environ, NCCL_HOSTID=f"node{node}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            ):
                nodes.append(stack.enter_context(started(*arguments, entry=entry, python=torchrun)))
        outputs = [node.communicate(timeout=180)[0] for node in nodes]
        return [node.returncode for node in nodes], outputs


def on_two_nodes(*arguments, entry="train_cls.py"):
    statuses, outputs = two_nodes(arguments, arguments, entry)
    assert statuses == [0, 0], "\n".join(outputs)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def checkpoint(folder):
    return torch.load(Path(folder, "last.pt"), weights_only=True)


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def write_result(folder, content):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "result.json").write_text(json.dumps(content))


def metrics(folder):
    """Without the timings, which no two runs share."""
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    timings = ("images_per_second", "data_wait", "seconds_left")
    return [{key: value for key, value in line.items() if key not in timings} for line in lines]


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(checkpoint(first)["model"], checkpoint(second)["model"], atol=atol, rtol=0)


COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def image_folder(root, count=4, classes=COLOURS, size=(20, 16)):
    """`root`/CLASS/N.png: noisy images, of one colour for each class.

    They follow from the name of `root`, so that val holds no copies of train, which no score would count.
    """
    rng = np.random.default_rng(list(os.fsencode(Path(root).name)))
    for name, colour in classes.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            pixels = np.clip(rng.normal(colour, 20, (size[1], size[0], 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{i}.png"))
    return Path(root)


def cut_down_cifar(root):
    """The Python version of CIFAR-10, with two images in each batch."""
    folder, rng = Path(root, "cifar-10-batches-py"), np.random.default_rng(0)
    folder.mkdir(parents=True)
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    for name in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
        (folder / name).write_bytes(
            pickle.dumps({"data": rng.integers(256, size=(2, 3072), dtype=np.uint8), "labels": [0, 1]})
        )


def tiny_dinov2(folder, seed=0):
    """A random DINOv2 with registers, saved as `hf:` reads it. Its patches have 2 pixels, and its table 8x8."""
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.Dinov2WithRegistersConfig(**sizes, image_size=16, patch_size=2)
    (model := transformers.Dinov2WithRegistersModel(config)).save_pretrained(folder)
    processor = {"size": 8, "crop_size": 8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def open_dataset(name, root, **settings):
    return datasets.open_dataset(ClassificationData(name, str(root), **settings))


TINY = ("+model.extra.embed_dim=8", "+model.extra.depth=1")
