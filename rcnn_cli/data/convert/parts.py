"""The splits of a data set as `rcnn convert` reads them: checked, with the records that they were read from."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import check_boxes
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.images import check_images
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.formats.any_format import as_dataset, read_records
from rcnn_cli.data.formats.coco import CocoFile, normalised_id
from rcnn_cli.data.formats.keypoints import parse_keypoints
from rcnn_cli.data.formats.labelme import embedded_folder
from rcnn_cli.data.formats.per_image import Records
from rcnn_cli.data.sources import file_tree as tree
from rcnn_cli.data.sources.folder_layouts import Source, split_files, split_of
from rcnn_cli.data.sources.locate import NO_DATA, source_of
from rcnn_cli.data.sources.parts import PartName, is_whole_set
from rcnn_cli.files.paths import expand_home
from rcnn_cli.files.read import read_json
from rcnn_cli.messages import InputError

Record = dict[str, Any]
Files = dict[str, bytes | Path]  # by name in the output folder: the content, or the file to copy


class Part(NamedTuple):
    """One annotation file, or one split of a folder. `file` has the fields that a `Dataset` does not keep."""

    split: PartName
    dataset: Dataset
    file: Record

    @classmethod
    def of(cls, split: PartName, file: Record, paths: Sequence[str], source: Path) -> "Part":
        """From the content of a COCO file that needs no checks, where each image is, and a name for messages."""
        records = Records(msgspec.json.decode(msgspec.json.encode(file), type=CocoFile), list(map(os.fsencode, paths)))
        return cls(split, as_dataset(records, Source(source), Findings(), with_masks=True, all_classes=True), file)

    def picture_paths(self) -> list[Path]:
        return [Path(os.fsdecode(path)) for path in self.dataset.images.paths.tolist()]

    def mask_sizes(self) -> list[list[int]]:
        return list(self.dataset.images.mask_sizes.tolist())

    def keypoints(self, annotation: Record) -> list[float]:
        """Return an annotation's x, y and visibility for each point, or nothing if it has no keypoints."""
        numbers = parse_keypoints(msgspec.Raw(msgspec.json.encode(annotation.get("keypoints") or [])))
        if numbers is not None and len(numbers) % 3 == 0:
            return numbers
        raise InputError(
            f"{self.dataset.source}: the `keypoints` of annotation {annotation.get('id')} are not triples of numbers."
        )

    def image_records(self) -> list[Record]:
        by_id = {normalised_id(image["id"]): image for image in self.file["images"]}
        return [by_id[normalised_id(id)] for id in self.dataset.images.own_ids()]

    def object_records(self) -> list[Record]:
        return [self.file["annotations"][place] for place in self.dataset.objects.places.tolist()]

    def category_records(self) -> dict[str, Record]:
        by_id = {normalised_id(category["id"]): category for category in self.file.get("categories") or ()}
        return {name: by_id[normalised_id(id)] for name, id in self.dataset.category_ids().items()}


def read_parts(config: Config, findings: Findings) -> list[Part]:
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    sources = list(dict.fromkeys(_sources(config)))
    rest: PartName = "train" if any(split != "all" for split, _ in sources) else "all"
    return [_read(rest if split == "all" else split, source, config, findings) for split, source in sources]


def _sources(config: Config) -> Iterator[tuple[PartName, Source]]:
    for name in config.TRAIN.DATASETS:
        source = source_of(name, config, "TRAIN")
        if is_whole_set(path := expand_home(name)):
            files = split_files(path)
        else:
            files = {split_of(source.annotations) or "all": source.annotations}
        for split, file in files.items():
            if not (split == "val" and config.TEST.DATASETS):
                yield split, source._replace(annotations=file)
    for name in config.TEST.DATASETS:
        yield "val", source_of(name, config, "TEST")


def _read(split: PartName, source: Source, config: Config, findings: Findings) -> Part:
    records = read_records(source, config.EXIF, findings)
    dataset = as_dataset(records, source, findings, with_masks=True, all_classes=True)  # or YOLO's numbers would shift
    dataset = check_boxes(check_images(dataset, source, config, "TRAIN", findings), findings)
    is_coco = records.paths is None
    return Part(split, dataset, read_json(source.annotations, Record, "COCO") if is_coco else _plain(records.file))


def _plain(file: CocoFile) -> Record:
    plain: Record = json.loads(msgspec.json.encode(file))
    return plain


def classes_of(parts: Sequence[Part]) -> dict[str, Record]:
    """Return each class's category, in the order of the classes."""
    classes: dict[str, Record] = {}
    for part in parts:
        records = part.category_records()
        classes |= {name: records[name] for name in part.dataset.classes if name not in classes}
    return classes


def picture_names(parts: Sequence[Part], by_stem: bool) -> list[list[str]]:
    """Name each part's pictures within one folder: as they are named, less the folders that all of a part share.

    Different pictures of one name, or with `by_stem` of one stem, are told apart by their split or else a number.
    """
    owners: dict[str, object] = {}
    named, cache = [], str(embedded_folder())
    for part in parts:
        paths = [os.fsdecode(path) for path in part.dataset.images.paths.tolist()]
        shared = os.path.commonpath({tree.folder_part(path) for path in paths} - {cache} or {cache})
        names = []
        for written, path in zip(part.dataset.images.names.tolist(), paths):
            is_cached = tree.folder_part(path) == cache  # named by its checksum
            name = Path(tree.name_part(written) if is_cached else tree.name_under(shared, path))
            # With a label file for each, a picture that is listed twice needs two names.
            owner = object() if by_stem else path
            for candidate in _spellings(name, part.split):
                taken = (candidate.with_suffix("") if by_stem else candidate).as_posix().casefold()
                if owners.setdefault(taken, owner) == owner:
                    names.append(candidate.as_posix())
                    break
        named.append(names)
    return named


def _spellings(name: Path, split: str) -> Iterator[Path]:
    yield name
    yield name.with_name(f"{split}_{name.name}")
    for number in count(2):
        yield name.with_name(f"{split}_{number}_{name.name}")
