"""The curves' speed, against the bare torch operations and against other packages."""

import json
import subprocess
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.timing import interleaved, ratio, spread
from localformer.curves import flatten, order, order_points
from localformer.curves.names import BUILT_IN
from localformer.curves.orders import cached_order
from localformer.errors import UserError
from localformer.reports.sheet import NOTHING, Block, Cell

Work = Callable[[], object]
Row = list[str | Cell]

POINT_BITS = 10  # of each integer coordinate, for us and for the peers


class Peer(NamedTuple):
    """Source text, since a peer may need another Python, which has neither torch nor this package."""

    setup: str
    order: str  # (x, y) of the `places` of a grid of `bits` bits a side
    points: str  # the place of each of the `points`, whose coordinates have `bits` bits
    divisor: int = 1  # a slow one does this share of the work, and its time is multiplied


PEERS = {
    "hilbertsfc": Peer(
        "from hilbertsfc import hilbert_decode_2d, hilbert_encode_3d",
        "hilbert_decode_2d(places, nbits=bits)",
        "hilbert_encode_3d(*points.T, nbits=bits)",
    ),
    "numpy-hilbert-curve": Peer(
        "from hilbert import decode, encode",
        "decode(places, 2, bits).T",
        "encode(points, 3, bits)",
        divisor=64,
    ),
    "hilbertcurve": Peer(
        "from hilbertcurve.hilbertcurve import HilbertCurve",
        "np.array(HilbertCurve(bits, 2).points_from_distances(places.tolist())).T",
        "np.array(HilbertCurve(bits, 3).distances_from_points(points.tolist()))",
        divisor=256,
    ),
}
PEER_PROGRAM = """
import json, timeit
from importlib.metadata import version
import numpy as np
{peer.setup}

def order(bits={order_bits}):
    places = np.arange(max(4**bits // {peer.divisor}, 2))
    x, y = {peer.order}
    return y.astype(np.int64) * 2**bits + x

points = np.random.default_rng(0).integers(2**{point_bits}, size=(max({count} // {peer.divisor}, 2), 3))

def keys(bits={point_bits}):
    return {peer.points}

def sort():
    return np.argsort(keys())

times = [timeit.repeat(work, number=1, repeat={rounds} + 1)[1:] for work in (order, keys, sort)]
print(json.dumps([version("{name}"), *times]))
"""


def _milliseconds(work: Work, calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return 1000 * (time.perf_counter() - began) / calls


def _against_argsort(title: str, count: int, ours: Mapping[str, Work], rounds: int) -> Block:
    keys = torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0))
    bare = "argsort of as many random int64 keys"
    works: dict[str, Work] = {bare: keys.argsort, **ours}
    found = interleaved({name: partial(_milliseconds, work) for name, work in works.items()}, rounds)
    rows: list[Row] = [
        [name, spread(times), NOTHING if name == bare else ratio(times, found[bare])]
        for name, times in found.items()
    ]
    return Block(title, ["Work"], ["ms", "over argsort"], rows)


def compare_orders(side: int, rounds: int) -> Block:
    def anew(curve: str) -> None:
        cached_order.cache_clear()
        order(curve, side, side)

    ours = {curve: partial(anew, curve) for curve in BUILT_IN}
    return _against_argsort(f"A {side}x{side} order that is not yet cached", side**2, ours, rounds)


def compare_points(count: int, rounds: int) -> Block:
    generator = torch.Generator().manual_seed(0)
    real = torch.rand(count, 3, generator=generator)
    integer = torch.randint(2**POINT_BITS, (count, 3), generator=generator)
    clustered = (real - 0.5) ** 9  # dense near the centre, where many keys share their top bits
    ours = {
        f"hilbert, integers of {POINT_BITS} bits": partial(order_points, integer),
        f"morton, integers of {POINT_BITS} bits": partial(order_points, integer, "morton"),
        "hilbert, real and uniform": partial(order_points, real),
        "hilbert, real and clustered": partial(order_points, clustered),
        "hilbert, real, in 8 clouds": partial(order_points, real, batch=torch.arange(count) * 8 // count),
    }
    return _against_argsort(f"Sorting {count:,} 3-D points", count, ours, rounds)


def compare_flattening(rounds: int, calls: int = 20) -> Block:
    cases = [
        ((64, 14, 14, 192), (1, 2)),
        ((64, 192, 14, 14), (2, 3)),
        ((2, 8, 14, 14, 768), (1, 2, 3)),
        ((1, 14, 14, 192), (1, 2)),
    ]
    rows = list[Row]()
    for shape, dims in cases:
        x = torch.rand(shape)
        index = order("hilbert", *(shape[dim] for dim in dims))
        rows_first = x.flatten(dims[0], dims[-1]).flatten(0, dims[0] - 1)  # its fastest form
        works = {
            "bare": partial(rows_first.index_select, 1, index),
            "ours": partial(flatten, x, "hilbert", dims),
        }
        found = interleaved(
            {name: partial(_milliseconds, work, calls) for name, work in works.items()}, rounds
        )
        cells = spread(found["ours"], 3), spread(found["bare"], 3), ratio(found["ours"], found["bare"])
        rows.append([f"{list(shape)}, dims={dims}", *cells])
    return Block("Flattening float32, in ms", ["Tensor"], ["flatten", "index_select", "ratio"], rows)


def time_peers(python: str, side: int, count: int, rounds: int) -> tuple[Block, list[str]]:
    """The packages that `python` can import, and a note on each that was scaled or left out."""
    rows, notes = list[Row](), list[str]()
    for name, peer in PEERS.items():
        program = PEER_PROGRAM.format(
            name=name,
            peer=peer,
            order_bits=side.bit_length() - 1,
            point_bits=POINT_BITS,
            count=count,
            rounds=rounds,
        )
        try:
            done = subprocess.run([python, "-c", program], capture_output=True, text=True)
        except OSError as error:
            raise UserError(
                f"Cannot run {python}: {error.strerror}. Give --peers a Python program."
            ) from None
        if done.returncode != 0:
            reason = done.stderr.strip().rpartition("\n")[2]
            notes.append(f"Not measured: {name} ({reason}). Give --peers a Python that has it.")
            continue
        version, *times = json.loads(done.stdout.splitlines()[-1])
        rows.append(
            [f"{name} {version}", *(spread([1000 * peer.divisor * x for x in each]) for each in times)]
        )
        if peer.divisor > 1:
            notes.append(
                f"{name} did 1/{peer.divisor} of the work, and its times are multiplied by {peer.divisor}."
            )
    columns = [f"{side}x{side} order", f"keys of {count:,} 3-D points", "keys and NumPy's argsort"]
    return Block("Other packages' Hilbert curves, in ms", ["Package"], columns, rows), notes
