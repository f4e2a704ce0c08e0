"""A minibatch under Detectron's blob names, shapes and types.

The numbers come from the functions that training calls. Only the layout is made here: training never builds these wide
arrays, which are nearly all zeros.
"""

import json
import math

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.sampler import BatchSpec
from rcnn_cli.model.anchors import Anchors
from rcnn_cli.model.build import anchor_levels
from rcnn_cli.model.retinanet import RetinaTargets
from rcnn_cli.model.roi_heads.keypoint_head import KeypointTargets
from rcnn_cli.model.roi_heads.mask_head import MaskTargets
from rcnn_cli.model.roi_heads.targets import RoiTargets
from rcnn_cli.model.rpn.targets import RpnTargets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.roi_align import roi_levels
from rcnn_cli.structures import Batch, Proposals

Blobs = dict[str, Array]


def field_side(config: Config) -> int:
    """The side in pixels of Detectron's *field*, a square that holds any training image."""
    return math.ceil(config.TRAIN.MAX_SIZE / config.FPN.COARSEST_STRIDE) * config.FPN.COARSEST_STRIDE


def input_blobs(batch: Batch, config: Config) -> Blobs:
    data = {"data": batch.pixels.contiguous().numpy()}
    if config.stored_proposals:
        return data
    return data | {"im_info": torch.cat([batch.sizes.flip(1), batch.scales[:, 1:]], 1).numpy()}


def roidb_blob(dataset: Dataset, spec: BatchSpec, config: Config) -> Blobs:
    """Return the `roidb` blob: the annotations before resizing, as JSON text where Detectron has a pickle."""
    entries = []
    images = dataset.images
    offset = config.conventions.offset
    for sample in spec.samples:
        objects = dataset.objects_of(sample.image)
        width, height = images.sizes[sample.image].tolist()
        boxes = sample.transform((width, height), config).boxes(images.corners(objects.boxes_xywh, sample.image))
        entries.append(
            {
                "id": json.loads(images.ids[sample.image]),
                "file_name": images.names[sample.image],
                "width": width,
                "height": height,
                "flipped": sample.flipped,
                "boxes": (boxes - [0, 0, offset, offset]).tolist(),
                "gt_classes": objects.labels.tolist(),
                "class_names": [dataset.classes[label - 1] for label in objects.labels],
                "is_crowd": objects.is_crowd.tolist(),
                "seg_areas": objects.areas.tolist(),
            }
        )
    return {"roidb": np.array(json.dumps(entries))}


def _by_level(values: Tensor, anchors: Anchors) -> list[Tensor]:
    """Split `values` [B, A, D] into one map [B, anchors_per_cell * D, H, W] for each pyramid level."""
    levels = values.split(anchors.counts, 1)
    return [level.reshape(len(values), *size, -1).permute(0, 3, 1, 2) for level, size in zip(levels, anchors.maps)]


def anchor_states(targets: RpnTargets, anchors: Anchors) -> Tensor:
    """Return each anchor's label [B, A]: 1 for a sampled positive, 0 for a sampled negative, and -1 for the rest."""
    labels = torch.where(targets.valid, targets.positive.int(), -1)
    return labels.new_full((len(labels), len(anchors.ids)), -1).scatter_reduce(1, targets.indices, labels, "amax")


def rpn_blobs(targets: RpnTargets, anchors: Anchors, config: Config) -> Blobs:
    labels = anchor_states(targets, anchors)[..., None]
    deltas = torch.zeros(*labels.shape[:2], 4)
    deltas.scatter_add_(
        1, targets.indices[..., None].expand(-1, -1, 4), torch.where(targets.positive[..., None], targets.deltas, 0)
    )
    sampled = targets.valid.sum(1).clamp(min=1)[:, None, None]
    columns = {
        "rpn_labels_int32_wide": (labels, -1),
        "rpn_bbox_targets_wide": (deltas, 0),
        "rpn_bbox_inside_weights_wide": ((labels == 1).float().expand_as(deltas), 0),
        "rpn_bbox_outside_weights_wide": (((labels >= 0) / sampled).expand_as(deltas), 0),
    }
    maps = {name: _by_level(values, anchors) for name, (values, _) in columns.items()}
    blobs = {}
    for index, level in enumerate(anchor_levels(config)):
        side = max(level.map_length(field_side(config)), *anchors.maps[index])
        padding = [(0, 0), (0, 0), *((0, side - length) for length in anchors.maps[index])]
        for name, (_, fill) in columns.items():
            blobs[name + level.suffix] = np.pad(maps[name][index].contiguous().numpy(), padding, constant_values=fill)
    return blobs


def retina_states(targets: RetinaTargets) -> Tensor:
    """Return each anchor's label [B, A]: its class, 0 for background, and -1 if it is ignored."""
    return torch.where(targets.valid, targets.labels, -1).int()


def retina_blobs(targets: RetinaTargets, anchors: Anchors, batch: Batch, config: Config) -> Blobs:
    states = retina_states(targets)
    classes = config.MODEL.NUM_CLASSES - 1
    background = ((states == 0).sum(1) + 1) * classes + targets.positives * (classes - 1)
    blobs = {"retnet_fg_num": targets.positives.sum()[None].float(), "retnet_bg_num": background.sum()[None].float()}
    for level, labels, deltas in zip(
        anchor_levels(config), _by_level(states[..., None], anchors), _by_level(targets.deltas, anchors)
    ):
        labels = labels[:, :, : level.map_length(batch.pixels.shape[2]), : level.map_length(batch.pixels.shape[3])]
        image, in_cell, y, x = (labels > 0).nonzero().T
        box = in_cell * classes + labels[image, in_cell, y, x] - 1 if config.RETINANET.CLASS_SPECIFIC_BBOX else in_cell
        blobs[f"retnet_cls_labels{level.suffix}"] = labels.contiguous()
        blobs[f"retnet_roi_bbox_targets{level.suffix}"] = deltas.unflatten(1, (-1, 4))[image, in_cell, :, y, x]
        blobs[f"retnet_roi_fg_bbox_locs{level.suffix}"] = torch.stack([image, 4 * box, y, x], 1).float()
    return {name: blob.numpy() for name, blob in blobs.items()}


def _rows(boxes: Tensor, valid: Tensor, config: Config) -> Tensor:
    """Return the valid boxes in Detectron's RoI layout [N, 5]: image index, x1, y1, x2, y2."""
    return torch.cat([valid.nonzero()[:, :1], box_ops.native_corners(boxes[valid], config.conventions.offset)], 1)


def proposal_blobs(proposals: Proposals, config: Config) -> Blobs:
    rois = _rows(proposals.boxes, proposals.valid, config)
    scores = proposals.scores[proposals.valid][:, None]
    return {"rpn_rois": rois.numpy(), "rpn_roi_probs": scores.numpy()}


def head_blobs(sampled: RoiTargets, masks: MaskTargets | None, points: KeypointTargets | None, config: Config) -> Blobs:
    valid = sampled.valid
    columns = 2 if config.MODEL.CLS_AGNOSTIC_BBOX_REG else config.MODEL.NUM_CLASSES
    column = sampled.box_labels[valid].clamp(max=columns - 1)[:, None]
    weights = ((column == torch.arange(columns)) & (column > 0)).float()[..., None].expand(-1, -1, 4)
    deltas = sampled.deltas[valid] * torch.tensor(config.MODEL.BBOX_REG_WEIGHTS)
    blobs = {
        "rois": _rows(sampled.rois, valid, config),
        "labels_int32": sampled.labels[valid].int(),
        "bbox_targets": torch.where(weights > 0, deltas[:, None], 0).flatten(1),
        "bbox_inside_weights": weights.flatten(1),
        "bbox_outside_weights": weights.flatten(1),
    }
    pooled = {"rois": sampled.rois[valid]}
    if masks is not None:
        sent = masks.valid.clone()
        # Detectron cannot run a head on no RoIs, so an image with no foreground sends one whose targets are ignored.
        sent[:, 0] |= ~sent.any(1) & valid[:, 0]
        blobs |= _mask_blobs(masks, sent, valid, config)
        pooled["mask_rois"] = masks.rois[sent]
    if points is not None:
        blobs |= _keypoint_blobs(points, config)
        pooled["keypoint_rois"] = points.rois[points.valid]
    for name, rois in pooled.items() if config.FPN.FPN_ON and config.FPN.MULTILEVEL_ROIS else ():
        levels = roi_levels(rois, config.FPN)
        blobs |= {
            f"{name}_fpn{level}": blobs[name][levels == level]
            for level in range(config.FPN.ROI_MIN_LEVEL, config.FPN.ROI_MAX_LEVEL + 1)
        }
        blobs[f"{name}_idx_restore_int32"] = levels.argsort(stable=True).argsort().int()
    return {name: blob.contiguous().numpy() for name, blob in blobs.items()}


def _mask_blobs(masks: MaskTargets, sent: Tensor, sampled: Tensor, config: Config) -> dict[str, Tensor]:
    classes = config.MODEL.NUM_CLASSES if config.MRCNN.CLS_SPECIFIC_MASK else 1
    is_own = (masks.labels[sent].clamp(max=classes - 1)[:, None] == torch.arange(classes)) & masks.valid[sent][:, None]
    has_mask = torch.nn.functional.pad(sent, (0, sampled.shape[1] - sent.shape[1]))
    return {
        "mask_rois": _rows(masks.rois, sent, config),
        "roi_has_mask_int32": has_mask[sampled].int(),
        "masks_int32": torch.where(is_own[..., None], masks.masks[sent].flatten(1)[:, None].int(), -1).flatten(1),
    }


def _keypoint_blobs(points: KeypointTargets, config: Config) -> dict[str, Tensor]:
    train, weights = config.TRAIN, points.counted[points.valid].float().view(-1, 1)
    most = train.IMS_PER_BATCH * train.BATCH_SIZE_PER_IM * train.FG_FRACTION * config.KRCNN.NUM_KEYPOINTS
    return {
        "keypoint_rois": _rows(points.rois, points.valid, config),
        "keypoint_locations_int32": points.cells[points.valid].int().view(-1, 1),
        "keypoint_weights": weights,
        "keypoint_loss_normalizer": weights.sum() / most,
    }
