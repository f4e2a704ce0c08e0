"""One split of a data set, in any format, as a COCO file's records and then as a `Dataset`."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from rcnn_cli.config.schema import Exif
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.file_names import path_parts
from rcnn_cli.data.formats import labelme, voc
from rcnn_cli.data.formats.coco import CocoCategory, dataset_of, read_coco_file
from rcnn_cli.data.formats.keypoints import with_keypoints
from rcnn_cli.data.formats.per_image import Records, Sheet, records_of, report_malformed, shapes_of
from rcnn_cli.data.formats.yolo import read_yolo
from rcnn_cli.data.formats.yolo_description import Description, find_description, find_names, read_description
from rcnn_cli.data.sources import file_tree as tree
from rcnn_cli.data.sources.folder_layouts import Source
from rcnn_cli.data.sources.label_folders import LabelFolder, label_folder, starts_as
from rcnn_cli.data.sources.pairing import pair_up
from rcnn_cli.data.sources.parts import DESCRIPTION_SUFFIXES, PartName, parse_part
from rcnn_cli.data.sources.yolo_layout import YoloLayout, class_names, label_files
from rcnn_cli.messages import InputError, first_few
from rcnn_cli.progress import Progress


def read_annotations(
    source: Source,
    exif: Exif,
    findings: Findings,
    with_masks: bool = False,
    literal: bool = False,
    with_points: bool = False,
) -> Dataset:
    """Read `source`, with its boxes and images not yet checked. For `literal`, see `dataset_of`."""
    records = read_records(source, exif, findings)
    dataset = as_dataset(records, source, findings, with_masks, literal=literal)
    return with_keypoints(dataset, records.file, findings) if with_points else dataset


def as_dataset(records: Records, source: Source, findings: Findings, with_masks: bool, **options: bool) -> Dataset:
    dataset = dataset_of(records.file, str(source.annotations), findings, with_masks, **options)
    if records.paths is None:
        return dataset
    return replace(dataset, images=replace(dataset.images, paths=np.array(records.paths, bytes)))


def read_records(source: Source, exif: Exif, findings: Findings) -> Records:
    whole, part = parse_part(source.annotations)
    if part is None:
        return _coco(whole)
    whole, name = whole.absolute(), str(source.annotations)
    image_folder = source.image_folder and source.image_folder.absolute()
    if not whole.is_dir():
        return _described(YoloLayout(whole), part, image_folder, exif, name, findings)
    folder = label_folder(whole, image_folder)
    _check_part(whole, part, folder.labels if folder else (), findings)
    assert folder  # or it would have no such part
    _report_leftovers(folder, findings)
    if folder.format == "YOLO":
        return _undescribed(folder, part, exif, name, findings)
    return _named_classes(folder, part, name, findings)


def _coco(path: Path) -> Records:
    try:
        return Records(read_coco_file(path))
    except InputError as error:
        if path.suffix.lower() in (".xml", ".txt", ".names") or starts_as("LabelMe", path):
            fix = "For YOLO, Pascal VOC or LabelMe labels, give the data set's folder."
            raise InputError(f"{path} is not a COCO json. {fix}") from error
        raise


def _check_part(whole: Path, part: PartName, parts: Iterable[PartName], findings: Findings) -> None:
    if part not in parts:
        raise InputError(f"{whole} has no `{part}` part. It has: {first_few(list(parts)) or 'no labels'}.")
    if part == "train" and "test" in parts:
        findings.add("note", str(whole), "it has a test split, which only `rcnn eval --split test` uses.")


def _described(
    layout: YoloLayout, part: PartName, image_folder: Path | None, exif: Exif, source: str, findings: Findings
) -> Records:
    """YOLO labels, found through a `.yaml` or `.data` file."""
    _check_part(layout.file, part, layout.places, findings)
    for remark in layout.remarks:
        findings.add("warning", str(layout.file), remark)
    pictures = layout.pictures(part, image_folder)
    root = layout.file.parent
    labels, spare = label_files(pictures, root, source, findings)
    if all(place.is_dir() for place in layout.places[part]):  # a list may well leave some out
        _report_orphans([file for file in spare if starts_as("YOLO", file)], root, source, findings)
    names = class_names(layout.file, layout.description)
    return read_yolo(list(zip(pictures, labels)), names, layout.description, root, exif, source, findings)


def _undescribed(folder: LabelFolder, part: PartName, exif: Exif, source: str, findings: Findings) -> Records:
    """YOLO labels with at most a file of class names, as labelImg and Label Studio leave them."""
    if lost := find_description(folder.root):
        findings.add("warning", str(lost), "the images that it names are not here, so the folder is read as it lies.")
    labels = folder.labels[part]
    paired = _paired(folder, {}, source, findings)
    _report_orphans([label for label in labels if label not in paired], folder.root, source, findings)
    pairs = [(paired[label], label) for label in labels if label in paired]
    pairs += [(picture, "") for picture in _unlabelled(folder, part, paired) + folder.listed.get(part, [])]
    pairs += [(str(folder.root / line), "") for line in folder.unknown.get(part, ())]
    files = find_names(folder.root, [label for some in folder.labels.values() for label in some])
    descriptions = [
        read_description(file) if file.suffix in DESCRIPTION_SUFFIXES else Description(names=file.name)
        for file in files
    ]
    names = [class_names(file, description) for file, description in zip(files, descriptions)] or [{}]
    if any(each != names[0] for each in names):
        raise InputError(f"{first_few(files)} name different classes. Keep one, in {folder.root}.")
    return read_yolo(pairs, names[0], next(iter(descriptions), Description()), folder.root, exif, source, findings)


def _named_classes(folder: LabelFolder, part: PartName, source: str, findings: Findings) -> Records:
    """Pascal VOC or LabelMe. They list no classes, so those are the names used in any split, in sorted order."""
    sheets = _sheets(folder, part, source, findings)
    everything = {file: sheet for other in folder.labels if other != part for file, sheet in _quietly(folder, other)}
    everything |= sheets
    paired = _paired(folder, {file: sheet.name for file, sheet in everything.items()}, source, findings)
    root = str(folder.root)
    for file, sheet in sheets.items():
        sheet.path = paired.get(file) or (labelme.embedded_picture(Path(file)) if folder.format == "LabelMe" else "")
        suffix = Path(sheet.path).suffix or Path("".join(path_parts(sheet.name)[-1:])).suffix
        sheet.name = tree.name_under(root, paired.get(file) or file.rpartition(".")[0] + suffix)
    fix = "Left out. To show the model that one has no objects, give it a label file with none."
    unlabelled = _unlabelled(folder, part, paired) + folder.listed.get(part, [])
    findings.group("warning", source, _names(unlabelled, folder.root), "image", "with no label file", fix)
    missing = [Sheet(line, []) for line in folder.unknown.get(part, ())]
    classes = sorted({str(shape.label) for shape in shapes_of(everything.values())})
    folds = Counter(name.casefold() for name in classes)
    alike, fix = [name for name in classes if folds[name.casefold()] > 1], "Each spelling is a class of its own."
    findings.group("warning", root, alike, "class name", "that differ only in case", fix)
    return records_of([*sheets.values(), *missing], [CocoCategory(id, name) for id, name in enumerate(classes, 1)])


def _quietly(folder: LabelFolder, part: PartName) -> Iterable[tuple[str, Sheet]]:
    return _sheets(folder, part, "", Findings()).items()


def _sheets(folder: LabelFolder, part: PartName, source: str, findings: Findings) -> dict[str, Sheet]:
    """Read a split's VOC or LabelMe files. Each sheet has the name that its file states, and no path yet."""
    is_voc = folder.format == "Pascal VOC"
    sheets, unreadable, malformed, skipped = dict[str, Sheet](), list[str](), list[str](), list[str]()
    with Progress("reading", len(folder.labels[part]), "label file") as progress:
        for file in folder.labels[part]:
            try:
                path = Path(file)
                sheets[file] = (
                    voc.read_voc(path, malformed) if is_voc else labelme.read_labelme(path, malformed, skipped)
                )
            except InputError as error:
                unreadable.append(str(error))
            progress.advance()
    shapes = list(shapes_of(sheets.values()))
    for shape in shapes:
        shape.label = unicodedata.normalize("NFC", str(shape.label))
    findings.group("error", source, unreadable, "label file", "that cannot be read", "Mend or remove them.")
    noun, form = ("object", voc.FORM) if is_voc else ("shape", labelme.FORM)
    report_malformed(malformed, len(shapes), noun, form, source, findings)
    findings.group("note", source, skipped, "shape", "with no area or no class", "Left out.")
    difficult = [shape.id for shape in shapes if shape.is_difficult]
    findings.group("note", source, difficult, "object", "marked `difficult`", "In scoring, neither right nor wrong.")
    return sheets


def _paired(folder: LabelFolder, stated: dict[str, str], source: str, findings: Findings) -> dict[str, str]:
    """Pair the label files of every split, so that none takes the picture of another."""
    labels = [*(label for some in folder.labels.values() for label in some), *folder.unsplit]
    return pair_up(
        str(folder.root), {label: stated.get(label, "") for label in labels}, folder.pictures, source, findings
    )


def _unlabelled(folder: LabelFolder, part: PartName, paired: dict[str, str]) -> list[str]:
    """Return the pictures with no label file in the folders that only this split's pictures are in."""
    own = set(folder.labels[part])
    folders = {tree.folder_part(picture) for label, picture in paired.items() if label in own}
    folders -= {tree.folder_part(picture) for label, picture in paired.items() if label not in own}
    taken = {*paired.values(), *(picture for some in folder.listed.values() for picture in some)}
    return [picture for picture in folder.pictures if picture not in taken and tree.folder_part(picture) in folders]


def _report_orphans(labels: list[str], root: Path, source: str, findings: Findings) -> None:
    findings.group("warning", source, _names(labels, root), "label file", "whose image is missing", "Left out.")


def _report_leftovers(folder: LabelFolder, findings: Findings) -> None:
    whole, fix = str(folder.root), f"Only the {folder.format} files are read, of which there are at least as many."
    findings.group("warning", whole, _names(folder.others, folder.root), "label file", "in another format", fix)
    findings.group("warning", whole, _names(folder.unsplit, folder.root), "label file", "in no split", "Left out.")


def _names(paths: list[str], root: Path) -> list[str]:
    return [tree.name_under(str(root), path) for path in paths]
