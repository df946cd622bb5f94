"""A folder in the layout of timm's models on the Hugging Face hub."""

import json
import logging
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from safetensors.torch import save_model
from timm.data import resolve_model_data_config

from localformer.config.sizes import size_label
from localformer.errors import UserError
from localformer.export.checking import largest_difference
from localformer.models.abilities import classifier_names
from localformer.outputs import Output
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_scores
from localformer.text import markdown
from localformer.weights.from_timm import PREPROCESSING_FILE
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
# In the order of writing. timm opens no folder without the last, so it never opens half an export.
FILES = ("README.md", "model.safetensors", PREPROCESSING_FILE, "config.json")
CARD = """---
library_name: timm
pipeline_tag: image-classification
tags: [timm, localformer]
---
# {name}

An image classifier, exported with the Localformer package. It reads images of {size} pixels.

```python
import timm
from PIL import Image

import localformer.models  # registers the architecture with timm

model = timm.create_model("local-dir:PATH_OF_THIS_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(transform(Image.open("image.jpg").convert("RGB"))[None])
print(model.pretrained_cfg["label_names"][logits.argmax()])
```

timm's transform does not turn photos upright or scale 16-bit images. `localformer.load("timm:local-dir:PATH")`
gives the exact preprocessing, from `{preprocessing}`.

{facts}

## Classes

{classes}
"""


def export_hub(saved: SavedModel, model: Any, out: Path, output: Output) -> float:
    """Returns the largest difference from `model`."""
    if (
        saved.source.startswith("timm:local-dir:")
        and out.resolve() == Path(saved.source.split(":", 2)[2]).resolve()
    ):
        raise UserError(f"{out} holds the model that is being exported. Choose a new folder as out.")
    files = [out / name for name in FILES]
    if output.is_users(card := out / "README.md") and not output.overwrite:
        log.warning(f"Warning: {card} was edited, so it is kept. For a new one, add overwrite=true.")
        files.remove(card)
    output.check(files)
    texts = {
        "README.md": _card(saved),
        "config.json": json.dumps(_config(saved, model), indent=1),
        PREPROCESSING_FILE: json.dumps(asdict(saved.preprocessing), indent=1),
    }
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            folder = Path(scratch)
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            save_model(model, str(weights := folder / "model.safetensors"))
            shutil.copymode(folder / "config.json", weights)  # safetensors lets only the owner read it
            gap = largest_difference(_opened(folder), model, [saved.preprocessing.shape])
            output.remove(reversed(files))
            for path in files:
                with output.writing(path) as partial:
                    shutil.move(folder / path.name, partial)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}. Free some space, or choose another place.") from error
    return gap


def _config(saved: SavedModel, model: Any) -> dict[str, Any]:
    arguments = saved.architecture.accepted_arguments
    heads = classifier_names(model)
    about = {
        **resolve_model_data_config(model),
        "fixed_input_size": "img_size" in arguments,
        "num_classes": len(saved.classes),
        "classifier": heads[0] if len(heads) == 1 else heads,
    }
    return {
        "architecture": saved.architecture.name.partition(".")[0],
        "num_classes": len(saved.classes),
        "label_names": saved.classes,
        "problem_type": saved.problem_type,
        "model_args": arguments,
        "pretrained_cfg": about,
    }


def _opened(folder: Path) -> Any:
    try:
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(
            f"timm cannot open the export: {error}. Nothing was written. Try format=onnx."
        ) from error


def _card(saved: SavedModel) -> str:
    facts = [f"Arguments: {json.dumps(saved.architecture.arguments)}"]
    if saved.imports:
        facts.append(f"It also needs these modules to be imported: {', '.join(saved.imports)}")
    if (result := RunFolder(Path(saved.source).parent).read_result() if saved.dataset else None) is not None:
        scores, data = saved.scores or result.details, result.facts.data or {}
        facts.append(f"Trained for {scores['step']:,} steps on {data['train']:,} images")
        facts.append(f"Validation, in percent: {format_scores(scores)}")
        if "chosen_on" in scores:
            facts.append("These weights were chosen on that validation set")
    return CARD.format(
        name=markdown(saved.architecture.name),
        size=size_label(saved.preprocessing.shape),
        preprocessing=PREPROCESSING_FILE,
        facts="\n".join(f"- {markdown(fact)}" for fact in facts),
        classes="In the order of the outputs: " + "; ".join(map(markdown, saved.classes)),
    )
