"""One ONNX file with a free batch size, which runs without this package."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from localformer.errors import UserError
from localformer.export.checking import largest_difference
from localformer.files import check_writable, replacing
from localformer.weights.saved import SavedModel

MAX_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph


def export_onnx(saved: SavedModel, model: Any, out: Path) -> float:
    """Returns the largest difference from `model`. The classes and the preprocessing are in the metadata."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"An ONNX export is one file, not {out}. Set out=FILE.onnx")
    if sum(weight.nbytes for weight in saved.weights.values()) > MAX_BYTES:
        raise UserError(f"{saved.source} does not fit in one ONNX file, which holds 2 GiB. Use format=hub.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ImportError as error:
        raise UserError(
            f"format=onnx needs an extra ({error}). Run pip install -e '.[onnx]' in the checkout."
        ) from error
    check_writable(out)
    program = _converted(model)
    program.model.metadata_props["classes"] = json.dumps(saved.classes)
    program.model.metadata_props["preprocessing"] = json.dumps(asdict(saved.preprocessing))
    with replacing(out) as partial:
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(str(partial), providers=["CPUExecutionProvider"])
        return largest_difference(
            lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0]), model
        )


def _converted(model: Any) -> Any:
    example = torch.zeros(2, 3, *model.preprocess.shape)  # a batch of 1 would be taken as fixed
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            traced = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            ours: set[Any] = {
                node.target for node in traced.graph.nodes if str(node.target).startswith("localformer.")
            }
            return torch.onnx.export(
                traced,
                input_names=["images"],
                output_names=["logits"],
                custom_translation_table={operator: _as_constant(operator) for operator in ours},
                verbose=False,
            )
    except Exception as error:  # the exporter has many kinds
        raise UserError(
            f"This model cannot be converted to ONNX: {str(error).strip()[:600]}\nTry format=hub."
        ) from error


def _as_constant(operator: Any) -> Callable[..., Any]:
    """Our operators give indices that depend only on the grid, and an export has one grid."""
    from onnxscript import ir, opset18

    def translated(*arguments: Any, **named: Any) -> Any:
        indices: Any = ir.tensor(operator(*arguments, **named).numpy())
        return opset18.Constant(value=indices)

    return translated
