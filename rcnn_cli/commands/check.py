"""`rcnn check`."""

from typing import Any

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table, say
from rcnn_cli.files.outputs import results_folder
from rcnn_cli.messages import InputError


def check(
    overrides: o.Overrides = None,
    cfg: o.Cfg = "finetune",
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    output: o.Output = None,
    as_json: o.Json = False,
) -> None:
    """Run the data checks of train alone, and summarise the data.

    It also draws some images with their boxes, and under MODEL.MASK_ON or MODEL.KEYPOINTS_ON their masks or
    keypoints. The counts for training are of what would be trained on.

    \b
    Example:
      rcnn check --data my_data
    """
    from rcnn_cli.config.validate import warn_of_unread_anchors
    from rcnn_cli.data.checks.findings import Finding, Findings
    from rcnn_cli.data.fit_config import fitted_to, warn_of_misfit
    from rcnn_cli.data.sources.locate import data_settings
    from rcnn_cli.data.splits.assign import read_data
    from rcnn_cli.data.splits.scored_sets import testing_set
    from rcnn_cli.debug.dataset_summary import contact_sheet, describe_data
    from rcnn_cli.report.drawing import save_image

    asked = o.request_of(cfg, overrides)
    config = asked.build()
    warn_of_unread_anchors(config)
    findings = Findings()
    summary: dict[str, Any] = {"train": None, "val": None, "test": None, "pictures": []}
    with results_folder(output, config.OUTPUT_DIR, "check", ["train.png", "val.png"]) as folder:
        try:
            request = asked._replace(cli_overrides=data_settings(data, val, images, exif) | asked.cli_overrides)
            found = read_data(request.build(), findings)
            splits = {"train": found.train, "val": found.val}
            test = testing_set(request.build(), findings)
            config = fitted_to(found.train, config, request)
            warn_of_misfit(found, config, findings)
        except InputError as error:
            splits, test = {}, None
            findings.found.append(Finding("error", str(error)))
        if test:
            summary["test"] = describe_data(test, config)
        for name, dataset in splits.items():
            summary[name] = describe_data(dataset, config)
            if sheet := contact_sheet(dataset):
                summary["pictures"].append(str(save_image(folder / f"{name}.png", sheet)))
    if as_json:
        print_json(summary | {"findings": [finding._asdict() for finding in findings.found]})
    elif splits:
        _print(summary)
    findings.report()


def _print(summary: dict[str, Any]) -> None:
    train, val = summary["train"], summary["val"]
    splits = [split for split in ("train", "val", "test") if summary[split]]
    counted = ["images", "boxes", "crowd", *["difficult"] * any(summary[split]["difficult"] for split in splits)]
    print_table(["", *splits], [[name, *(f"{summary[split][name]:,}" for split in splits)] for name in counted])
    for heading, counts in (("boxes by class", "boxes_by_class"), ("by size after resizing", "boxes_by_size")):
        rows = [
            [name, f"{count:,}", f"{count / max(1, train['boxes']):.0%}", f"{val[counts][name]:,}"]
            for name, count in train[counts].items()
        ]
        print_table([heading, "train", "share", "val"], rows)
    if summary["pictures"]:
        say(f"See that the boxes sit on their objects: {', '.join(summary['pictures'])}")
