"""`rcnn export`."""

import glob
import re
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


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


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
    size: Annotated[
        str | None, Option("--size", metavar="WxH", help="Fix every shape, for pictures of this size.  [default: any]")
    ] = None,
    batch: Annotated[
        int | None, Option("--batch", min=1, metavar="N", help="With --size, the pictures in one call.  [default: 1]")
    ] = None,
    precision: Annotated[
        Precision, Option("--precision", metavar="|".join(Precision), help="fp16 suits a GPU, and int8 a CPU.")
    ] = Precision.FP32,
    data: o.Data = None,
    should_score: Annotated[
        bool | None,
        Option("--score/--no-score", help="Give its AP beside the original's.  [default: with any option above]"),
    ] = None,
    cfg: o.ModelCfg = None,
    as_json: o.Json = False,
) -> None:
    """Write a model for ONNX Runtime, or a state dict for torchvision's classes.

    MODEL is a run's folder or any weights. An ONNX model goes from a picture to its final detections, and is checked
    against our own before it is kept.

    \b
    Examples:
      rcnn export runs/mine -o mine.onnx
      rcnn export runs/mine --precision int8 -o small.onnx
      rcnn export runs/mine --size 1280x720 --batch 4 --precision fp16 -o fixed.onnx
    """
    from rcnn_cli.weights.load_detector import classes_found_by, loaded_model, model_weights, threshold_of

    models, overrides = o.split_overrides(words)
    if len(models) > 1:
        raise InputError(f"{models[1]} is one argument too many: give one model, then KEY VALUE pairs.")
    request = o.request_of(cfg, overrides)
    kind = kind or (Format.TORCHVISION if output and output.suffix.lower() in (".pth", ".pt") else Format.ONNX)
    sides = None if size is None else _sides(size)
    if kind is Format.TORCHVISION and (sides or batch or data or should_score or precision is not Precision.FP32):
        raise InputError("--size, --batch, --precision, --data and --score are for ONNX, and not for torchvision.")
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
        with guard_outputs(folder, [glob.escape(path.name)]):
            model = loaded_model(weights, request)
            if kind is Format.ONNX:
                from rcnn_cli.export.onnx.export import export_onnx
                from rcnn_cli.export.onnx.write import OnnxOptions

                options = OnnxOptions(sides, batch, precision.value)
                summary = export_onnx(model, weights, request, path, options, data or (), should_score)
            else:
                from rcnn_cli.export.torchvision import export_torchvision

                summary = export_torchvision(
                    model, classes_found_by(model.config, weights), threshold_of(weights), path
                )
    if as_json:
        print_json(summary)
        return
    labels = first_few([f"{label} {name}" for label, name in summary["labels"].items()], 8)
    say("\n".join([f"Wrote {path}. Its labels are {labels}.", *summary["notes"], "To use it:", "", summary["python"]]))


def _sides(size: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d{0,8})[xX\u00d7]([1-9]\d{0,8})", size.replace(" ", ""))):
        raise InputError(f"--size is a width and a height, such as 1280x720, and {size} is not.")
    return int(found[1]), int(found[2])
