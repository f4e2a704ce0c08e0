"""How well a config's anchors cover a data set's boxes, by the matcher that training uses.

Matching all of an image's quarter of a million anchors would take an hour on COCO. But the best place for an anchor of
a given shape is the cell nearest the box's centre, which bounds where a positive anchor can lie. So the matcher is
handed a short list that is sure to hold them all, and gives the same answer.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.transforms import padded
from rcnn_cli.debug.box_sizes import training_fits
from rcnn_cli.model.anchors import Anchors
from rcnn_cli.model.build import anchor_grid, anchor_rules
from rcnn_cli.model.rpn.targets import label_anchors
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.matching import match
from rcnn_cli.progress import Progress

_SLACK = 1e-3  # pixels, and relative IoU: far more than float32 can lose


class Boxes(NamedTuple):
    """The ground-truth boxes, resized as in training. Each field is [N, ...]."""

    rows: Array  # indices into the data set's `Objects`
    images: Array
    corners: Tensor
    sizes: Tensor  # of their resized images
    canvases: Array

    def some(self, which: Array) -> "Boxes":
        return Boxes(self.rows[which], self.images[which], self.corners[which], self.sizes[which], self.canvases[which])


class Coverage(NamedTuple):
    """How well the anchors match each of `Boxes`. Each field is [N]."""

    best_iou: Array
    positives: Array  # the number of positive anchors assigned to this box
    levels: Array  # the pyramid level of its best anchor, 0 for the finest; -1 if it overlaps none


def resized_boxes(dataset: Dataset, config: Config) -> Boxes:
    rows = np.flatnonzero(~dataset.objects.is_crowd)
    images = dataset.objects.images[rows]
    transform = training_fits(dataset, config)
    own = dataset.images.corners(dataset.objects.boxes_xywh[rows], images)
    boxes, scales, sizes = (
        torch.from_numpy(array).float() for array in (own, transform.scale[images], transform.size[images])
    )
    return Boxes(
        rows,
        images,
        box_ops.rescale(boxes, scales, config.conventions.offset),
        sizes,
        padded(transform.size[images], config.pad_multiple),
    )


class Reach:
    """The best IoU that each anchor shape can reach with each box, and where, without listing the anchors.

    The x and y axes are worked out separately, in tensors [N, levels, anchors_per_cell, xy].
    """

    def __init__(self, boxes: Boxes, config: Config) -> None:
        grid = anchor_grid(config)
        margin = anchor_rules(config).margin
        canvases, which = np.unique(boxes.canvases, axis=0, return_inverse=True)
        steps = torch.tensor([grid.steps(height, width) for width, height in canvases.tolist()])
        self.steps = steps[torch.from_numpy(which.ravel()), :, None]
        strides = torch.tensor([level.stride for level in grid.levels])
        self.last = (torch.from_numpy(boxes.canvases)[:, None, None] - 1) // strides[:, None, None]
        cells = grid.cell_anchors.double()
        objects = boxes.corners.double()[:, None, None]
        self.anchor_sides, self.box_sides = box_ops.sides(cells), box_ops.sides(objects)
        apart = (objects[..., :2] + objects[..., 2:] - cells[..., :2] - cells[..., 2:]) / 2
        self.centred = apart / self.steps  # the fractional cell index whose anchor would be centred on the box
        first = torch.zeros_like(self.centred)
        last = self.last.double().expand_as(self.centred)
        if margin >= 0:
            room = boxes.sizes[:, None, None] + margin + config.conventions.offset - cells[..., 2:]
            first = ((_SLACK - margin - cells[..., :2]) / self.steps).ceil().clamp(min=0)
            last = ((room - _SLACK) / self.steps).floor().minimum(last)
        distance = (self.centred.round().clamp(first, last) - self.centred).abs() * self.steps
        self.widest = self.anchor_sides.minimum(self.box_sides)
        self.touching = (self.anchor_sides + self.box_sides) / 2
        shared = ((self.touching - distance).clamp(min=0).minimum(self.widest) * (first <= last)).prod(3)
        self.areas = self.anchor_sides.prod(2) + self.box_sides.prod(3)
        self.best_iou = shared / (self.areas - shared)  # [N, levels, anchors_per_cell]; never an overestimate

    def windows(self, threshold: float) -> tuple[Tensor, Tensor]:
        """The first cell and the number of cells, along each axis, where an anchor could be positive for the box."""
        iou = self.best_iou.amax((1, 2), keepdim=True).clamp(max=threshold) * (1 - _SLACK)
        needed = (iou * self.areas / (1 + iou))[..., None] / self.widest.flip(3)
        radius = (self.touching - needed + _SLACK) / self.steps
        first = (self.centred - radius).ceil().clamp(min=0)
        last = (self.centred + radius).floor().minimum(self.last)
        return first.long(), ((last - first + 1).clamp(min=0) * (needed <= self.widest)).long()


def cover(boxes: Boxes, config: Config) -> Coverage:
    coverage = Coverage(*(np.zeros(len(boxes.rows), dtype) for dtype in (np.float32, np.int64, np.int64)))
    grid = anchor_grid(config)
    canvases, which = np.unique(boxes.canvases, axis=0, return_inverse=True)
    with Progress("matching", len(boxes.rows), "box") as progress:
        for number, (width, height) in enumerate(canvases.tolist()):
            anchors = grid(height, width)
            alike = np.flatnonzero(which.ravel() == number)
            by_image = np.split(alike, np.flatnonzero(np.diff(boxes.images[alike])) + 1)
            for start in range(0, len(by_image), 256):
                some = by_image[start : start + 256]
                firsts, extents = Reach(boxes.some(np.concatenate(some)), config).windows(
                    anchor_rules(config).positive_iou
                )
                lengths = [len(places) for places in some]
                for places, first, extent in zip(some, firsts.split(lengths), extents.split(lengths)):
                    listed = _shortlist(anchors, first.numpy(), extent.numpy())
                    found = _cover_image(boxes.some(places), anchors, listed, config)
                    for column, values in zip(coverage, found):
                        column[places] = values
                    progress.advance(len(places))
    return coverage


def _shortlist(anchors: Anchors, first: Array, extent: Array) -> Tensor:
    """The indices of the anchors in any of the windows."""
    box, level, in_cell = np.nonzero(extent.prod(3))
    left, top = first[box, level, in_cell].T
    columns, rows = extent[box, level, in_cell].T
    window = np.repeat(np.arange(len(box)), columns * rows)
    down, across = np.divmod(
        np.arange(len(window)) - (np.cumsum(columns * rows) - columns * rows)[window], columns[window]
    )
    starts = np.cumsum([0, *anchors.counts])
    widths = np.array(anchors.maps)[:, 1]
    cells = (top[window] + down) * widths[level[window]] + left[window] + across
    return torch.from_numpy(
        np.unique(np.append(starts[level[window]] + cells * anchors.anchors_per_cell + in_cell[window], 0))
    )


def _cover_image(boxes: Boxes, anchors: Anchors, listed: Tensor, config: Config) -> Coverage:
    count = len(boxes.rows)
    valid = torch.ones(1, len(boxes.rows), dtype=torch.bool)
    labels = label_anchors(anchors.boxes[listed], boxes.corners[None], valid, boxes.sizes[:1], anchor_rules(config))
    best = listed[labels.matches.is_best[0]]
    levels = torch.full((count,), -1)
    if len(best):
        chosen = match(boxes.corners[None], valid, anchors.boxes[best][None], valid.new_ones(1, len(best))).gt_index[0]
        levels = torch.where(labels.matches.gt_iou[0] > 0, anchors.locate(best[chosen]).level, -1)
    positives = torch.bincount(labels.matches.gt_index[labels.trained_positive], minlength=count)
    return Coverage(labels.matches.gt_iou[0].numpy(), positives.numpy(), levels.numpy())
