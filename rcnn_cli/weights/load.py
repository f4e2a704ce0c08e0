"""Putting weights into a model: all of them for inference, and those that carry over for training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn_cli.config.architectures import body_of
from rcnn_cli.data.dataset import Dataset, match_classes
from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.messages import InputError, counted, first_few, log
from rcnn_cli.model.build import anchor_grid
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.parameter_groups import BODY
from rcnn_cli.weights.convert.infer_config import body_settings
from rcnn_cli.weights.convert.key_maps import in_first_stage
from rcnn_cli.weights.convert.tensor_layouts import with_res5_in_head
from rcnn_cli.weights.types import Tensors, Weights

_BY_CLASS = ("box_head.classes.", "box_head.deltas.", "mask_head.logits.", "classes.", "deltas.")
_BY_ANCHOR_OR_POINT = ("rpn.objectness.", "rpn.deltas.", "keypoint_head.logits.")
# What a file may hold and a model lack: any head, and the top of the backbone.
_HEADS = ("rpn.", "box_head.", "mask_head.", "keypoint_head.", "class_tower.", "box_tower.", "classes.", "deltas.")
_OPTIONAL = (*_HEADS, "fpn.", "body.res5.")
_IOUS = "FAST_RCNN.CASCADE_IOUS"


def load_whole(model: Detector, weights: Weights) -> None:
    own = model.state_dict()
    given = _placed(weights.tensors, own)
    # A model may leave a whole head unused, such as the masks, but not a part of one that it has.
    parts = {name.partition(".")[0] for name in own}
    extra = [
        name
        for name in given
        if name not in own and (name.partition(".")[0] in parts or not name.startswith(_OPTIONAL))
    ]
    _refuse_misfits(weights, own, given, list(own), [name for name in extra if not name.startswith("body.res5.")])
    model.load_state_dict({name: given[name] for name in own})
    log.info(f"Loaded a detector from {weights}.")
    # Stages that share a head have the same tensors however many they are, so nothing above has counted them.
    trained, run = 1 + len(_cascade_ious(weights)), 1 + len(model.config.FAST_RCNN.CASCADE_IOUS)
    if "box_head" in parts and run != trained:
        log.warning(f"{weights.source} was trained with {counted(trained, 'stage')}, but {_IOUS} makes it run {run}.")


def load_for_training(model: Detector, weights: Weights, classes: Sequence[str]) -> None:
    """The body must fit. A layer that the weights lack, or made for other classes or anchors, starts afresh."""
    own = model.state_dict()
    given = _placed(weights.tensors, own)
    shared = {name: tensor for name, tensor in given.items() if name in own}
    for_all_classes = ("box_head.deltas.",) * model.config.MODEL.CLS_AGNOSTIC_BBOX_REG
    by_class = [name for name in shared if _is_of(name, _BY_CLASS) and not _is_of(name, for_all_classes)]
    may_differ = _BY_ANCHOR_OR_POINT + for_all_classes
    kept = {
        name: tensor
        for name, tensor in shared.items()
        if name not in by_class and (tensor.shape == own[name].shape or not _is_of(name, may_differ))
    }
    needed = [
        name
        for name in own
        if name in kept or name.startswith("body.") or (name.startswith(BODY) and not weights.is_detector)
    ]
    extra = [name for name in given if name not in own and not name.startswith(_OPTIONAL)]
    _refuse_misfits(weights, own, kept, needed, extra)

    pairs = _same_classes(classes, weights.classes.names)
    anchors_per_cell = anchor_grid(model.config).anchors_per_cell
    counts = len(classes), len(weights.classes.names)
    for name in by_class:
        if (rows := _with_rows(name, own[name], shared[name], pairs, counts, anchors_per_cell)) is not None:
            kept[name] = rows
    model.load_state_dict(kept, strict=False)
    if not weights.is_detector:
        body = body_of(model.config)
        log.info(f"Loaded a {body.timm_name or f'ResNet-{body.depth}'} body from {weights}.")
        return
    afresh = list(dict.fromkeys(name.rpartition(".")[0] for name in own if name not in kept))
    log.info(
        f"Loaded a detector from {weights}. It knows {len(pairs)} of the {counted(len(classes), 'class')}"
        + (f"; {first_few(afresh)} start afresh." if afresh else ".")
    )
    if spare := {name.split(".")[2] for name in given if in_first_stage(name) != name and name not in own}:
        log.info(f"The model has no place for the last {counted(len(spare), 'stage')} of that cascade.")


def _is_of(name: str, layers: tuple[str, ...]) -> bool:
    """Return True if the tensor belongs to one of `layers`, in any stage of a cascade."""
    return in_first_stage(name).startswith(layers)


def _cascade_ious(weights: Weights) -> tuple[float, ...]:
    return next((tuple(layer[_IOUS]) for layer in reversed(weights.config) if _IOUS in layer), ())


def _same_classes(new: Sequence[str], old: Sequence[str]) -> list[tuple[int, int]]:
    """The new and the old label of each class that both have."""
    matched, old_labels = match_classes(new, old), {name: label for label, name in enumerate(old, 1)}
    return [(label, old_labels[matched[name]]) for label, name in enumerate(new, 1) if name in matched]


def _with_rows(
    name: str,
    fresh: Tensor,
    trained: Tensor,
    pairs: list[tuple[int, int]],
    counts: tuple[int, int],
    anchors_per_cell: int,
) -> Tensor | None:
    """`fresh`, with the rows of `trained` for each pair of a new label and an old one; None if nothing carries over."""
    is_retina = name.startswith(("classes.", "deltas."))
    width = 4 if "deltas." in name else 1
    outer, first = (
        (anchors_per_cell, 1) if is_retina else (1, 0)
    )  # RetinaNet's rows go by anchor, and skip the background
    if fresh.shape[1:] != trained.shape[1:]:
        return None
    rows_if_by_class = [outer * (count + 1 - first) * width for count in counts]
    if [len(fresh), len(trained)] != rows_if_by_class:
        return trained if trained.shape == fresh.shape else None
    if not pairs:
        return None
    merged = fresh.reshape(outer, -1, width, *fresh.shape[1:]).clone()
    rows = trained.reshape(outer, -1, width, *trained.shape[1:])
    for new, old in pairs if is_retina else [(0, 0), *pairs]:
        merged[:, new - first] = rows[:, old - first]
    return merged.reshape(fresh.shape)


def _placed(tensors: Tensors, own: Tensors) -> Tensors:
    return with_res5_in_head(tensors) if any(name.startswith("box_head.trunk.res5.") for name in own) else tensors


def _refuse_misfits(weights: Weights, own: Tensors, given: Tensors, needed: list[str], extra: list[str]) -> None:
    misfits = []
    for name in needed:
        if name not in given:
            misfits.append(f"{name} is missing")
        elif given[name].shape != own[name].shape:
            misfits.append(f"{name} is {list(given[name].shape)}, not {list(own[name].shape)}")
        elif not (given[name].isfinite().all() or torch.equal(given[name], own[name])):  # as an attention mask is
            misfits.append(f"{name} is not finite")
    if misfits := misfits + [f"{name} has no place" for name in extra]:
        raise InputError(f"{weights.source} does not fit the model: {first_few(misfits)}.\n{_advice(weights, misfits)}")


def _advice(weights: Weights, misfits: list[str]) -> str:
    if weights.own_parts:
        parts = first_few([f"{role}={name}" for role, name in weights.own_parts.items()])
        return f"It was trained from Python with {parts}. Pass the same."
    if misfits[0].startswith("body.") and "body.res2.0.convs.1.weight" in weights.tensors:
        overrides = " ".join(f"{name} {value}" for name, value in body_settings(weights.tensors).items())
        return f"Its body looks like {overrides}."
    if misfits[0].startswith("box_head.later.") and misfits[0].endswith(("is missing", "has no place")):
        shares = bool(_cascade_ious(weights)) and "box_head.later.0.classes.weight" not in weights.tensors
        return f'Its stages are those of {_IOUS} "{_cascade_ious(weights)}" FAST_RCNN.CASCADE_SHARES_HEAD {shares}.'
    return "Give the config that it was trained with, with --cfg."


def with_class_names_from(weights: Weights, dataset: Dataset, allow_spare: bool = False) -> Weights:
    """Weights that do not know their classes, with those of `dataset` if their maker would have numbered them so."""
    classes = weights.classes
    if classes.are_known:
        return weights
    by_id = {normalised_id(id): name for id, name in dataset.categories}
    in_order = tuple(dict.fromkeys(by_id.values())) if weights.origin == "Detectron" else dataset.classes
    if len(in_order) == len(classes.names):
        names = in_order
    elif allow_spare and weights.origin == "torchvision" and by_id.keys() <= set(classes.ids):
        names = tuple(by_id.get(id, name) for id, name in zip(classes.ids, classes.names))  # ids often serve as labels
    else:
        return weights
    log.info(f"{weights.source} does not name its classes. They are taken to be, in order: {first_few(names, 8)}.")
    return weights._replace(classes=classes._replace(names=names))
