"""`rcnn convert`."""

from typing import Annotated

from typer import Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table, say
from rcnn_cli.files.outputs import results_folder


def convert(
    format: Annotated[o.Formats, Option("--format", metavar="|".join(o.Formats), help="The format to write.")],
    overrides: o.Overrides = None,
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    output: o.Output = None,
    as_json: o.Json = False,
) -> None:
    """Write a COCO, YOLO, Pascal VOC or LabelMe data set as COCO or YOLO, with a copy of its images.

    It keeps the splits, and warns of whatever the format cannot hold.

    \b
    Example:
      rcnn convert --data my_data --format yolo -o my_data_yolo
    """
    from rcnn_cli.data.convert import write
    from rcnn_cli.data.sources.locate import data_settings

    config = o.request_of(None, overrides, data_settings(data, val, images, exif)).build()
    with results_folder(output, config.OUTPUT_DIR, "convert", write.WRITTEN) as folder:
        summary = write.convert(config, format.value, folder)
    if as_json:
        print_json(summary)
    else:
        rows = [[split, *(f"{count:,}" for count in counts.values())] for split, counts in summary["splits"].items()]
        print_table(["read", "images", "objects"], rows)
        say(f"Written as {format.name}: {folder}")
