"""CIFAR downloads itself, here from a server of the test's own."""

import hashlib
import multiprocessing
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from torchvision.datasets import CIFAR10

from localformer.data.cifar import download_if_missing
from tests.support import TINY, cut_down_cifar, refusal, result, train

RUN = ("model=vit_nano", *TINY, "dataset=cifar10", "train.max_steps=1", "run_dir=run")


@pytest.fixture
def requests(monkeypatch):
    cut_down_cifar("source")
    archive = Path(shutil.make_archive("served/cifar-10-python", "gztar", "source"))
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.headers.get("Method", "GET"))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=archive.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
        yield asked
        server.shutdown()


def test_jobs_that_start_together_download_once(requests, capsys):
    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=download_if_missing, args=("cifar10", "data/cifar10")) for _ in range(2)]
    for other in others:
        other.start()
    train(*RUN)
    assert [other.join() or other.exitcode for other in others] == [0, 0]
    assert requests.count("GET") == 1
    lacking = "Not the whole of cifar10: 10 training images of 50,000 and 2 validation images of 10,000."
    assert result("run")["incomplete"] == lacking
    assert lacking in capsys.readouterr().out.partition("loss")[0]


def test_a_submission_downloads_first(requests, monkeypatch):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text("#!/bin/sh\necho found data/cifar10/cifar* >&2; exit 1\n")
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=":")
    assert "found data/cifar10/cifar-10-batches-py" in refusal(train, "-m", "launcher=slurm", *RUN)


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("cut")])
def test_a_failed_download_gives_the_manual_way_and_leaves_no_part(requests, spoil):
    spoil(Path("served/cifar-10-python.tar.gz"))
    assert "curl -L" in refusal(train, *RUN)
    assert [path.name for path in Path("data/cifar10").iterdir()] == [".lock"]
