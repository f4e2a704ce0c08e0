"""Resizing, normalising and padding as ONNX operators.

Tracing cannot follow sizes that come from arithmetic, so this part of the graph is written in ONNX's own text. It does
not use ONNX's `Resize`, whose antialiasing few runtimes have. Each new row is a weighted sum of a few old ones instead.
"""

from string import Template

import onnx

from rcnn_cli.config.schema import Config
from rcnn_cli.inference.onnx_runner import InputShape

OPSET = 20  # the first with GELU as one operator; OpenCV crashes on its spelt-out form
NETWORK_INPUTS = ["pixels", "sizes", "own_sizes", "scales"]

# `resize_transform` of data/loading/transforms.py. Each rule gives `size` and `scale`. Pairs are (height, width) here.
_ONE_SCALE = """
    reach = Mul(wanted, longer)
    rounded_reach = Round(reach)
    too_long = Greater(rounded_reach, max_side)
    factor = Where(too_long, capped, wanted)
    scale = Concat<axis=0>(factor, factor)
    exact = Mul(own, scale)
    rounded = Round(exact)
    size = Max(rounded, one)
"""
_SCALE_PER_AXIS = """
    factor = Min(wanted, capped)
    exact = Mul(own, factor)
    nudged = Add(exact, nudge)
    whole = Floor(nudged)
    size = Max(whole, one)
    scale = Div(size, own)
"""
# Turns the rows of the matrix `${axis}_before` into those of `${axis}_after`. The filter is a triangle, which is
# bilinear interpolation at a radius of 1, and Pillow's antialiasing where it widens with the step between new rows.
_RESAMPLE = Template("""
    ${axis}_scale = Gather(float_scale, ${axis})
    ${axis}_length = Gather(float_size, ${axis})
    ${axis}_last = Gather(own_last, ${axis})
    ${axis}_step = Div(unit, ${axis}_scale)
    ${axis}_radius = Clip(${axis}_step, unit, widest)
    ${axis}_places = Range(half, ${axis}_length, unit)
    ${axis}_in_own = Mul(${axis}_places, ${axis}_step)
    ${axis}_free = Sub(${axis}_in_own, half)
    ${axis}_inside = Clip(${axis}_free, zero, ${axis}_last)
    ${axis}_centres = Unsqueeze(${axis}_inside, second)
    ${axis}_start = Sub(${axis}_centres, ${axis}_radius)
    ${axis}_outside = Floor(${axis}_start)
    ${axis}_span = Add(${axis}_radius, ${axis}_radius)
    ${axis}_end = Add(${axis}_span, unit)
    ${axis}_steps = Range(unit, ${axis}_end, unit)
    ${axis}_taps = Add(${axis}_outside, ${axis}_steps)
    ${axis}_clipped = Clip(${axis}_taps, zero, ${axis}_last)
    ${axis}_exists = Equal(${axis}_clipped, ${axis}_taps)
    ${axis}_offsets = Sub(${axis}_taps, ${axis}_centres)
    ${axis}_distances = Abs(${axis}_offsets)
    ${axis}_slope = Sub(${axis}_radius, ${axis}_distances)
    ${axis}_triangle = Relu(${axis}_slope)
    ${axis}_heights = Where(${axis}_exists, ${axis}_triangle, zero)
    ${axis}_total = ReduceSum(${axis}_heights, second)
    ${axis}_shares = Div(${axis}_heights, ${axis}_total)
    ${axis}_weights = Unsqueeze(${axis}_shares, second)
    ${axis}_indices = Cast<to=7>(${axis}_clipped)
    ${axis}_read = Gather(${axis}_before, ${axis}_indices)
    ${axis}_after = MatMul(${axis}_weights, ${axis}_read)
""")
# Pillow, which does the shrinking, rounds after each axis. Enlarging rounds once.
_ROUND_COLUMNS = """
    shrinks = Less(factor, one)
    raised_columns = Add(x_after, half)
    rounded_columns = Floor(raised_columns)
    columns = Where(shrinks, rounded_columns, x_after)
"""
_ROUND_ROWS = """
    raised_rows = Add(y_after, half)
    rows = Floor(raised_rows)
"""
# `to_eight_bits` of data/images/bit_depth.py, for a model that has a PIXEL_RANGE.
_FROM_LEVELS = """
    is_missing = IsNaN(floats)
    known = Where(is_missing, low, floats)
    clipped = Clip(known, low, high)
    above_low = Sub(clipped, low)
    exact_greys = Div(above_low, per_grey)
    whole_greys = Round(exact_greys)
    greys = Expand(whole_greys, rgb)
"""
_PREPROCESSING = """
    <ir_version: {ir_version}, opset_import: ["": {opset}]>
    feeding ({image_type} image)
        => (float[{batch},3,?,?] pixels, float[{batch},2] sizes, float[{batch},2] own_sizes, float[{batch},2] scales)
    <
        double[1] short_side = {{{short_side}}}, double[1] max_side = {{{max_side}}}, double[1] one = {{1}},
        double[1] nudge = {{{nudge}}}, int64[1] multiple = {{{multiple}}}, int64[3] channels = {{{channels}}},
        float[3,1,1] mean = {{{mean}}}, float[3,1,1] std = {{{std}}}, float widest = {{{widest}}},
        float low = {{{low}}}, float high = {{{high}}}, float per_grey = {{{per_grey}}}, int64[3] rgb = {{1, 1, 3}},
        float zero = {{0}}, float half = {{0.5}}, float unit = {{1}}, int64 y = {{0}}, int64 x = {{1}},
        int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] rest = {{-1}},
        int64[4] by_cell = {{0, -1, 3, {batch}}}, int64[2] corner = {{0, 0}}, int64[4] before = {{0, 0, 0, 0}},
        int64[{batch},2] swapped = {{{swapped}}}
    >
    {{
        floats = Cast<to=1>(image)
        {eight_bits}
        images = {batched}
        own_shape = Shape<start=1, end=3>(images)
        own = Cast<to=11>(own_shape)
        own_height = Gather(own, first)
        own_width = Gather(own, second)
        shorter = Min(own_height, own_width)
        longer = Max(own_height, own_width)
        wanted = Div(short_side, shorter)
        capped = Div(max_side, longer)
        {size_and_scale}
        float_size = Cast<to=1>(size)
        float_own = Cast<to=1>(own)
        float_scale = Cast<to=1>(scale)
        own_last = Sub(float_own, unit)

        # Runtimes transpose a matrix far faster than a tensor of more dimensions.
        lines = Flatten<axis=2>(images)
        by_column = Transpose(lines)
        width_shape = Shape<start=2, end=3>(images)
        columns_shape = Concat<axis=0>(width_shape, rest)
        x_before = Reshape(by_column, columns_shape)
        {along_x}
        height_shape = Shape<start=1, end=2>(images)
        strips_shape = Concat<axis=0>(rest, height_shape)
        strips = Reshape(columns, strips_shape)
        y_before = Transpose(strips)
        {along_y}
        cells = Reshape(rows, by_cell)
        resized = Transpose<perm=[3, 2, 0, 1]>(cells)

        ordered = Gather<axis=1>(resized, channels)
        centred = Sub(ordered, mean)
        normalised = Div(centred, std)
        shape = Cast<to=7>(size)
        excess = Mod(shape, multiple)
        complement = Sub(multiple, excess)
        lacking = Mod(complement, multiple)
        padding = Concat<axis=0>(before, corner, lacking)
        pixels = Pad(normalised, padding)
        sizes = Gather(float_size, swapped)
        own_sizes = Gather(float_own, swapped)
        scales = Gather(float_scale, swapped)
    }}
"""


def preprocessing_graph(config: Config, ir_version: int, frame: InputShape | None = None) -> onnx.ModelProto:
    """From `image` to the `NETWORK_INPUTS`. With no `frame`, it takes one picture of any size."""
    rule, batch = config.conventions.resize, frame.batch if frame else 1
    is_pillows = rule == "eight_bit"
    low, high = config.PIXEL_RANGE or (0, 255)
    any_size = ["height", "width", "colours" if config.PIXEL_RANGE else 3]
    dimensions = ", ".join(map(str, frame.shape if frame else any_size))
    text = _PREPROCESSING.format(
        ir_version=ir_version,
        opset=OPSET,
        image_type=f"{'float' if config.PIXEL_RANGE else 'uint8'}[{dimensions}]",
        eight_bits=_FROM_LEVELS if config.PIXEL_RANGE else "greys = Identity(floats)",
        batched="Identity(greys)" if frame else "Unsqueeze(greys, first)",
        size_and_scale=_ONE_SCALE if rule == "one_scale" else _SCALE_PER_AXIS,
        along_x=_RESAMPLE.substitute(axis="x") + (_ROUND_COLUMNS if is_pillows else "columns = Identity(x_after)"),
        along_y=_RESAMPLE.substitute(axis="y") + (_ROUND_ROWS if is_pillows else "rows = Identity(y_after)"),
        batch=batch,
        swapped=", ".join(["1, 0"] * batch),
        short_side=config.TEST.SCALE,
        max_side=config.TEST.MAX_SIZE,
        nudge=0.5 if is_pillows else 0,
        widest=1e9 if is_pillows else 1,
        multiple=config.pad_multiple,
        channels="2, 1, 0" if config.PIXEL_ORDER == "BGR" else "0, 1, 2",
        mean=", ".join(map(str, config.PIXEL_MEANS[0][0])),
        std=", ".join(map(str, config.PIXEL_STDS)),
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
            names[:] = [name if name in kept else f"feeding.{name}" for name in names]
    for constant in model.graph.initializer:
        constant.name = f"feeding.{constant.name}"
    return model
