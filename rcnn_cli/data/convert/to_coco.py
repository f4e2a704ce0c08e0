"""A data set as COCO files: one json for each split, beside `images/`."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.convert.parts import Files, Part, Record, classes_of, picture_names
from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.data.segmentation import UNREADABLE, parse_mask


def coco_files(parts: Sequence[Part], findings: Findings) -> Files:
    """Fields that rcnn does not read, such as licences and attributes, are carried over as they are."""
    classes = classes_of(parts)
    ids = _kept_or_counted([category["id"] for category in classes.values()])
    categories = {name: category | {"id": id, "name": name} for id, (name, category) in zip(ids, classes.items())}
    names = picture_names(parts, by_stem=False)
    files: Files = {}
    for split in dict.fromkeys(part.split for part in parts):
        own = [(part, some) for part, some in zip(parts, names) if part.split == split]
        image_ids = iter(_kept_or_counted([id for part, _ in own for id in part.dataset.images.own_ids()]))
        images, annotations = list[Record](), list[Record]()
        for part, some in own:
            files |= {f"images/{name}": path for name, path in zip(some, part.picture_paths())}
            listed = [
                record | {"id": next(image_ids), "file_name": name, "width": width, "height": height}
                for record, name, (width, height) in zip(part.image_records(), some, part.mask_sizes())
            ]
            annotations += _annotations(part, listed, categories)
            images += listed
            objects, fix = (
                part.dataset.objects,
                "Written with `iscrowd`, which COCO's scores ignore, and `is_difficult`.",
            )
            findings.group("note", part.dataset.source, objects.ids[objects.is_difficult], "object", "difficult", fix)
        # pycocotools takes a match with the annotation 0 for no match.
        for annotation, id in zip(annotations, _kept_or_counted([each.get("id") for each in annotations], barred=0)):
            annotation["id"] = id
        content = {"images": images, "annotations": annotations, "categories": list(categories.values())}
        files[f"{split}.json"] = msgspec.json.encode({"info": {}, "licenses": []} | own[0][0].file | content)
    return files


def _kept_or_counted(ids: Sequence[float | str | None], barred: int | None = None) -> list[int]:
    """Keep ids that are distinct whole numbers, none of them `barred`. Otherwise count from 1."""
    whole = [number for id in ids if id is not None and isinstance(number := normalised_id(id), int)]
    return whole if len(set(whole) - {barred}) == len(ids) else list(range(1, len(ids) + 1))


def _annotations(part: Part, images: list[Record], categories: dict[str, Record]) -> list[Record]:
    objects, annotations = part.dataset.objects, []
    for row, record in enumerate(part.object_records()):
        annotation = record | {
            "image_id": images[objects.images[row]]["id"],
            "category_id": categories[part.dataset.classes[objects.labels[row] - 1]]["id"],
            "bbox": objects.boxes_xywh[row].round(8).tolist(),
            "area": float(objects.areas[row].round(8)),
            "iscrowd": int(objects.is_crowd[row] or objects.is_difficult[row]),
        }
        with suppress(*UNREADABLE):
            annotation["segmentation"] = parse_mask(objects.masks.row(row))
        if points := part.keypoints(record):
            annotation["keypoints"] = [int(number) if number % 1 == 0 else number for number in points]
            annotation.setdefault("num_keypoints", sum(visibility > 0 for visibility in points[2::3]))
        if isinstance(attributes := record.get("attributes"), dict) and annotation["bbox"] != record.get("bbox"):
            # CVAT's `rotation` is now part of the box, and must not be applied a second time.
            annotation["attributes"] = {name: value for name, value in attributes.items() if name != "rotation"}
        annotations.append(annotation)
    return annotations
