"""`localformer-export`: a folder for timm and the Hugging Face hub, or one ONNX file with a free batch size.

An export is kept only if it gives the outputs of its model.
"""

import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from localformer.config.sizes import size_label
from localformer.errors import UserError
from localformer.files import Json, Output
from localformer.models.registry import classifier_names
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_scores
from localformer.text import markdown
from localformer.weights.from_timm import (
    PREPROCESSING_FILE,
    TRAINING_FILE,
    create_pretrained,
    loads_weights,
    with_ablation,
)
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
TOLERANCE = 1e-4
BATCH_SIZES = (1, 3)


@torch.no_grad()
def largest_difference(
    exported: Callable[[Tensor], Tensor], model: nn.Module, shapes: Sequence[tuple[int, int]]
) -> float:
    """The largest difference between the two models' outputs on random images. Above `TOLERANCE` it is an error."""
    gaps = []
    for batch, shape in zip(BATCH_SIZES, cycle(shapes)):
        images = torch.randn(batch, 3, *shape, generator=torch.Generator().manual_seed(batch))
        ours, theirs = model(images), exported(images)
        gaps.append((ours - theirs).abs().max() if ours.shape == theirs.shape else torch.tensor(torch.inf))
    if not (gap := float(torch.stack(gaps).max())) <= TOLERANCE:
        raise UserError(
            f"The export's outputs differ from the model's by {gap:.2g}, and the limit is {TOLERANCE}. "
            "Nothing was written. Use the checkpoint with localformer.load, or for a classifier the other format."
        )
    return gap


# In the order of writing. timm needs config.json, which comes last, so it never opens a partial export.
FILES = ("README.md", "model.safetensors", PREPROCESSING_FILE, TRAINING_FILE, "config.json")
WITH_TIMM = f"""```python
import timm
from PIL import Image

import localformer.models  # registers the architecture with timm

model = timm.create_model("local-dir:PATH_OF_THIS_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(transform(Image.open("image.jpg").convert("RGB"))[None])
print(model.pretrained_cfg["label_names"][logits.argmax()])
```

timm's transform does not turn photos upright or scale 16-bit images. `localformer.load("timm:local-dir:PATH")`
gives the exact preprocessing, from `{PREPROCESSING_FILE}`."""
WITH_LOAD = """```python
from PIL import Image

import localformer

model = localformer.load("timm:local-dir:PATH_OF_THIS_FOLDER")
print(model.classes[model(model.preprocess(Image.open("image.jpg"))[None]).argmax()])
```

Do not open this export with `timm.create_model` alone. timm cannot apply an ablation, and it loads no weights into a
model whose function does not call `build_model_with_cfg`."""
CARD = """---
library_name: timm
pipeline_tag: image-classification
tags: [timm, localformer]
---
# {name}

An image classifier, exported with the Localformer package. It reads images of {size} pixels.

{usage}

{facts}

## Classes

{classes}
"""


def export_hub(saved: SavedModel, model: nn.Module, out: Path, output: Output) -> float:
    """Returns the largest difference from `model`."""
    place = saved.source.removeprefix("timm:local-dir:")
    if place != saved.source and out.resolve() == Path(place).resolve():
        raise UserError(f"{out} holds the model that is being exported. Choose a new folder as out.")
    files = [out / name for name in FILES]
    if output.is_users(card := out / "README.md") and not output.overwrite:
        log.warning(f"Warning: {card} was edited, so it is kept. For a new one, add overwrite=true.")
        files.remove(card)
    output.check(files)
    texts = {
        "README.md": _card(saved, model),
        "config.json": json.dumps(_config(saved, model), indent=1),
        PREPROCESSING_FILE: json.dumps(asdict(saved.preprocessing), indent=1),
        TRAINING_FILE: json.dumps({"orders": saved.orders, **saved.trained_on.to_export()}, indent=1),
    }
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            folder = Path(scratch)
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            # Copies, because safetensors would drop all but one name of tied weights, and timm needs them all.
            state = {key: value.contiguous().clone() for key, value in model.state_dict().items()}
            save_file(state, weights := folder / "model.safetensors")
            shutil.copymode(folder / "config.json", weights)  # safetensors lets only the owner read it
            gap = largest_difference(_opened(folder), model, [saved.preprocessing.shape])
            output.remove(reversed(files))
            for path in files:
                with output.writing(path) as partial:
                    shutil.move(folder / path.name, partial)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}. Free some space, or choose another out.") from error
    return gap


def _config(saved: SavedModel, model: nn.Module) -> Json:
    name, arguments = saved.architecture.name.partition(".")[0], saved.architecture.accepted_arguments
    heads = classifier_names(model)
    about = {
        **resolve_model_data_config(model),
        "fixed_input_size": "img_size" in arguments,
        "num_classes": len(saved.classes),
        "classifier": heads[0] if len(heads) == 1 else heads,
    }
    if saved.architecture.ablation:
        name, arguments = with_ablation.__name__, {"architecture": asdict(saved.architecture)}
    return {
        "architecture": name,
        "num_classes": len(saved.classes),
        "label_names": saved.classes,
        "problem_type": saved.problem_type,
        "model_args": arguments,
        "pretrained_cfg": about,
    }


def _opened(folder: Path) -> nn.Module:
    try:
        return create_pretrained(f"local-dir:{folder}")
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(
            f"timm cannot open the export: {error}. Nothing was written. Try format=onnx."
        ) from error


def _card(saved: SavedModel, model: nn.Module) -> str:
    architecture = saved.architecture
    facts = [f"Arguments: {json.dumps(architecture.arguments)}"]
    if architecture.ablation:
        facts.append(f"Ablation: {architecture.ablation} {json.dumps(architecture.ablation_args)}")
    if saved.imports:
        facts.append(f"It also needs these modules to be imported: {', '.join(saved.imports)}")
    if (result := RunFolder(Path(saved.source).parent).read_result() if saved.dataset else None) is not None:
        scores, data = saved.scores or result.details, result.facts.data or {}
        facts.append(f"Trained for {scores['step']:,} steps on {data['train']:,} images")
        commit = result.details.get("commit") or "unknown"
        facts.append(f"Seed {result.training.seed}, at commit {commit} of Localformer")
        if result.config.command:
            facts.append(f"Command: {result.config.command}")
        facts.append(f"Validation, in percent: {format_scores(scores)}")
        if "chosen_on" in scores:
            facts.append("These weights were chosen on that validation set")
    return CARD.format(
        name=markdown(architecture.name),
        size=size_label(saved.preprocessing.shape),
        usage=WITH_TIMM if loads_weights(model) and not architecture.ablation else WITH_LOAD,
        facts="\n".join(f"- {markdown(fact)}" for fact in facts),
        classes="In the order of the outputs: " + "; ".join(map(markdown, saved.classes)),
    )


MAX_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph
Shape = tuple[int, int]


@dataclass(frozen=True)
class Graph:
    """What to export for a model."""

    module: nn.Module  # gives the model's outputs
    preprocessing: Json
    traced: Shape  # of the images that it is traced on
    checked: Sequence[Shape]
    grids: Sequence[Shape] = ()  # every grid of patches that it may meet, if its image size is free


def export_onnx(saved: SavedModel, model: nn.Module, graph: Graph, out: Path, output: Output) -> float:
    """Returns the largest difference from `model`. The classes and the preprocessing are in the metadata."""
    orders = 2 * 4 * sum(height * width for height, width in graph.grids)  # and their inverses, as int32
    if orders + sum(weight.nbytes for weight in saved.weights.values()) > MAX_BYTES:
        raise UserError(
            f"{saved.source} does not fit in one ONNX file, which holds 2 GiB. Use format=hub for a classifier, "
            "or image_size for a segmentation model."
        )
    try:
        import onnxruntime
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass  # comes with onnxscript
    except ImportError as error:
        raise UserError(
            f"format=onnx needs an extra ({error}). Under Python 3.14 or earlier, run pip install -e '.[onnx]'."
        ) from error
    program = _converted(graph)
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with local paths
    program.model.metadata_props["classes"] = json.dumps(saved.classes)
    program.model.metadata_props["preprocessing"] = json.dumps(graph.preprocessing)
    if saved.problem_type:
        program.model.metadata_props["problem_type"] = saved.problem_type
    with output.writing(out) as partial:
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(str(partial), providers=["CPUExecutionProvider"])
        return largest_difference(
            lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0]), model, graph.checked
        )


def _converted(graph: Graph) -> Any:
    example = torch.zeros(2, 3, *graph.traced)  # a batch of 1 would be taken as fixed
    free = dict.fromkeys((0, 2, 3) if graph.grids else (0,), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    translation = (lambda operator: _from_table(operator, graph.grids)) if graph.grids else _as_constant
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            traced = torch.export.export(graph.module, (example,), dynamic_shapes=(free,))
            targets = (node.target for node in traced.graph.nodes)
            ours: set[Any] = {each for each in targets if str(each).startswith("localformer.")}
            return torch.onnx.export(
                traced,
                input_names=["images"],
                output_names=["logits"],
                custom_translation_table={each: translation(each) for each in ours},
                verbose=False,
            )
    except Exception as error:  # the exporter has many kinds
        raise UserError(
            f"This model cannot be converted to ONNX: {str(error).strip()[:600]}\n"
            "Try format=hub for a classifier, or image_size for a segmentation model."
        ) from error


def _as_constant(operator: Any) -> Callable[..., Any]:
    """Our operators give indices that depend only on the grid, and here there is one grid."""
    from onnxscript import ir, opset18

    def translated(*arguments: Any, **named: Any) -> Any:
        indices: Any = ir.tensor(operator(*arguments, **named).numpy())
        return opset18.Constant(value=indices)

    return translated


def _from_table(operator: Any, grids: Sequence[Shape]) -> Callable[..., Any]:
    """ONNX cannot compute a curve, so the file holds the order of every grid, one after another."""
    from onnxscript import ir, opset18

    op: Any = opset18
    ends = np.cumsum(np.prod(grids, axis=1))
    starts = np.full(np.max(grids, axis=0) + 1, ends[-1])  # past the end, so that any other grid is an error
    starts[*np.transpose(grids)] = [0, *ends[:-1]]

    @cache
    def table(curve: str, *others: Any) -> Any:
        orders = torch.cat([operator(curve, *grid, *others) for grid in grids])
        return op.Constant(value=ir.tensor(orders.int().numpy()))

    def translated(curve: str, height: object, width: object, *others: object) -> Any:
        start = op.Gather(op.Gather(op.Constant(value=ir.tensor(starts)), height), width)
        places = op.Range(start, op.Add(start, op.Mul(height, width)), op.Constant(value_int=1))
        return op.Cast(op.Gather(table(curve, *others), places), to=ir.DataType.INT64)

    return translated
