"""One ONNX file with a free batch size, which runs without this package."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from localformer.errors import UserError
from localformer.export.checking import largest_difference
from localformer.outputs import Output
from localformer.weights.saved import SavedModel

MAX_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph
Shape = tuple[int, int]


@dataclass(frozen=True)
class Graph:
    """What to export for a model."""

    module: Any  # gives the model's outputs
    preprocessing: dict[str, Any]
    traced: Shape  # of the images that it is traced on
    checked: Sequence[Shape]
    grids: Sequence[Shape] = ()  # every grid of patches that it may meet, if its image size is free


def export_onnx(saved: SavedModel, model: Any, graph: Graph, out: Path, output: Output) -> float:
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
            f"format=onnx needs an extra ({error}). Run pip install -e '.[onnx]' in the checkout."
        ) from error
    program = _converted(graph)
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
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
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            traced = torch.export.export(graph.module, (example,), dynamic_shapes=(free,))
            ours: set[Any] = {
                node.target for node in traced.graph.nodes if str(node.target).startswith("localformer.")
            }
            return torch.onnx.export(
                traced,
                input_names=["images"],
                output_names=["logits"],
                custom_translation_table={
                    each: _from_table(each, graph.grids) if graph.grids else _as_constant(each)
                    for each in ours
                },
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

    def translated(curve: str, height: Any, width: Any, *others: Any) -> Any:
        start = op.Gather(op.Gather(op.Constant(value=ir.tensor(starts)), height), width)
        places = op.Range(start, op.Add(start, op.Mul(height, width)), op.Constant(value_int=1))
        return op.Cast(op.Gather(table(curve, *others), places), to=ir.DataType.INT64)

    return translated
