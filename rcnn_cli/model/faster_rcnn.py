"""The R-CNN family. `FasterRcnn` is figure 2 of its paper (Ren et al. 2015); the others drop or add a stage."""

from torch import Tensor

from rcnn_cli.config.schema import Config, TestConfig, TrainConfig
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.layers import KernelModule
from rcnn_cli.model.roi_heads.box_head import BoxHead
from rcnn_cli.model.roi_heads.mask_head import MaskHead, mask_targets
from rcnn_cli.model.roi_heads.postprocess import best_detections
from rcnn_cli.model.roi_heads.targets import roi_targets
from rcnn_cli.model.rpn.head import Rpn
from rcnn_cli.model.rpn.proposals import stored_proposals
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections, Proposals


class StoredProposals(KernelModule):
    """Takes the RPN's place in Fast R-CNN (Girshick 2015), whose proposals come from a file."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.offset = config.conventions.offset

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        return {}

    def propose(self, pyramid: Pyramid, batch: Batch, limits: TrainConfig | TestConfig) -> Proposals:
        return stored_proposals(batch, self.offset)


class FasterRcnn(Detector):
    """Two stages that share one set of features. With a mask head it is Mask R-CNN (He et al. 2017).

    image -> pyramid -> RPN -> proposals -> sampled RoIs -> box head -> loss_cls, loss_bbox
                           |                       '--------> mask head -> loss_mask
                           '-> loss_rpn_cls, loss_rpn_bbox
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rpn = StoredProposals(config) if config.stored_proposals else Rpn(config, self.fpn.channels)
        self.box_head = BoxHead(config, self.fpn.channels)
        self.mask_head = MaskHead(config, self.fpn.channels, self.box_head) if config.MODEL.MASK_ON else None

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config, match = self.config, self.kernels.match
        pyramid = self.pyramid(batch)
        losses = self.rpn.losses(pyramid, batch)
        proposals = self.rpn.propose(pyramid, batch, config.TRAIN)  # no gradient flows back through them
        sampled = roi_targets(proposals, batch, config, match, self.kernels.random_keys)
        losses |= self.box_head.losses(pyramid, sampled)
        if self.mask_head is not None:
            losses |= self.mask_head.losses(pyramid, mask_targets(sampled, batch, config, match))
        return losses

    def detect(self, batch: Batch) -> Detections:
        pyramid = self.pyramid(batch)
        proposals = self.rpn.propose(pyramid, batch, self.config.TEST)
        found = self.box_head.detect(pyramid, proposals, batch)
        if self.mask_head is None:
            return found
        rois = box_ops.rescale(found.boxes, batch.scales[:, None], self.config.conventions.offset)
        return found._replace(masks=self.mask_head(pyramid, rois, found.labels, found.valid).sigmoid())


class RpnOnly(Detector):
    """Its detections are its proposals, all of class 1."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rpn = Rpn(config, self.fpn.channels)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.rpn.losses(self.pyramid(batch), batch)

    def detect(self, batch: Batch) -> Detections:
        offset = self.config.conventions.offset
        boxes, scores, valid = self.rpn.propose(self.pyramid(batch), batch, self.config.TEST)
        boxes = box_ops.rescale(boxes, 1 / batch.scales[:, None], offset)
        boxes = box_ops.clip(boxes, batch.original_sizes[:, None], offset)
        return best_detections(boxes, scores, valid.long(), scores.shape[1], scores.amax(1))
