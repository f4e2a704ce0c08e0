"""`rcnn compare`."""

from typing import Annotated

from typer import Argument

from rcnn_cli import api
from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import MOST_CLASSES, print_json, print_table, say
from rcnn_cli.messages import InputError, percent, signed, span


def compare(
    words: Annotated[list[str] | None, Argument(metavar="A B [KEY VALUE]...", hidden=True)] = None,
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
    """Score A and B on the same images, and say whether they differ by more than chance.

    Each is a run's folder, any weights, or a COCO results file. With no --data, runs are scored on their own data.

    \b
    Examples:
      rcnn compare runs/first runs/second
      rcnn compare theirs.json runs/mine --data my_data/test.json
    """
    from rcnn_cli.evaluation.comparison import PAGE

    sources, overrides = o.split_overrides(words)
    if len(sources) != 2:
        raise InputError("Give two models or results files to compare, then any KEY VALUE pairs.")
    comparison = api.compare(
        sources[0],
        sources[1],
        val or data,
        split.value,
        cfg=cfg,
        overrides=o.settings_of(overrides, tile),
        images=images,
        exif=exif,
        output=output,
        device=device,
        precision=precision.value,
        plain=plain,
    )
    if as_json:
        print_json(comparison)
        return
    difference = comparison["difference"]
    classes = sorted(difference["per_class"].items(), key=lambda each: -abs(each[1]["AP"] or 0))[:MOST_CLASSES]
    others = [(f"all, {task}", difference[task]) for task in ("segm", "keypoints") if task in difference]
    say(f"\nA is {comparison['a']['scored']['model']}, and B is {comparison['b']['scored']['model']}.\n")
    print_table(
        ["class", "A", "B", "B less A", "95% interval", "better"],
        [
            [name, percent(row["a"]), percent(row["b"]), signed(row["AP"]), span(row, True), row["better"] or ""]
            for name, row in [("all", difference), *others, *classes]
        ],
    )
    say(comparison["verdict"])
    say(f"Every class, and the images where they differ most: {comparison.folder / PAGE}")
