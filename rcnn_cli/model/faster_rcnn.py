"""The R-CNN family. `FasterRcnn` is figure 2 of its paper (Ren et al. 2015); the others drop or add a stage.

docs/tour.md follows one image through this file. build.py makes the parts from a config.
"""

from torch import Tensor, nn

from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.coordinates import to_input_pixels, to_original_pixels
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.roi_heads.box_head import BoxHead
from rcnn_cli.model.roi_heads.keypoint_head import KeypointHead
from rcnn_cli.model.roi_heads.mask_head import MaskHead
from rcnn_cli.model.roi_heads.postprocess import best_detections
from rcnn_cli.model.roi_heads.targets import RoiTargets
from rcnn_cli.model.rpn.head import Rpn
from rcnn_cli.model.rpn.proposals import stored_proposals
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections, Proposals


class FasterRcnn(Detector):
    """Two stages that share one set of features. With a mask or keypoint head it is Mask R-CNN (He et al. 2017).

    image -> pyramid -> RPN -> proposals -> sampled RoIs -> box head -> loss_cls, loss_bbox
                         |        |              '--------> mask head -> loss_mask
                         |        '-----------------------> keypoint head -> loss_keypoints
                         '-> loss_rpn_cls, loss_rpn_bbox
    """

    def __init__(
        self,
        config: Config,
        body: Backbone,
        fpn: Neck,
        rpn: "Rpn | StoredProposals",
        box_head: BoxHead,
        mask_head: MaskHead | None,
        keypoint_head: KeypointHead | None = None,
    ) -> None:
        super().__init__(config, body, fpn)
        self.rpn, self.box_head, self.mask_head, self.keypoint_head = rpn, box_head, mask_head, keypoint_head

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        pyramid = self.pyramid(batch)
        rpn_losses = self.rpn.losses(pyramid, batch)
        proposals = self.rpn.propose(pyramid, batch, training=True)
        sampled = self.box_head.targets(proposals, batch)
        losses = rpn_losses | self.roi_losses(pyramid, sampled, batch)
        return losses | self.keypoint_head.losses(pyramid, proposals, batch) if self.keypoint_head else losses

    def roi_losses(self, pyramid: Pyramid, sampled: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """The losses of the heads that learn from the sampled RoIs. A subclass adds those of its own."""
        losses = self.box_head.losses(pyramid, sampled, batch)
        return losses if self.mask_head is None else losses | self.mask_head.losses(pyramid, sampled, batch)

    def detect(self, batch: Batch) -> Detections:
        pyramid = self.pyramid(batch)
        proposals = self.rpn.propose(pyramid, batch, training=False)
        detections = self.box_head.detect(pyramid, proposals, batch)
        return self.with_masks_and_keypoints(pyramid, detections, batch)

    def with_masks_and_keypoints(self, pyramid: Pyramid, found: Detections, batch: Batch) -> Detections:
        """Run the mask and keypoint heads on the final boxes, and put their outputs in the `extras`."""
        rois = to_input_pixels(found.boxes, batch, self.config.conventions.offset)
        extras = self.roi_outputs(pyramid, rois, found)
        if head := self.keypoint_head:
            extras["keypoints"] = head.points(head(pyramid, rois, found.valid), found, batch)
        return found._replace(extras=extras)

    def roi_outputs(self, pyramid: Pyramid, rois: Tensor, found: Detections) -> dict[str, Tensor]:
        """What further heads say of each detection, whose box in network-input pixels is in `rois` [B, D, 4]."""
        if self.mask_head is None:
            return {}
        return {"masks": self.mask_head(pyramid, rois, found.labels, found.valid).sigmoid()}


class StoredProposals(nn.Module):
    """Takes the RPN's place in Fast R-CNN (Girshick 2015), whose proposals come from a file."""

    def __init__(self, offset: int) -> None:
        super().__init__()
        self.offset = offset

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        return {}

    def propose(self, pyramid: Pyramid, batch: Batch, training: bool) -> Proposals:
        return stored_proposals(batch, self.offset)


class RpnOnly(Detector):
    """The first stage alone. Its detections are its proposals, all of class 1."""

    def __init__(self, config: Config, body: Backbone, fpn: Neck, rpn: Rpn) -> None:
        super().__init__(config, body, fpn)
        self.rpn = rpn

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.rpn.losses(self.pyramid(batch), batch)

    def detect(self, batch: Batch) -> Detections:
        offset = self.config.conventions.offset
        boxes, scores, valid = self.rpn.propose(self.pyramid(batch), batch, training=False)
        boxes = to_original_pixels(boxes, batch, offset)
        boxes = box_ops.clip(boxes, batch.original_sizes[:, None], offset)
        return best_detections(boxes, scores, valid.long(), scores.shape[1], scores.amax(1))
