"""`rcnn train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rcnn_cli import api
from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_scores, say
from rcnn_cli.messages import counted, log


def train(
    overrides: o.Overrides = None,
    cfg: o.Cfg = "finetune",
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    tile: o.Tile = None,
    output: o.Output = None,
    device: o.Device = "auto",
    precision: o.Precision = o.Precisions.AUTO,
    plain: o.Plain = False,
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="Processes to train in.  [default: one a GPU, up to NUM_GPUS]")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Check the data, train, and keep the best and the last weights.

    The same command with the same -o resumes.

    \b
    Examples:
      rcnn train --cfg demo
      rcnn train --data my_data -o runs/mine
      rcnn train --cfg finetune_small --data my_data SOLVER.EPOCHS 20
      rcnn train --data my_polygons MODEL.MASK_ON True
    """
    settings = o.settings_of(overrides, tile)
    try:
        run = api.train(
            data,
            cfg,
            output,
            settings,
            val=val,
            images=images,
            exif=exif,
            device=device,
            precision=precision.value,
            plain=plain,
            processes=processes,
        )
    except KeyboardInterrupt as interruption:
        log.info(" ".join(["Interrupted.", *getattr(interruption, "__notes__", [])]))
        raise
    if run is not None:  # under torchrun, only the first process has one
        (print_json if as_json else _print)(run.summary)


def _print(result: dict[str, Any]) -> None:
    if best := result.get("best_iterations"):
        say(f"\nThe best weights, from after {counted(best, 'iteration')}:\n")
    print_scores(result["metrics"])
    say(
        f"Trained {counted(result['iterations'], 'iteration')} in {result['seconds']:,.0f} s, "
        f"at {result['images_per_second']:.1f} images a second, evaluations aside."
    )
    say(f"Best weights: {result['weights']}")
    say(f"Report: {Path(result['weights']).with_name('report.html')}")
