"""Where a table is written. A table of other data, of other settings or with ablations has files of its own."""

import hashlib
import re
from pathlib import Path

from localformer.cli.overrides import key_of
from localformer.config.checks import choices
from localformer.files import resolved
from paper.options import Options


def table_stem(name: str, task: str | None, options: Options) -> Path:
    """`task` is that of the table's runs, or None for a table without any."""
    if name == "orders" and (dataset := options.dataset_of_orders):
        roots = [word.partition("=")[2] for word in options.overrides if key_of(word) == "dataset.root"]
        name += f"-{_folder_name(resolved(Path(roots[-1]).expanduser())) if roots else dataset}"
    return options.out / options.scale / "-".join([name, *(_changes(task, options) if task else ())])


def _changes(task: str, options: Options) -> list[str]:
    """Ablations are named in full. Other settings are cut short, and a digest tells them apart."""
    words = options.departures(task)
    words += [word for word in options.overrides if key_of(word) == "dataset" and task != "segmentation"]
    words += [each for ablation in options.ablations for each in ablation.arguments]
    words = sorted({word.lstrip("+") for word in words})
    parts = list(dict.fromkeys(each.name for each in options.ablations))
    if words:
        short = "-".join(re.sub(r"\W+", "_", re.sub(r"^[\w.]*\.(?=\w+=)", "", word)) for word in words)
        parts += [short[:40], hashlib.sha256(repr(words).encode()).hexdigest()[:6]]
    return parts


def _folder_name(root: Path) -> str:
    """Only a folder in the working folder goes by its name alone, so that no two folders share their tables."""
    name, *others = (re.sub(r"\W+", "_", each.name) for each in (root, *Path().iterdir()))
    is_unique = root.parent == resolved(Path()) and others.count(name) <= 1 and name not in choices("dataset")
    return name if is_unique else f"{name}-{hashlib.sha256(bytes(root)).hexdigest()[:6]}"
