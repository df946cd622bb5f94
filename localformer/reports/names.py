"""The names that a table shows: the user's own, and words in place of config keys and values."""

import re
from collections.abc import Iterable, Mapping

from localformer.config.families import PRESETS
from localformer.errors import require

FAMILY_NAMES = {"vit": "ViT", "fpn_mlp": "FPN-MLP"}
WORDS = {
    "flatten.name": "order",
    "optimizer.lr": "learning rate",
    "optimizer.warmup_lr": "first learning rate",
    "optimizer.min_lr": "last learning rate",
    "train.ema": "EMA decay",
    "train.max_steps": "steps",
    "continue_from": "continued from",
    "init": "initial weights",
    "null": "none",
    "true": "yes",
    "false": "no",
    "adamw": "AdamW",
    "sgd": "SGD",
    **{name: name.capitalize() for name in ("hilbert", "morton", "peano", "muon")},
    **{"cifar10": "CIFAR-10", "cifar10_folder": "CIFAR-10", "cifar100": "CIFAR-100", "ade20k": "ADE20K"},
    **{"imagenet": "ImageNet-1K", "imagenet100": "ImageNet-100", "camvid": "CamVid"},
}
# A key, or a value. A path is one value.
_WORD = re.compile(r"[^\s,=()+:;\[\]]+")
_KEY = re.compile(r"(model|flatten|dataset|optimizer|train|augment|head|test)\.([\w.]+)")


def read_names(words: Iterable[str]) -> dict[str, str]:
    names = {}
    for word in words:
        value, _, name = word.partition("=")
        require(
            _WORD.fullmatch(value) and name,
            f"Cannot read the name `{word}`. Give one value of a row and its name, as in 'zigzag=Row by row'.",
        )
        names[value] = name
    return names


def unused_names(names: Iterable[str], texts: Iterable[str]) -> list[str]:
    return sorted(set(names).difference(*map(_WORD.findall, texts)))


def renamed(text: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), text)


def readable(text: str, names: Mapping[str, str] | None = None) -> str:
    """As a paper would print it: `train.batch_size` becomes "batch size". The user's `names` come first."""
    return _WORD.sub(lambda word: (names or {}).get(word[0]) or _in_words(word[0]), text)


def _in_words(word: str) -> str:
    if word in PRESETS:
        return model_name(word)
    if word in WORDS or not (key := _KEY.fullmatch(word)):
        return WORDS.get(word, word)
    return (
        key[1] if key[2] == "name" else re.sub(r"[._]", " ", re.sub(r"^(extra|ablation_args)\.", "", key[2]))
    )


def model_name(preset: str) -> str:
    """As the paper writes it: ViT-B/16."""
    family = preset.partition("_")[0].replace("fpn", "fpn_mlp")
    size = re.sub(r"^([A-Z])(\d+)$", r"\1/\2", preset[len(family) + 1 :].upper()).replace("NANO", "nano")
    return f"{FAMILY_NAMES.get(family, family.capitalize())}-{size.replace('_', '-')}".rstrip("-")
