"""`rcnn inspect-anchors`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table, say
from rcnn_cli.files.outputs import results_folder
from rcnn_cli.messages import InputError, counted, first_few, log

if TYPE_CHECKING:
    from rcnn_cli.config.schema import Config

_SMALL_GAIN = 0.05  # of the boxes


def inspect_anchors(
    overrides: o.Overrides = None,
    cfg: o.Cfg = "finetune",
    data: o.Data = None,
    images: o.Images = None,
    exif: o.Exif = None,
    suggest: Annotated[
        bool, Option("--suggest", help="Search for sizes and ratios that cover the data better.")
    ] = False,
    output: o.Output = None,
    as_json: o.Json = False,
) -> None:
    """Show a config's anchors, and how well they cover the data's boxes.

    The pictures need not be there.

    \b
    Examples:
      rcnn inspect-anchors --cfg e2e_faster_rcnn_R-50-FPN_1x
      rcnn inspect-anchors --data my_data --suggest
      rcnn inspect-anchors --cfg runs/mine
    """
    from rcnn_cli.config.validate import warn_of_unread_anchors
    from rcnn_cli.data.sources.locate import data_settings, has_training_data
    from rcnn_cli.debug.anchor_summary import describe_anchors

    config = o.request_of(cfg, overrides, data_settings(data, None, images, exif)).build()
    warn_of_unread_anchors(config)
    summary = describe_anchors(config)
    if suggest or has_training_data(config):
        with results_folder(output, config.OUTPUT_DIR, "anchors", ["anchors.png", "boxes.json"]) as folder:
            summary = _coverage(config, suggest, folder)
    elif config.FIT.ANCHORS:
        log.info("This config takes its anchors from the data. These are only the defaults: give --data.")
    (print_json if as_json else _print)(summary)


def _coverage(config: "Config", with_suggestion: bool, folder: Path) -> dict[str, Any]:
    from rcnn_cli.data.checks.boxes import for_training
    from rcnn_cli.data.checks.findings import Findings
    from rcnn_cli.data.fit_recipe import with_fitted_recipe
    from rcnn_cli.data.read import read_training_files
    from rcnn_cli.debug.anchor_coverage import cover, resized_boxes
    from rcnn_cli.debug.anchor_plot import plot_shapes
    from rcnn_cli.debug.anchor_search import suggest
    from rcnn_cli.debug.anchor_summary import describe_anchors, describe_coverage, each_box
    from rcnn_cli.files.atomic import write_json

    findings = Findings()
    dataset = for_training(read_training_files(config, findings, images="if present"), config, findings)
    findings.report()
    config = with_fitted_recipe(config, dataset)
    boxes = resized_boxes(dataset, config)
    if not len(boxes.rows):
        raise InputError(f"{dataset.source} has no usable boxes.")
    coverage = cover(boxes, config)
    plot_shapes(folder / "anchors.png", boxes, coverage, config)
    write_json(folder / "boxes.json", each_box(dataset, boxes, coverage))
    summary = describe_anchors(config)
    summary |= {"coverage": describe_coverage(dataset, boxes, coverage, config), "folder": str(folder)}
    if with_suggestion:
        overrides, matched = suggest(boxes, config, summary["coverage"]["matched"])
        summary["suggestion"] = {"overrides": overrides, "matched": matched}
    return summary


def _print(summary: dict[str, Any]) -> None:
    def numbers(values: list[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    levels = summary["levels"]
    names = [f"P{level['level']}" if level["level"] else "-" for level in summary["levels"]]
    rows = [
        [
            name,
            numbers(level["sizes"]),
            numbers(level["ratios"]),
            level["stride"],
            f"{level['field_size']}x{level['field_size']}",
            f"{level['anchors']:,}",
        ]
        for name, level in zip(names, levels)
    ]
    print_table(
        ["level", "sizes", "ratios", "stride", "field", "anchors"],
        [*rows, ["all", "", "", "", "", f"{summary['total_anchors']:,}"]],
        left=3,
    )
    print_table(
        ["cell anchors", "x1", "y1", "x2", "y2"],
        [
            [name, *(f"{side:.1f}" for side in box)]
            for name, level in zip(names, levels)
            for box in level["cell_anchors"]
        ],
    )
    if "coverage" in summary:
        _print_coverage(summary["coverage"])
        say(f"The plot, and each box's figures: {summary['folder']}")
    if suggestion := summary.get("suggestion"):
        words = [str(word).replace(" ", "") for override in suggestion["overrides"].items() for word in override]
        before, total = summary["coverage"]["matched"], summary["coverage"]["boxes"]
        gain = (
            f"These match {suggestion['matched']:,} boxes ({suggestion['matched'] / total:.1%}) in place of "
            f"{before:,} ({before / total:.1%}):"
        )
        say(f"\n{gain}\n  {shlex.join(words)}" if words else "\nNo other sizes and ratios match more boxes.")
        if words and suggestion["matched"] - before < _SMALL_GAIN * total:
            say("That is a small gain, so the present anchors will do.")


def _print_coverage(coverage: dict[str, Any]) -> None:
    for name in ("class", "size", "shape", "level"):
        rows = [
            [
                kind,
                f"{row['boxes']:,}",
                f"{row['matched'] / row['boxes']:.0%}",
                f"{row['unmatched']:,}",
                f"{row['mean_best_iou']:.2f}",
                f"{row['mean_positives']:.1f}",
            ]
            for kind, row in coverage[f"by_{name}"].items()
        ]
        print_table([f"by {name}", "boxes", "matched", "with no anchor", "best IoU", "positives"], rows)
    say(
        f"Of {counted(coverage['boxes'], 'box')}, {coverage['matched'] / coverage['boxes']:.0%} are matched: they have "
        f"an anchor with an IoU of {coverage['threshold']:g} or more. The rest learn from their best anchors.\n"
        "Faster R-CNN's COCO baseline matches about a third of COCO's boxes. With far fewer, try --suggest."
    )
    if unmatched := [f"{box['annotation']} in {box['file_name']}" for box in coverage["unmatched_boxes"]]:
        say(f"No anchor learns {counted(len(unmatched), 'box')}: {first_few(unmatched, 10)}.")
