"""The *neck*, which turns a backbone's maps into the levels that the heads read. Level `l` has a stride of `2 ** l`.

The usual one is the feature pyramid (FPN section 3), in which every level gets the meaning of the coarsest map and the
detail of its own.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from rcnn_cli.config.model_schema import FpnConfig
from rcnn_cli.messages import InputError
from rcnn_cli.model.layers import Conv, Norm, xavier


class Neck(nn.Module):
    """Gives a list of maps, the finest first, which all have `channels`. It is given the backbone's, and the pixels."""

    channels: int


class LastMap(Neck):
    """For a model with no pyramid, as in the Faster R-CNN paper: the heads read the backbone's last map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, maps: list[Tensor], pixels: Tensor) -> list[Tensor]:
        return maps[-1:]


class Fpn(Neck):
    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        levels: range,
        options: FpnConfig,
        norm: Norm,
        p6_from_pyramid: bool,
    ) -> None:
        """`channels` and `strides` are the backbone's, and `levels` are those that the heads read."""
        super().__init__()
        self.levels, self.channels, self.p6_from_pyramid = levels, options.DIM, p6_from_pyramid
        self.sources = _sources(strides, range(levels[0], 6))
        self.lateral = nn.ModuleDict()
        self.output = nn.ModuleDict()
        self.extra = nn.ModuleDict()
        for level, source in self.sources.items():
            init = nn.init.zeros_ if options.ZERO_INIT_LATERAL and level < 5 else xavier
            self.lateral[f"p{level}"] = Lateral(channels[source], options.DIM, 1, norm, init=init)
            if level in levels:
                self.output[f"p{level}"] = Conv(options.DIM, options.DIM, 3, norm)
        for level in range(6, levels[-1] + 1) if options.EXTRA_CONV_LEVELS else ():
            inputs = channels[self.sources[5]] if level == 6 and not p6_from_pyramid else options.DIM
            self.extra[f"p{level}"] = Conv(inputs, options.DIM, 3, stride=2)

    def forward(self, maps: list[Tensor], pixels: Tensor) -> list[Tensor]:
        top = maps[self.sources[5]]
        merged = {5: self.lateral["p5"](top)}
        for level in range(4, self.levels[0] - 1, -1):
            merged[level] = self.lateral[f"p{level}"](maps[self.sources[level]], merged[level + 1])
        outputs = [self.output[f"p{level}"](merged[level]) for level in self.levels if level <= 5]
        if "p6" in self.extra:  # RetinaNet's footnote 2
            outputs.append(self.extra["p6"](outputs[-1] if self.p6_from_pyramid else top))
        elif 6 in self.levels:
            outputs.append(outputs[-1][:, :, ::2, ::2])
        if "p7" in self.extra:
            outputs.append(self.extra["p7"](outputs[-1].relu()))
        return outputs


def _sources(strides: Sequence[int], levels: range) -> dict[int, int]:
    """For each level, which of the backbone's maps has its stride: the deepest, if several do."""
    by_stride = {stride: index for index, stride in enumerate(strides)}
    if missing := [2**level for level in levels if 2**level not in by_stride]:
        finest = missing[-1].bit_length()
        fix = f" Start it higher: FPN.RPN_MIN_LEVEL {finest} FPN.ROI_MIN_LEVEL {finest}" * (finest <= 5)
        raise InputError(f"The backbone's strides are {list(strides)}, and the pyramid also needs {missing}.{fix}")
    return {level: by_stride[2**level] for level in levels}


class Lateral(Conv):
    """A 1x1 convolution of a backbone's map, to which the level above is added at twice its size (FPN's figure 3)."""

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is None:
            return super().forward(x)
        if self.bias is None:  # GroupNorm comes between the two
            return self.kernels.add_doubled(super().forward(x), skip)
        return self.kernels.lateral(x, self.weight.to(x.dtype), self.bias.to(x.dtype), skip)
