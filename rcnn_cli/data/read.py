"""Reading and checking the data sets that a config names, before they are split or filtered for training."""

from collections.abc import Callable, Sequence
from typing import Literal

from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import check_boxes
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.images import check_images, image_paths
from rcnn_cli.data.checks.masks import check_masks
from rcnn_cli.data.dataset import Dataset, match_classes, union
from rcnn_cli.data.formats.any_format import read_annotations
from rcnn_cli.data.formats.proposals import with_proposals
from rcnn_cli.data.sources.locate import NO_DATA, Role, source_of
from rcnn_cli.messages import InputError, first_few

ImageNeed = Literal["needed", "if present"]
Reader = Callable[[Config, Role, int, Findings], Dataset]  # such as `read_checked`


def read_checked(
    config: Config, role: Role, index: int, findings: Findings, images: ImageNeed = "needed", literal: bool = False
) -> Dataset:
    """Read and check entry `index` of `TRAIN.DATASETS` or `TEST.DATASETS`. For `literal`, see `dataset_of`."""
    section = config.TRAIN if role == "TRAIN" else config.TEST
    source = source_of(section.DATASETS[index], config, role)
    with_masks = config.MODEL.MASK_ON and images == "needed"
    with_points = config.MODEL.KEYPOINTS_ON and images == "needed"
    dataset = read_annotations(source, config.EXIF, findings, with_masks, literal, with_points)
    if config.stored_proposals and images == "needed":
        if len(section.PROPOSAL_FILES) != len(section.DATASETS):
            raise InputError(
                f"{role}.PROPOSAL_FILES needs one file for each of {role}.DATASETS, because with neither "
                "MODEL.FASTER_RCNN nor RETINANET.RETINANET_ON the model is Fast R-CNN. "
                "`rcnn eval` of an RPN writes them."
            )
        dataset = with_proposals(dataset, section.PROPOSAL_FILES[index])
    # Even where only the boxes matter, the images can change how they are read, and give sizes that the file lacks.
    if images == "needed" or not dataset.images.sizes.all() or all(image_paths(dataset, source)[1]):
        dataset = check_images(dataset, source, config, role, findings)
    dataset = check_boxes(dataset, findings)
    return check_masks(dataset, findings) if with_masks else dataset


def read_training_files(
    config: Config, findings: Findings, images: ImageNeed = "needed", literal: bool = False
) -> Dataset:
    """Read and check all of `TRAIN.DATASETS`, and join them into one data set."""
    if not config.TRAIN.DATASETS:
        raise InputError(NO_DATA)
    parts = range(len(config.TRAIN.DATASETS))
    return union([read_checked(config, "TRAIN", index, findings, images, literal) for index in parts])


def labelled_as(dataset: Dataset, classes: Sequence[str], owner: str, findings: Findings) -> Dataset:
    """Relabel `dataset` to follow `classes`, matching by name. `owner` names where those come from, for messages."""
    dataset, known = dataset.with_names(match_classes(dataset.classes, classes)), set(classes)
    unknown = [name for name in dataset.annotated_classes() if name not in known]
    fix = f"Classes are matched by name, and those of {owner} are {first_few(classes, 12)}."
    findings.group("error", dataset.source, unknown, "annotated class", f"that {owner} lacks", fix)
    dataset = dataset.with_classes(classes)
    return dataset.with_objects(dataset.objects.labels > 0)
