"""Measure the curves against bare torch operations and other packages, on the CPU. Run it on idle cores."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.curves import PEERS, compare_flattening, compare_orders, compare_points, time_peers
from localformer.errors import reporting_errors, require
from localformer.files import claim_report, write_text
from localformer.machine import cpu_name
from localformer.provenance.software import software
from localformer.reports.sheet import Sheet
from localformer.reports.writing import as_markdown, as_text


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--peers", default=sys.executable, help=f"a Python that has {', '.join(PEERS)}")
    parser.add_argument(
        "--side", type=int, default=2048, help="of the grid: a power of two, as the peers need"
    )
    parser.add_argument("--points", type=int, default=10**6, help="how many to sort")
    parser.add_argument("--overwrite", action="store_true", help="also write over files that are not its own")
    given = parser.parse_args(argv)
    stem = given.out.expanduser() / "benchmark-curves"
    with reporting_errors(), claim_report(stem, "benchmark", given.overwrite):
        require(given.rounds > 0 and given.points > 0, "--rounds and --points must be at least 1.")
        require(
            given.side > 1 and given.side.bit_count() == 1, "--side must be a power of two, such as 2048."
        )
        target = stem.with_suffix(".md")
        peers, peer_notes = time_peers(given.peers, given.side, given.points, given.rounds)
        blocks = [
            compare_orders(given.side, given.rounds),
            compare_points(given.points, given.rounds),
            compare_flattening(given.rounds),
        ]
        if peers.rows:
            blocks.append(peers)
        used = software()
        notes = [
            f"A cell is the median of {given.rounds} rounds, with the least and the greatest. Our rounds are "
            "interleaved, and a ratio is taken within each. Each other package runs in a process of its own.",
            *peer_notes,
            f"Hardware: {cpu_name()}; torch's threads: {torch.get_num_threads()}",
            f"Commit {used['commit']}; " + ", ".join(map(" ".join, used["versions"].items())),
        ]
        sheet = Sheet("Benchmark of the curves", blocks, notes)
        write_text(target, as_markdown(sheet))
        print(f"{as_text(sheet)}\nWrote {target}")
