"""`rcnn export`."""

import glob
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, say
from rcnn_cli.files.outputs import guard_outputs, results_folder
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, first_few


class Format(StrEnum):
    ONNX = "onnx"
    TORCHVISION = "torchvision"


def export(
    words: Annotated[list[str] | None, Argument(metavar="MODEL [KEY VALUE]...", hidden=True)] = None,
    kind: Annotated[
        Format | None,
        Option("--format", metavar="|".join(Format), help="[default: torchvision for a .pth or .pt FILE, else onnx]"),
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="[default: model.onnx or model.pth, in a new folder]"),
    ] = None,
    cfg: o.ModelCfg = None,
    as_json: o.Json = False,
) -> None:
    """Write a model for ONNX Runtime, or a state dict for torchvision's classes.

    MODEL is a run's folder or any weights. An ONNX model goes from a picture to its final detections, and is checked
    against our own before it is kept.

    \b
    Example:
      rcnn export runs/mine --format onnx -o mine.onnx
    """
    from rcnn_cli.weights.load_detector import classes_found_by, loaded_model, model_weights, threshold_of

    models, overrides = o.split_overrides(words)
    if len(models) > 1:
        raise InputError(f"{models[1]} is one argument too many: give one model, then KEY VALUE pairs.")
    request = o.request_of(cfg, overrides)
    kind = kind or (Format.TORCHVISION if output and output.suffix.lower() in (".pth", ".pt") else Format.ONNX)
    name = "model.onnx" if kind is Format.ONNX else "model.pth"
    output = output and expand_home(output)
    output = output / name if output and output.is_dir() else output
    with results_folder(output and output.parent, request.build().OUTPUT_DIR, "export") as folder:
        path = folder / (output.name if output else name)
        weights = model_weights(models[0] if models else None, request)
        if path.suffix == ".safetensors" or path.resolve() == Path(weights.source).resolve():
            raise InputError(
                f"{path} is no name for an export, which could overwrite weights. Try {path.with_name(name)}."
            )
        if kind is Format.ONNX:
            from rcnn_cli.export.onnx import export_onnx as write
        else:
            from rcnn_cli.export.torchvision import export_torchvision as write
        with guard_outputs(folder, [glob.escape(path.name)]):
            model = loaded_model(weights, request)
            summary = write(model, classes_found_by(model, weights), threshold_of(weights), path)
    if as_json:
        print_json(summary)
        return
    labels = first_few([f"{label} {name}" for label, name in summary["labels"].items()], 8)
    say("\n".join([f"Wrote {path}. Its labels are {labels}.", *summary["notes"], "To use it:", "", summary["python"]]))
