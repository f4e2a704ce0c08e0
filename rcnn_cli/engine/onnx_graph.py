"""A detector as an ONNX graph, from a picture of any size to its detections.

The network is traced from `Detector.detect` on a canvas of unknown size. What comes before it makes sizes out of
arithmetic, which tracing cannot follow, so that part is written in ONNX's own text.
"""

from typing import Any

import onnx
import torch
from onnxscript import opset18 as op
from torch import Tensor, nn
from torchvision.ops import roi_align

from rcnn_cli.config.schema import Config
from rcnn_cli.data.batches import Batch
from rcnn_cli.model.detector import Detector
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid

OPSET = 18
_BETWEEN = ["pixels", "sizes", "own_sizes", "scales"]

# `fit` and `interpolate` of data/resize.py. Pairs are (height, width) here. Each gives `size`, `scale` and `resized`.
_PER_AXIS = """
    exact = Mul(own, least_factor)
    nudged = Add(exact, nudge)
    whole = Floor(nudged)
    size = Max(whole, one)
    scale = Div(size, own)
    shape = Cast<to=7>(size)
"""
_RESIZES = {
    "one_scale": """
        reach = Mul(wanted, longer)
        rounded_reach = Round(reach)
        too_long = Greater(rounded_reach, max_side)
        factor = Where(too_long, capped, wanted)
        scale = Concat<axis=0>(factor, factor)
        exact = Mul(own, scale)
        rounded = Round(exact)
        size = Max(rounded, one)
        shape = Cast<to=7>(size)
        # Resize floors the size, so it gets some more of the edge, and the excess is cut off.
        cell = Div(one, scale)
        spare = Add(cell, one)
        whole_spare = Cast<to=7>(spare)
        edge = Concat<axis=0>(origin, whole_spare)
        widened = Pad<mode="edge">(planes, edge, , spatial)
        float_scale = Cast<to=1>(scale)
        all_scales = Concat<axis=0>(unscaled, float_scale)
        larger = Resize<mode="linear">(widened, , all_scales)
        resized = Slice(larger, origin, shape, spatial)
    """,
    "floored": _PER_AXIS
    + """
        whole_shape = Concat<axis=0>(leading, shape)
        resized = Resize<mode="linear">(planes, , , whole_shape)
    """,
    "eight_bit": _PER_AXIS
    + """
        # Pillow, which does the shrinking, rounds after each axis.
        new_height, new_width = Split<num_outputs=2>(shape)
        own_height = Shape<end=1>(image)
        half_shape = Concat<axis=0>(leading, own_height, new_width)
        across = Resize<mode="linear", antialias=1, exclude_outside=1>(planes, , , half_shape)
        raised = Add(across, half)
        rounded_across = Floor(raised)
        shrinks = Less(least_factor, one)
        halfway = Where(shrinks, rounded_across, across)
        whole_shape = Concat<axis=0>(leading, shape)
        down = Resize<mode="linear", antialias=1, exclude_outside=1>(halfway, , , whole_shape)
        raised_down = Add(down, half)
        resized = Floor(raised_down)
    """,
}
# `to_eight_bits` of data/levels.py, for a model that has a PIXEL_RANGE.
_FROM_LEVELS = """
    is_missing = IsNaN(image)
    known = Where(is_missing, low, image)
    clipped = Clip(known, low, high)
    above_low = Sub(clipped, low)
    exact_greys = Div(above_low, per_grey)
    whole_greys = Round(exact_greys)
    greys = Expand(whole_greys, rgb)
"""
_FEEDING = """
    <ir_version: {ir_version}, opset_import: ["": {opset}]>
    feeding ({image_type} image)
        => (float[1,3,?,?] pixels, float[1,2] sizes, float[1,2] own_sizes, float[1,2] scales)
    <
        double[1] short_side = {{{short_side}}}, double[1] max_side = {{{max_side}}}, double[1] one = {{1}},
        double[1] nudge = {{{nudge}}}, int64[1] multiple = {{{multiple}}}, int64[3] channels = {{{channels}}},
        float[3,1,1] mean = {{{mean}}}, float[3,1,1] std = {{{std}}},
        float low = {{{low}}}, float high = {{{high}}}, float per_grey = {{{per_grey}}}, int64[3] rgb = {{1, 1, 3}},
        float half = {{0.5}}, float[2] unscaled = {{1, 1}},
        int64[1] first = {{0}}, int64[2] origin = {{0, 0}}, int64[2] spatial = {{2, 3}}, int64[2] leading = {{1, 3}},
        int64[1,2] swapped = {{1, 0}}
    >
    {{
        own_shape = Shape<end=2>(image)
        own = Cast<to=11>(own_shape)
        shorter = ReduceMin(own)
        longer = ReduceMax(own)
        wanted = Div(short_side, shorter)
        capped = Div(max_side, longer)
        least_factor = Min(wanted, capped)
        {eight_bits}
        by_channel = Transpose<perm=[2, 0, 1]>(greys)
        ordered = Gather(by_channel, channels)
        floats = Cast<to=1>(ordered)
        planes = Unsqueeze(floats, first)
        {resize}
        centred = Sub(resized, mean)
        normalised = Div(centred, std)
        negated = Neg(shape)
        lacking = Mod(negated, multiple)
        padding = Concat<axis=0>(origin, lacking)
        pixels = Pad(normalised, padding, , spatial)
        size_pair = Gather(size, swapped)
        sizes = Cast<to=1>(size_pair)
        own_pair = Gather(own, swapped)
        own_sizes = Cast<to=1>(own_pair)
        scale_pair = Gather(scale, swapped)
        scales = Cast<to=1>(scale_pair)
    }}
"""


def _feeding(config: Config, ir_version: int) -> onnx.ModelProto:
    rule = config.conventions.resize
    low, high = config.PIXEL_RANGE or (0, 255)
    text = _FEEDING.format(
        ir_version=ir_version,
        opset=OPSET,
        short_side=config.TEST.SCALE,
        max_side=config.TEST.MAX_SIZE,
        nudge=0.5 if rule == "eight_bit" else 0,
        multiple=config.pad_multiple,
        channels="2, 1, 0" if config.PIXEL_ORDER == "BGR" else "0, 1, 2",
        mean=", ".join(map(str, config.PIXEL_MEANS[0][0])),
        std=", ".join(map(str, config.PIXEL_STDS)),
        resize=_RESIZES[rule],
        image_type="float[height, width, colours]" if config.PIXEL_RANGE else "uint8[height, width, 3]",
        eight_bits=_FROM_LEVELS if config.PIXEL_RANGE else "greys = Identity(image)",
        low=low,
        high=high,
        per_grey=(high - low) / 255,
    )
    model = onnx.parser.parse_model(text)
    used = {name for node in model.graph.node for name in node.input}
    for unused in [constant for constant in model.graph.initializer if constant.name not in used]:
        model.graph.initializer.remove(unused)
    kept = {"image", *_BETWEEN}  # the rest must not clash with the network's names
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"feeding.{name}" for name in names]
    for constant in model.graph.initializer:
        constant.name = f"feeding.{constant.name}"
    return model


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
        self.model = model.settled(torch.float32).use(Kernels(roi_align=_roi_align))

    def forward(self, pixels: Tensor, sizes: Tensor, own_sizes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        unused = [sizes] * (len(Batch._fields) - len(_BETWEEN))
        found = self.model.detect(Batch(pixels, sizes, own_sizes, scales, *unused))
        real = found.valid[0].nonzero()[:, 0]
        outputs = (found.boxes, found.scores, found.labels, found.masks)
        return tuple(output[0, real] for output in outputs[: len(output_names(self.model.config))])


def output_names(config: Config) -> list[str]:
    return ["boxes", "scores", "labels", *["masks"] * config.MODEL.MASK_ON]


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
        input_names=_BETWEEN,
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
        _feeding(config, network.ir_version),
        network,
        [(name, name) for name in _BETWEEN],
        outputs=output_names(config),
        name="detector",
        producer_name="rcnn",
    )
