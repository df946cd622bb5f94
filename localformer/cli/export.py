"""`localformer-export`."""

from dataclasses import asdict
from pathlib import Path

from localformer.cli.command import run_command
from localformer.config.checks import check_image_size
from localformer.config.schema import ExportConfig
from localformer.errors import check_choice, require
from localformer.outputs import claim_file, claim_folder
from localformer.runs.logs import logging_to
from localformer.user_modules import import_modules


@logging_to()
def job(config: ExportConfig) -> None:
    check_choice("format", kind := config.format.lower(), ("hub", "onnx"))
    if config.image_size is not None:
        check_image_size("image_size", config.image_size)
    out = Path(config.out)
    require(
        kind == "hub" or out.suffix.lower() == ".onnx",
        f"An ONNX export is one file, not {out}. Set out=FILE.onnx",
    )
    claim = claim_folder if kind == "hub" else claim_file
    output = claim(out, "localformer-export", config.overwrite)
    import_modules(config.imports)

    from localformer.export.hub import export_hub
    from localformer.export.onnx_file import Graph, export_onnx
    from localformer.loading import rebuild
    from localformer.weights.sources import read_saved

    saved = read_saved(config.checkpoint)
    if saved.task == "segmentation":
        require(
            kind == "onnx",
            f"{saved.source} is a segmentation model, which timm cannot open. Use format=onnx.",
        )
        from localformer.export.segmenter import segmenter_graph  # only this task imports mmseg

        gap = export_onnx(saved, *segmenter_graph(saved, config.image_size), out, output)
    else:
        require(config.image_size is None, "A classifier is exported at its own size. Drop image_size.")
        model, preprocessing = rebuild(saved), saved.preprocessing
        if kind == "hub":
            gap = export_hub(saved, model, out, output)
        else:
            graph = Graph(model, asdict(preprocessing), preprocessing.shape, [preprocessing.shape])
            gap = export_onnx(saved, model, graph, out, output)
    print(f"Wrote {out}. Its outputs are those of {saved.source}, within {gap:.1e}, at batch sizes 1 and 3.")


def main() -> None:
    run_command("export", job)
