"""`rcnn eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcnn_cli import api
from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_scores, say
from rcnn_cli.messages import InputError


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
    split: o.Split = o.Splits.VAL,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    tile: o.Tile = None,
    output: o.Output = None,
    device: o.Device = "auto",
    precision: o.Precision = o.Precisions.AUTO,
    plain: o.Plain = False,
    as_json: o.Json = False,
) -> None:
    """Score a model, or a file of detections, on annotated data.

    MODEL is a run's folder or any weights. A folder given to --data means its --split, and a json means that file. With
    no --data, a run is scored on its own data. With --detections, a run only lends its split.

    \b
    Examples:
      rcnn eval runs/mine
      rcnn eval runs/mine --split test
      rcnn eval runs/mine --data my_data/test.json TEST.SCALE 1000
      rcnn eval --detections results.json --data my_data/val.json
    """
    models, overrides = o.split_overrides(words)
    if len(models) > 1:
        raise InputError(f"{models[-1]} is one argument too many: give one model, then KEY VALUE pairs.")
    show = print_json if as_json else _print
    try:
        evaluation = api.evaluate(
            models[0] if models else None,
            val or data,
            split.value,
            detections=detections,
            threshold=threshold,
            official=official,
            cfg=cfg,
            overrides=o.settings_of(overrides, tile),
            images=images,
            exif=exif,
            output=output,
            device=device,
            precision=precision.value,
            plain=plain,
        )
    except api.UnmetExpectations as error:
        show(error.evaluation)
        raise
    show(evaluation)


def _print(evaluation: api.Evaluation) -> None:
    for each in [*evaluation.get("datasets", {}).values(), evaluation]:
        say("\n{model} on {data} ({split}):\n".format_map(each["scored"]))
        print_scores(each)
    say(f"Results, suspects.csv and report.html: {evaluation.folder}")
