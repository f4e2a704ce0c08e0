"""Converting a data set: reading all of it, and replacing an earlier conversion in the output folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.convert.parts import Files, Part, Record, classes_of, read_parts
from rcnn_cli.data.convert.to_coco import coco_files
from rcnn_cli.data.convert.to_yolo import yolo_files
from rcnn_cli.data.sources.parts import PARTS, parse_part
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.outputs import files_matching
from rcnn_cli.messages import InputError
from rcnn_cli.progress import Progress

Format = Literal["coco", "yolo"]
WRITERS = {"coco": coco_files, "yolo": yolo_files}
CVAT_FILE = "annotations/instances_default.json"
# All that would be read as part of the data set, so that nothing left from before can join it.
WRITTEN = (*(f"{part}.json" for part in PARTS), CVAT_FILE, "data.yaml", "images/**/*", "labels/**/*")


def convert(config: Config, format: Format, folder: Path) -> Record:
    """Write the config's data into `folder`, whose `WRITTEN` files the caller guards. Return what was written."""
    findings = Findings()
    parts = read_parts(config, findings)
    if findings.errors:
        findings.report()
    _require_apart(parts, folder)
    files = WRITERS[format](parts, findings)
    if config.EXIF == "stored" or (config.EXIF, format) == ("stretched", "coco"):
        findings.add(
            "warning", str(folder), f"the pictures are copied unchanged, so read it with --exif {config.EXIF}."
        )
    findings.report()
    write_files(files, folder)
    splits = {
        split: {
            "images": sum(len(part.dataset.images) for part in parts if part.split == split),
            "objects": sum(len(part.dataset.objects) for part in parts if part.split == split),
        }
        for split in dict.fromkeys(part.split for part in parts)
    }
    found = [finding._asdict() for finding in findings.found]
    return {"folder": str(folder), "splits": splits, "classes": list(classes_of(parts)), "findings": found}


def _require_apart(parts: Sequence[Part], folder: Path) -> None:
    """An earlier conversion is ours to replace, but not while it is what is being read."""
    target = folder.resolve()
    for part in parts:
        source = parse_part(Path(part.dataset.source))[0].resolve()
        pictures = {parent.resolve() for parent in {path.parent for path in part.picture_paths()}}
        if target in (source, source.parent if source.is_file() else None) or any(
            each.is_relative_to(target / name) for each in pictures for name in ("images", "labels")
        ):
            raise InputError(f"{folder} holds the data that is being converted. Give another folder with -o.")


def write_files(files: Files, folder: Path) -> None:
    """Replace whatever data set is in `folder`."""
    for earlier in files_matching(folder, WRITTEN):
        earlier.unlink()
    for parent in {(folder / name).parent for name in files}:
        parent.mkdir(parents=True, exist_ok=True)
    with Progress("writing", len(files), "file") as progress:
        # The files that make it a data set come last, and whole.
        for name, content in sorted(files.items(), key=lambda file: file[0] in WRITTEN):
            if isinstance(content, Path):
                shutil.copyfile(content, folder / name)
            elif name in WRITTEN:
                write_bytes(folder / name, content)
            else:
                (folder / name).write_bytes(content)
            progress.advance()
