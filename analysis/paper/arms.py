"""The runs that tables are made of, at each scale. Tables that ask for the same one share it."""

from dataclasses import replace

from localformer.reports import names
from paper.layout import Training

# Below paper scale: the data's name, the settings that choose it, and the most seeds.
DATA = {"paper": "ImageNet-1K", "medium": "ImageNet-100", "small": "CIFAR-10", "smoke": "digits"}
ADAMW = "optimizer=adamw"  # the paper's optimizer, which a nano's command has to name
SETTINGS = {"small": ("dataset=cifar10_folder", ADAMW), "smoke": ("dataset=digits", "train.epochs=3")}
SEEDS = {"paper": 1, "medium": 1, "small": 5, "smoke": 2}
MEDIUM_SIZES = ("t16", "s14")


def experiment(name: str, *more: str) -> Training:
    return Training((f"experiment={name}", *more), SEEDS["paper"])


def medium(family: str, size: str, curve: str, *more: str) -> Training:
    return Training(
        (f"model={family}_{size}", f"flatten={curve}", "dataset=imagenet100", *more), SEEDS["medium"]
    )


def nano(scale: str, family: str, curve: str, *more: str) -> Training:
    return Training((f"model={family}_nano", f"flatten={curve}", *SETTINGS[scale], *more), SEEDS[scale])


def with_fewer_seeds(arm: Training) -> Training:
    """For the side questions, which would otherwise take most of the time."""
    return replace(arm, seeds=min(arm.seeds, 3))


def on_runs(arm: Training) -> Training:
    """Under the second reading of the paper."""
    return with_fewer_seeds(replace(arm, overrides=(*arm.overrides, "model.tokens=runs")))


def model_name(family: str, size: str) -> str:
    return names.model_name(f"{family}_{size}")
