"""`rcnn predict`."""

from typing import Annotated

from typer import Argument, Option

from rcnn_cli import api
from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table, say
from rcnn_cli.files.outputs import guard_outputs, results_folder
from rcnn_cli.messages import InputError, counted, first_few


def predict(
    words: Annotated[list[str] | None, Argument(metavar="MODEL PATH... [KEY VALUE]...", hidden=True)] = None,
    threshold: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SCORE",
            help="Leave out detections that score under this.  [default: the one that training suggested, else 0.5]",
        ),
    ] = None,
    pictures: Annotated[bool, Option(help="Draw the detections on a copy of each image.")] = True,
    every: Annotated[int, Option(min=1, metavar="N", help="Take one frame in so many, of a video, GIF or TIFF.")] = 1,
    format: Annotated[
        o.Formats | None,
        Option(metavar="|".join(o.Formats), help="Also write the detections as a data set, to be corrected by hand."),
    ] = None,
    cfg: o.ModelCfg = None,
    tile: o.Tile = None,
    output: o.Output = None,
    device: o.Device = "auto",
    precision: o.Precision = o.Precisions.AUTO,
    plain: o.Plain = False,
    as_json: o.Json = False,
) -> None:
    """Detect objects in images and videos, and write detections.json and pictures.

    MODEL is a run's folder or any weights. A PATH is an image, a video, or a folder of images and subfolders.
    Every page of a TIFF or GIF is an image. A damaged image is named, and the rest go on.

    \b
    Examples:
      rcnn predict runs/mine photos/ one_more.jpg --threshold 0.3 -o found
      rcnn predict runs/mine unlabelled/ --format yolo -o prelabels
      rcnn predict runs/mine clip.mp4 --every 5
    """
    from rcnn_cli.data.formats.coco_results import DETECTIONS
    from rcnn_cli.inference.inputs import find_pages
    from rcnn_cli.inference.outputs import PredictJob, drawing_paths, predict_files
    from rcnn_cli.inference.prelabels import PRELABELS, REVIEW, require_apart

    sources, overrides = o.split_overrides(words)
    if len(sources) < 2:
        raise InputError("Give a model, and then at least one image or folder.")
    request = api.request_of(cfg, o.settings_of(overrides, tile))
    with results_folder(output, request.build().OUTPUT_DIR, "predict", [DETECTIONS]) as folder:
        pages = find_pages(sources[1:], every)
        names = drawing_paths(pages, folder) if pictures else []
        if format:
            require_apart(pages, folder)
        with guard_outputs(folder, [*names, *(PRELABELS if format else ())]):
            predictor = api.load(
                sources[0], device, precision=precision.value, plain=plain, cfg=cfg, overrides=request.cli_overrides
            )
            threshold = predictor.threshold if threshold is None else threshold
            summary = predict_files(
                predictor, PredictJob(pages, names, folder, threshold, every, format.value if format else None)
            )
    if as_json:
        print_json(summary)
        return
    if summary["by_class"]:
        print_table(["class", "detections"], summary["by_class"].items())
    say(
        f"{counted(summary['detections'], 'detection')} scoring {threshold:.3g} or more in "
        f"{counted(summary['images'], 'image')}: {folder}"
    )
    if format:
        say(f"As a {format.name} data set: {summary['dataset']}")
        say(f"Label these first, as {REVIEW} ranks them: {first_few(summary['least_sure'])}.")
    if not summary["detections"]:
        say(f"The highest score was {summary['highest_score']:.2g}. --threshold sets the lowest to keep.")
