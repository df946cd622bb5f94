"""Train a ViT and a Localformer on digits with train_cls.py, then print and draw the comparison."""

import argparse
import subprocess
import sys
from pathlib import Path

from drawing.curves import draw_path
from localformer import order
from localformer.cli.overrides import quote
from localformer.cli.settings import compose
from localformer.errors import reporting_errors
from localformer.plotting import figure
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from localformer.training.progress import draw_series

MODELS = {"vit_nano": "ViT", "localformer_nano": "Localformer"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    runs = parser.parse_args().runs.expanduser()
    shared = ["dataset=digits", f"runs_dir={quote(str(runs))}"]
    command = [
        sys.executable,
        str(Path(__file__).parents[1] / "train_cls.py"),
        "-m",
        f"model={','.join(MODELS)}",
    ]
    if status := subprocess.run([*command, *shared]).returncode:
        raise SystemExit(status)

    print(f"\n{'model':<14}{'order':<10}top-1 (%)")
    with reporting_errors(), figure(runs / "demo.png", size=(8, 2.4), square_panels=True) as page:
        *maps, accuracy = page.subplots(1, 3, width_ratios=[1, 1, 1.8])
        for axes, (model, label) in zip(maps, MODELS.items(), strict=True):
            config = compose("train_cls", [f"model={model}", *shared])
            folder, curve = RunFolder(run_path(config)), config.flatten.name
            lines = read_metrics(folder.metrics)
            print(f"{label:<14}{curve:<10}{lines[-1]['top1']:.1f}")
            draw_path(axes, order(curve, 4, 4).view(4, 4))
            axes.set_title(f"{label}: {curve} order")
            draw_series(accuracy, lines, "top1", label)
        accuracy.set_ylabel("top-1 on held-out digits (%)")
        accuracy.legend(loc="lower right")
    print(
        f"\nOne seed and {lines[-1]['num_images']} images: this shows that both train, not which is better."
    )
    print(f"Figure: {runs / 'demo.png'}")


if __name__ == "__main__":
    main()
