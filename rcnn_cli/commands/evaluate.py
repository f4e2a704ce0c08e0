"""`rcnn eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_scores, say
from rcnn_cli.files.outputs import results_folder
from rcnn_cli.messages import InputError, RunError


def evaluate(
    words: Annotated[list[str] | None, Argument(metavar="[MODEL] [KEY VALUE]...", hidden=True)] = None,
    detections: Annotated[
        Path | None, Option(metavar="FILE", help="Score this COCO results file in place of a model.")
    ] = None,
    official: Annotated[
        bool, Option("--official", help="Take AP and AR from pycocotools: the same, and slower.")
    ] = False,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", help="Take precision and recall at this score.  [default: the best F1's]")
    ] = None,
    cfg: o.ModelCfg = None,
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    output: o.Output = None,
    device: o.Device = "auto",
    precision: o.Precision = o.Precisions.AUTO,
    plain: o.Plain = False,
    as_json: o.Json = False,
) -> None:
    """Score a model, or a file of detections, on annotated data.

    MODEL is a run's folder or any weights. A folder given to --data means its validation split. With no --data, a run
    is scored on its own validation data. With --detections, a run only lends its split.

    \b
    Examples:
      rcnn eval runs/mine
      rcnn eval runs/mine --data my_data/test.json TEST.SCALE 1000
      rcnn eval --detections results.json --data my_data/val.json
    """
    from rcnn_cli.data.sources.locate import data_settings
    from rcnn_cli.data.splits.of_run import run_of
    from rcnn_cli.evaluation.options import ScoringOptions

    models, overrides = o.split_overrides(words)
    if len(models) > 1:
        raise InputError(f"{models[-1]} is one argument too many: give one model, then KEY VALUE pairs.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is a score from 0 to 1, and {threshold} is not.")
    model = models[0] if models else None
    if detections and model and not run_of(model):
        raise InputError(f"{model} is not a run, so it has no split for --detections. Give one or the other.")
    if detections and not cfg and (run := run_of(model)):
        cfg = str(run)
    request = o.request_of(cfg, overrides, data_settings(None, None, images, exif))
    output_dir = request.build().OUTPUT_DIR
    options = ScoringOptions(val or data or [], model or cfg, official, threshold)
    unmet = list[str]()
    if detections:
        from rcnn_cli.evaluation.score_file import score_file
        from rcnn_cli.report.html import METRICS, REPORT

        with results_folder(output, output_dir, "eval", [METRICS, REPORT]) as folder:
            figures = score_file(detections, request, options, folder)
    else:
        from rcnn_cli.evaluation.score_model import WRITTEN, score_model
        from rcnn_cli.runtime.device import Hardware

        hardware = Hardware(device, precision.value, plain)
        with results_folder(output, output_dir, "eval", WRITTEN) as folder:
            figures, unmet = score_model(model, request, options, hardware, folder)
    if as_json:
        print_json(figures)
    else:
        for each in [*figures.get("datasets", {}).values(), figures]:
            say("\n{model} on {data} ({split}):\n".format_map(each["scored"]))
            print_scores(each)
        say(f"Results and report.html: {folder}")
    if unmet:
        raise RunError("\n".join(unmet))
