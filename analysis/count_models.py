"""Count the models of the tables at paper scale, for `RUN=plan`. Run it after changing a model's size."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from tables import LAYOUTS

from localformer.cli.settings import composing
from localformer.files import write_text
from paper.budget import Budget
from paper.costs import Estimator
from paper.model_counter import COUNTS, ModelCounter
from paper.order_arms import IMAGENET, USUAL, all_mixers
from paper.order_benchmark import Benchmark
from paper.plan import Planner
from paper.resources import Site
from paper.study import study_layout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=COUNTS)
    out, counter = parser.parse_args().out, ModelCounter({})
    with TemporaryDirectory() as no_runs, composing("train_cls"):
        layouts = {name: layout("paper") for name, layout in LAYOUTS.items()}
        layouts["study"] = study_layout("paper", lambda _: None, is_forecast=True)
        mixers = [mixer for mixer in all_mixers(IMAGENET) if mixer.key in USUAL]
        layouts["orders"] = Benchmark(IMAGENET, mixers, lambda _: [None], is_forecast=True).layout()
        Budget([], layouts, Planner(lambda _: [], Path(no_runs)), Estimator([], counter), Site.read([]))
    lines = (f"{json.dumps(key)}: {counts}" for key, counts in sorted(counter.counts.items()))
    write_text(out, "{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
