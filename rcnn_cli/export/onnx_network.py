"""A detector as an ONNX graph, from an image of any size to its detections.

The network is traced from `Detector.detect` on a canvas of unknown size. onnx_preprocess.py has what comes before it.
"""

from typing import Any

import onnx
import torch
from onnxscript import opset18 as op
from torch import Tensor, nn
from torchvision.ops import roi_align

from rcnn_cli.config.schema import Config
from rcnn_cli.export.onnx_preprocess import NETWORK_INPUTS, OPSET, preprocessing_graph
from rcnn_cli.model.detector import Detector
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch


def _nms(boxes: Any, valid: Any, limit: float) -> Any:
    """ONNX's operator wants scores and gives indices, so each box scores by its place."""
    count = op.Shape(valid, start=-1)
    lists = op.Reshape(valid, op.Concat(op.Constant(value_ints=[-1, 1]), count, axis=0))
    places = op.Cast(
        op.Range(op.Squeeze(count), op.Constant(value_int=0), op.Constant(value_int=-1)), to=onnx.TensorProto.FLOAT
    )
    scores = op.Mul(op.Cast(lists, to=onnx.TensorProto.FLOAT), places)
    limits = op.Constant(value_floats=[limit]), op.Constant(value_floats=[0.5])
    picks = op.NonMaxSuppression(
        op.Reshape(boxes, op.Concat(op.Constant(value_ints=[-1]), op.Shape(boxes, start=-2), axis=0)),
        scores,
        count,
        *limits,
    )
    kept = op.ScatterND(op.And(lists, op.Not(lists)), picks, op.GatherND(lists, picks))
    return op.Reshape(kept, op.Shape(valid))


def _roi_align(pyramid: Pyramid, windows: Tensor, levels: Tensor, bins: int, samples: int) -> Tensor:
    """An embedding bag exports as a loop over its bags, so this uses ONNX's own operator, a level at a time."""
    pooled = windows.new_zeros(windows.shape[1], pyramid.maps[0].shape[1], bins, bins)
    for level, features in enumerate(pyramid.maps):
        due = (levels[0] == level).nonzero()[:, 0]
        rois = nn.functional.pad(windows[0, due] + 0.5, (1, 0))
        pooled = pooled.index_put((due,), roi_align(features, rois, bins, sampling_ratio=samples, aligned=True))
    return pooled.permute(0, 2, 3, 1)[None]


class _Network(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model.fused_for_inference(torch.float32).with_kernels(Kernels(roi_align=_roi_align))

    def forward(self, pixels: Tensor, sizes: Tensor, original_sizes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        found = self.model.detect(Batch(pixels, sizes, original_sizes, scales))
        real = found.valid[0].nonzero()[:, 0]
        outputs = found._asdict() | found.extras
        return tuple(outputs[name][0, real] for name in output_names(self.model.config))


def output_names(config: Config) -> list[str]:
    return ["boxes", "scores", "labels", *["masks"] * config.MODEL.MASK_ON, *["keypoints"] * config.MODEL.KEYPOINTS_ON]


def onnx_model(model: Detector) -> onnx.ModelProto:
    config, step = model.config, model.config.pad_multiple
    height, width = (torch.export.Dim(name) for name in ("rows", "columns"))
    # Large enough that no level has a side of 1, which tracing would take to be always so.
    example = (torch.zeros(1, 3, -(-640 // step) * step, -(-896 // step) * step), *(torch.ones(1, 2) for _ in range(3)))
    canvas = {2: step * height, 3: step * width} if step > 1 else dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    with torch.no_grad():
        traced = torch.export.export(
            _Network(model).eval(),
            example,
            dynamic_shapes=(canvas, None, None, None),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    program = torch.onnx.export(
        traced,
        input_names=NETWORK_INPUTS,
        output_names=output_names(config),
        opset_version=OPSET,
        custom_translation_table={torch.ops.rcnn.nms.default: _nms},
        verbose=False,
    )
    assert program is not None
    network = program.model_proto
    for node in network.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return onnx.compose.merge_models(
        preprocessing_graph(config, network.ir_version),
        network,
        [(name, name) for name in NETWORK_INPUTS],
        outputs=output_names(config),
        name="detector",
        producer_name="rcnn",
    )
