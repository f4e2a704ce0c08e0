"""What `rcnn export` does for ONNX: find the data that it needs, write the file, and measure it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rcnn_cli.config.merge import Request
from rcnn_cli.data.dataset import Dataset, union
from rcnn_cli.data.file_names import SplitName
from rcnn_cli.evaluation.options import ScoringOptions
from rcnn_cli.evaluation.score_model import sets_for_model
from rcnn_cli.export.onnx.measure import latency, scores_beside
from rcnn_cli.export.onnx.write import OnnxOptions, require_exportable, write_onnx
from rcnn_cli.inference.onnx_runner import OnnxRunner
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import InputError, first_line, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.weights.types import Weights


def export_onnx(
    model: Detector,
    weights: Weights,
    request: Request,
    path: Path,
    options: OnnxOptions,
    data: Sequence[Path],
    should_score: bool | None,
) -> dict[str, Any]:
    """By default, a file is scored if it may differ from the model: in its precision, or the pictures it takes."""
    config, frame = model.config, options.frame(model.config)
    require_exportable(model)

    def read(split: SplitName) -> Dataset:
        scoring = ScoringOptions(data, weights.source, split, official=False, threshold=None)
        return union([dataset for _, dataset in sets_for_model(weights, config, request, scoring)])

    train = val = None
    if options.precision == "int8":
        if not (data or config.TRAIN.DATASETS):
            raise InputError(
                "int8 is calibrated on training images, which these weights lack. Give --data, a labelled set."
            )
        train = read("train")
    is_asked = should_score or (should_score is None and bool(data))
    if (is_asked or (should_score is None and options != OnnxOptions())) and not config.MODEL.RPN_ONLY:
        try:
            val = read("val")
        except InputError as error:
            if is_asked:
                raise
            log.info(f"The file will not be scored. {first_line(error)}")
    summary = write_onnx(model, weights, path, frame, options.precision, train)
    runner = OnnxRunner(path.read_bytes(), config)
    measured = [latency(runner)]
    if val is not None:
        measured.append(scores_beside(runner, InferenceRunner(model, start_runtime(Hardware())), val))
    elif options.precision == "int8":
        log.warning("What quantising cost is not known, since the file was not scored. Run `rcnn eval` on it.")
    for figures, sentence in measured:
        summary |= figures | {"notes": [*summary["notes"], sentence]}
    return summary
