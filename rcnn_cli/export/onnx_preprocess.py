"""Resizing, normalising and padding as ONNX operators.

Tracing cannot follow sizes that come from arithmetic, so this part of the graph is written in ONNX's own text.
"""

import onnx

from rcnn_cli.config.schema import Config

OPSET = 18
NETWORK_INPUTS = ["pixels", "sizes", "own_sizes", "scales"]
# `fit` and `interpolate` of data/loading/transforms.py. Pairs are (height, width) here.
# Each gives `size`, `scale` and `resized`.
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
# `to_eight_bits` of data/images/bit_depth.py, for a model that has a PIXEL_RANGE.
_FROM_LEVELS = """
    is_missing = IsNaN(image)
    known = Where(is_missing, low, image)
    clipped = Clip(known, low, high)
    above_low = Sub(clipped, low)
    exact_greys = Div(above_low, per_grey)
    whole_greys = Round(exact_greys)
    greys = Expand(whole_greys, rgb)
"""
_PREPROCESSING = """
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


def preprocessing_graph(config: Config, ir_version: int) -> onnx.ModelProto:
    rule = config.conventions.resize
    low, high = config.PIXEL_RANGE or (0, 255)
    text = _PREPROCESSING.format(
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
    kept = {"image", *NETWORK_INPUTS}  # the rest must not clash with the network's names
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"feeding.{name}" for name in names]
    for constant in model.graph.initializer:
        constant.name = f"feeding.{constant.name}"
    return model
