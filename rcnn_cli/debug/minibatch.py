"""One training minibatch, made by the code that training runs, as blobs and as images."""

from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.loading.augment import augmented_example
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import training_example
from rcnn_cli.data.loading.sampler import BatchSpec
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.debug import detectron_blobs
from rcnn_cli.debug.detectron_blobs import field_side
from rcnn_cli.model.build import anchor_grid, anchor_rules
from rcnn_cli.model.coordinates import to_input_pixels
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.faster_rcnn import FasterRcnn, RpnOnly
from rcnn_cli.model.retinanet import retina_targets
from rcnn_cli.model.roi_heads.keypoint_head import keypoint_targets
from rcnn_cli.model.roi_heads.mask_head import MaskTargets, mask_targets
from rcnn_cli.model.roi_heads.targets import RoiTargets, roi_targets
from rcnn_cli.model.rpn.proposals import stored_proposals
from rcnn_cli.model.rpn.targets import rpn_targets
from rcnn_cli.report.drawing import BLUE, GREEN, RED, WHITE, Drawing, Labelled, class_colour, sheet
from rcnn_cli.structures import Proposals

_MOST_DRAWN = 256  # of one kind of box, in one image


class Minibatch:
    """One minibatch with its training targets.

    With `on_field`, anchors cover Detectron's square field (see `field_side`). Otherwise they cover the padded batch,
    as in training.
    """

    @torch.no_grad()
    def __init__(
        self, dataset: Dataset, spec: BatchSpec, config: Config, on_field: bool, model: Detector | None = None
    ) -> None:
        self.dataset = dataset
        self.config = config
        self.to_device = ToDevice(config, torch.device("cpu"))
        examples = [augmented_example(training_example, dataset, sample, config) for sample in spec.samples]
        self.batch = batch = self.to_device(collate(examples, spec.canvas))
        self.blobs = detectron_blobs.input_blobs(batch, config)
        self.states: Tensor | None = None  # [B, A]: above 0 for a positive anchor, and 0 for a negative one
        self.sampled: RoiTargets | None = None
        self.masks: MaskTargets | None = None
        self.proposals = stored_proposals(batch, config.conventions.offset) if config.stored_proposals else None
        if not config.stored_proposals:
            self._add_anchors(spec, on_field)
            if isinstance(model, FasterRcnn | RpnOnly):
                self._add_proposals(model)
        if self.proposals is not None and not config.MODEL.RPN_ONLY:
            self.sampled = roi_targets(self.proposals, batch, config.TRAIN, config.conventions.offset)
            if config.MODEL.MASK_ON:
                side = config.MRCNN.RESOLUTION
                self.masks = mask_targets(self.sampled, batch, side, config.TRAIN, config.conventions)
            points = None
            if config.MODEL.KEYPOINTS_ON:
                points = keypoint_targets(self.proposals, batch, config.KRCNN, config.TRAIN, config.conventions.offset)
            self.blobs |= detectron_blobs.head_blobs(self.sampled, self.masks, points, config)

    def _add_anchors(self, spec: BatchSpec, on_field: bool) -> None:
        config = self.config
        batch = self.batch
        width, height = spec.canvas
        self.grid = anchor_grid(config)
        side = max(field_side(config), width, height)
        self.anchors = (
            self.grid(side, side) if on_field and config.conventions.square_field else self.grid(height, width)
        )
        if config.RETINANET.RETINANET_ON:
            dense = retina_targets(self.anchors, batch, anchor_rules(config), config.conventions.retina)
            self.states = detectron_blobs.retina_states(dense)
            self.blobs |= detectron_blobs.retina_blobs(dense, self.anchors, batch, config)
        else:
            sparse = rpn_targets(self.anchors, batch, anchor_rules(config), config.TRAIN)
            self.states = detectron_blobs.anchor_states(sparse, self.anchors)
            self.blobs |= detectron_blobs.roidb_blob(self.dataset, spec, config) | detectron_blobs.rpn_blobs(
                sparse, self.anchors, config
            )

    def _add_proposals(self, model: FasterRcnn | RpnOnly) -> None:
        images = [self.batch.rows(image, image + 1) for image in range(len(self.batch.pixels))]  # to spare memory
        each = [model.rpn.propose(model.pyramid(image), image, training=True) for image in images]
        self.proposals = Proposals(*(torch.cat(parts) for parts in zip(*each)))
        self.blobs |= detectron_blobs.proposal_blobs(self.proposals, self.config)

    def pictures(self) -> Iterator[tuple[str, Image.Image]]:
        """Yield (file stem, image) for each visualisation of the anchors, ground truth and RoIs."""
        for image in range(len(self.batch.pixels)):
            backdrop = Image.fromarray(self.to_device.shown(self.batch.pixels[image]))
            drawing = Drawing(backdrop)
            backdrop = backdrop.point(lambda level: level * 0.6)  # darkened, so that thin lines show
            if self.states is not None:
                drawing.boxes(_some(self.anchors.boxes[self.states[image] > 0]), GREEN, opacity=170)
                yield f"image_{image}_levels", self._levels(backdrop, image, self.states[image])
            yield f"image_{image}", self._with_named_truth(drawing, image)
            if self.proposals is not None:
                yield f"image_{image}_rois", self._rois(backdrop, image, self.proposals)

    def _gt_boxes(self, image: int) -> list[list[float]]:
        boxes = to_input_pixels(self.batch.gt_boxes, self.batch, self.config.conventions.offset)
        return boxes[image][self.batch.gt_valid[image]].tolist()

    def _with_truth(self, panel: Drawing, image: int, title: str) -> Image.Image:
        panel.boxes(self._gt_boxes(image), WHITE, width=2)
        panel.text(0, 0, title)
        return panel.image

    def _with_named_truth(self, drawing: Drawing, image: int) -> Image.Image:
        boxes = self._gt_boxes(image)
        drawing.boxes(boxes, WHITE, width=2)
        for points in (self.batch.gt_keypoints[image] * torch.cat([self.batch.scales[image], torch.ones(1)])).numpy():
            if len(points):
                drawing.skeleton(points[:, :2], points[:, 2] > 0, self.config.KRCNN.SKELETON)
        rows, names = zip(boxes[:_MOST_DRAWN], self.batch.gt_labels[image].tolist()), self.dataset.classes
        drawing.labelled_boxes([Labelled(box, label, names[label - 1], colour=WHITE) for box, label in rows])
        return drawing.image

    def _levels(self, backdrop: Image.Image, image: int, states: Tensor) -> Image.Image:
        panels, counts = [], self.anchors.counts
        for level, boxes, some in zip(self.grid.levels, self.anchors.boxes.split(counts), states.split(counts)):
            panel = Drawing(backdrop, most=640)
            panel.boxes(_some(boxes[some == 0]), RED, opacity=120)
            panel.boxes(_some(boxes[some > 0]), GREEN)
            title = (
                f"stride {level.stride}: {(some > 0).sum():,} positive (green), {(some == 0).sum():,} negative (red)"
            )
            panels.append(self._with_truth(panel, image, title=title))
        return sheet(panels)

    def _rois(self, backdrop: Image.Image, image: int, proposals: Proposals) -> Image.Image:
        best = proposals.boxes[image][proposals.valid[image]][:100]
        panel = Drawing(backdrop, most=640)
        panel.boxes(best.tolist(), BLUE)
        panels = [self._with_truth(panel, image, title=f"the first {len(best)} proposals")]
        if self.sampled is not None:
            rois = self.sampled.rois[image]
            labels = self.sampled.labels[image]
            panel = Drawing(backdrop, most=640)
            foreground = labels > 0
            background = self.sampled.valid[image] & (labels == 0)
            panel.boxes(_some(rois[background]), RED, opacity=90)
            panel.boxes(_some(rois[foreground]), GREEN)
            title = f"sampled: {foreground.sum()} foreground (green), {background.sum()} background (red)"
            panels.append(self._with_truth(panel, image, title=title))
        if self.masks is not None:
            valid = self.masks.valid[image]
            panel = Drawing(backdrop, most=640)
            for roi, label, mask in zip(
                *(field[image][valid] for field in (self.masks.rois, self.masks.labels, self.masks.masks))
            ):
                panel.mask(mask.numpy(), class_colour(int(label)), roi.tolist())
            panels.append(self._with_truth(panel, image, title="mask targets"))
        return sheet(panels)


def _some(boxes: Tensor) -> list[list[float]]:
    return boxes[torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))[:_MOST_DRAWN]].tolist()
