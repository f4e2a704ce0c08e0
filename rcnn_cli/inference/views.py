"""Test-time augmentation: detecting in several views of an image, and merging what the heads find, as Detectron does.

A view is the image mirrored, at another scale, or stretched. Boxes merge before NMS. The masks and keypoints of the
final boxes are then predicted in views of their own. Few shapes repeat, so none of this is replayed as a CUDA graph.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from rcnn_cli.config.schema import Config, ViewsConfig
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import SampleSpec, example_of
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.data.loading.transforms import padded
from rcnn_cli.model.faster_rcnn import FasterRcnn
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections


class View(NamedTuple):
    short_side: int
    max_side: int
    flipped: bool = False
    stretch: float = 1.0  # a factor on the width


def uses_views(config: Config) -> bool:
    test, model = config.TEST, config.MODEL
    return (
        test.BBOX_AUG.ENABLED
        or (test.MASK_AUG.ENABLED and model.MASK_ON)
        or (test.KPS_AUG.ENABLED and model.KEYPOINTS_ON)
    )


def views_of(options: ViewsConfig, usual: View) -> Iterator[View]:
    """The usual view, and then those that `options` add."""
    yield usual
    if options.ENABLED:
        yield from [usual._replace(flipped=True)] * options.H_FLIP
        for scale in options.SCALES:
            yield from (View(scale, options.MAX_SIZE, flip) for flip in (False, True)[: 1 + options.SCALE_H_FLIP])
        for ratio in options.ASPECT_RATIOS:
            flips = (False, True)[: 1 + options.ASPECT_RATIO_H_FLIP]
            yield from (usual._replace(flipped=flip, stretch=ratio) for flip in flips)


class _ViewFeatures:
    """One view's features, and the way between its boxes and the image's."""

    def __init__(
        self, model: FasterRcnn, to_device: ToDevice, image: Image.Image, proposals: Array, view: View
    ) -> None:
        config = model.config
        self.view, self.offset = view, config.conventions.offset
        if view.stretch != 1:
            image = image.resize((max(1, round(view.stretch * image.width)), image.height), Image.Resampling.BILINEAR)
        self.width = image.width
        transform = SampleSpec(0, view.short_side, view.max_side, view.flipped).transform(image.size, config)
        example = example_of(image, transform, config)._replace(proposals=self.there(torch.tensor(proposals)).numpy())
        width, height = padded(transform.size, config.pad_multiple).tolist()
        self.batch: Batch = to_device(collate([example], (width, height)))
        self.pyramid: Pyramid = model.pyramid(self.batch)

    def there(self, boxes: Tensor) -> Tensor:
        return self._mirrored(self._stretched(boxes, self.view.stretch))

    def back(self, boxes: Tensor) -> Tensor:
        return self._stretched(self._mirrored(boxes), 1 / self.view.stretch)

    def rois(self, boxes: Tensor) -> Tensor:
        return box_ops.rescale(self.there(boxes), self.batch.scales[:, None], self.offset)

    def _stretched(self, boxes: Tensor, factor: float) -> Tensor:
        return boxes if factor == 1 else box_ops.rescale(boxes, boxes.new_tensor([factor, 1]), self.offset)

    def _mirrored(self, boxes: Tensor) -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(-1)
        return torch.stack([self.width - x2, y1, self.width - x1, y2], -1) if self.view.flipped else boxes


class TtaDetector:
    """A model's detections in one image, by the views that its config asks for."""

    def __init__(
        self, model: FasterRcnn, to_device: ToDevice, image: Image.Image, proposals: Array, usual: View
    ) -> None:
        self.model, self.test = model, model.config.TEST
        self.given = model, to_device, image, proposals
        self.usual = _ViewFeatures(*self.given, usual)  # the others' features are too large to keep

    def _shown(self, options: ViewsConfig) -> Iterator[_ViewFeatures]:
        views = views_of(options, self.usual.view)
        return (self.usual if view == self.usual.view else _ViewFeatures(*self.given, view) for view in views)

    def detect(self) -> Detections:
        found = self.model.with_masks_and_keypoints(self.usual.pyramid, self._boxes(), self.usual.batch)
        if self.model.mask_head and self.test.MASK_AUG.ENABLED:
            found.extras["masks"] = self._masks(found)
        if (head := self.model.keypoint_head) and self.test.KPS_AUG.ENABLED:
            found.extras["keypoints"] = head.points(self._heatmaps(found), found, self.usual.batch)
        return found

    def _boxes(self) -> Detections:
        model, options, boxes, scores = self.model, self.test.BBOX_AUG, [], []
        for shown in self._shown(options):
            proposals = model.rpn.propose(shown.pyramid, shown.batch, training=False)
            its_boxes, its_scores = model.box_head.scored_boxes(shown.pyramid, proposals, shown.batch)
            boxes.append(shown.back(its_boxes))
            scores.append(its_scores)
        merged = _merged(boxes, options.COORD_HEUR), _merged(scores, options.SCORE_HEUR)
        # NMS takes memory as the square of the RoIs, and nearly all of them are background.
        best = merged[1][0, :, 1:].amax(1)
        is_needed = (best > model.box_head.score_threshold) | (best == best.max())
        return model.box_head.select(*(each[:, is_needed] for each in merged))

    def _masks(self, found: Detections) -> Tensor:
        assert self.model.mask_head
        logits = []
        for shown in self._shown(self.test.MASK_AUG):
            each = self.model.mask_head(shown.pyramid, shown.rois(found.boxes), found.labels, found.valid)
            logits.append(each.flip(-1) if shown.view.flipped else each)
        match self.test.MASK_AUG.HEUR:
            case "SOFT_AVG":
                return torch.stack(logits).sigmoid().mean(0)
            case "SOFT_MAX":
                return torch.stack(logits).sigmoid().amax(0)
            case "LOGIT_AVG":
                return torch.stack(logits).mean(0).sigmoid()

    def _heatmaps(self, found: Detections) -> Tensor:
        assert self.model.keypoint_head
        options, twins = self.test.KPS_AUG, list(self.model.config.KRCNN.FLIP_IDX)
        is_large = box_ops.area(found.boxes)[..., None, None, None] >= options.AREA_TH
        total, count, highest = torch.tensor(0.0), torch.tensor(0), torch.tensor(-torch.inf)
        for shown in self._shown(options):
            maps = self.model.keypoint_head(shown.pyramid, shown.rois(found.boxes), found.valid)
            maps = maps[:, :, twins].flip(-1) if shown.view.flipped else maps
            growth = shown.view.short_side - self.usual.view.short_side if options.SCALE_SIZE_DEP else 0
            counts = torch.where(is_large, growth <= 0, growth >= 0)
            total, count = total + maps * counts, count + counts
            highest = maps.masked_fill(~counts, -torch.inf).maximum(highest)
        return highest if options.HEUR == "HM_MAX" else total / count


def _merged(by_view: list[Tensor], heuristic: str) -> Tensor:
    if heuristic == "UNION":
        return torch.cat(by_view, 1)
    return torch.stack(by_view).mean(0) if heuristic == "AVG" else by_view[0]
