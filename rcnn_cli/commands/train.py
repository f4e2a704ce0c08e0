"""`rcnn train`."""

import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_scores, say
from rcnn_cli.files.outputs import results_folder
from rcnn_cli.messages import RunError, counted, log


def train(
    overrides: o.Overrides = None,
    cfg: o.Cfg = "finetune",
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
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
    from rcnn_cli.data.sources.locate import data_settings

    request = o.request_of(cfg, overrides, data_settings(data, val, images, exif))
    output_dir = request.build().OUTPUT_DIR

    from rcnn_cli.runtime.device import Hardware
    from rcnn_cli.training import launch, setup
    from rcnn_cli.training.diagnostics import Divergence
    from rcnn_cli.training.run_folder import RunFolder

    hardware = Hardware(device, precision.value, plain)
    started = []
    with ExitStack() as stack:

        def prepare() -> setup.Job | dict[str, Any]:
            folder = RunFolder(stack.enter_context(results_folder(output, output_dir, "train")))
            stack.enter_context(folder.locked())
            job = setup.prepare(request, folder)
            started.append(folder.path)
            return job

        try:
            result = launch.train(prepare, hardware, processes)
        except KeyboardInterrupt:
            log.info("Interrupted." + (f" {_how_to_resume(started[0], output)}" if started else ""))
            raise
        except (RunError, OSError) as error:
            if started and not isinstance(error, Divergence):
                error.add_note(_how_to_resume(started[0], output))
            raise
    if result is not None:  # under torchrun, only the first process has one
        (print_json if as_json else _print)(result)


def _how_to_resume(folder: Path, output: Path | None) -> str:
    words = ["rcnn", *sys.argv[1:], *([] if output else ["-o", str(folder)])]
    return f"To resume:\n  {shlex.join(words)}"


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
