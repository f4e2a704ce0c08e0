"""A detector as an ONNX graph. `Detector.detect` is traced, and preprocess.py has what comes before it."""

import ast
import logging
import sys
import warnings

import numpy as np
import onnx
import torch
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule
from torch import Tensor, nn

from rcnn_cli.config.schema import Config
from rcnn_cli.data.loading.transforms import padded, resize_transform
from rcnn_cli.export.onnx.kernels import TRANSLATIONS, onnx_kernels
from rcnn_cli.export.onnx.preprocess import NETWORK_INPUTS, OPSET, preprocessing_graph
from rcnn_cli.inference.onnx_runner import InputShape, output_names
from rcnn_cli.model.detector import Detector
from rcnn_cli.structures import Batch


class _Network(nn.Module):
    def __init__(self, model: Detector, dtype: torch.dtype, keeps_padding: bool) -> None:
        super().__init__()
        self.model = model.fused_for_inference(dtype).with_kernels(onnx_kernels(model.config.conventions))
        self.model.body.to(dtype)  # autocast would leave the norms of timm's networks with mixed types
        self.model.to(memory_format=torch.contiguous_format)  # ONNX has no strides, and others are slower to trace
        self.dtype, self.keeps_padding = dtype, keeps_padding

    def forward(self, pixels: Tensor, sizes: Tensor, original_sizes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        found = self.model.detect(Batch(pixels.to(self.dtype), sizes, original_sizes, scales))
        by_name = found._asdict() | found.extras | {"labels": torch.where(found.valid, found.labels, 0)}
        outputs = tuple(by_name[name] for name in output_names(self.model.config))
        if self.keeps_padding:
            return outputs
        real = found.valid[0].nonzero()[:, 0]
        return tuple(each[0].index_select(0, real) for each in outputs)


def onnx_model(model: Detector, frame: InputShape | None, dtype: torch.dtype) -> onnx.ModelProto:
    """With no `frame`, the graph takes one picture of any size, and gives as many detections as it finds."""
    for chatty in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    names = output_names(model.config)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _traced(_Network(model, dtype, keeps_padding=frame is not None).eval(), model.config, frame),
            input_names=NETWORK_INPUTS,
            output_names=names,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        network = _simplified(program.model)
        feeding = _simplified(ir.from_proto(preprocessing_graph(model.config, network.ir_version, frame)))
    joints = [(name, name) for name in NETWORK_INPUTS]
    return onnx.compose.merge_models(feeding, network, joints, outputs=names, name="detector", producer_name="rcnn")


def _traced(network: _Network, config: Config, frame: InputShape | None) -> torch.export.ExportedProgram:
    step, test = config.pad_multiple, config.TEST
    if frame:
        size = resize_transform(np.array(frame.size), test.SCALE, test.MAX_SIZE, config.conventions.resize).size
        canvas = None
    else:
        size = np.array([896, 640])  # large enough that no level has a side of 1, which would be taken as always so
        rows, columns = (torch.export.Dim(name) for name in ("rows", "columns"))
        canvas = {2: step * rows, 3: step * columns} if step > 1 else dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    (width, height), batch = padded(size, step).tolist(), frame.batch if frame else 1
    with torch.no_grad():
        return torch.export.export(
            network,
            (torch.empty(batch, 3, height, width), *(torch.ones(batch, 2) for _ in range(3))),
            dynamic_shapes=(canvas, None, None, None),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _simplified(model: ir.Model) -> onnx.ModelProto:
    """What pays of onnxscript's optimiser. Matching all its patterns would take as long as the tracing."""
    passes = ir.passes.common
    passes.InlinePass()(model)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize
    )
    rewriter.RewritePass([fuse_batchnorm_into_conv_rule])(model)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    for node in model.graph:  # named after its layer, and without the stack trace, which has this machine's paths
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = f"{max(scopes[:-1], key=len, default='')}/{node.name}"
        node.metadata_props.clear()
    proto: onnx.ModelProto = ir.to_proto(model)
    return proto
