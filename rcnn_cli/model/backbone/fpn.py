"""The feature pyramid (FPN section 3): every level gets the meaning of the coarsest and the detail of its own stage."""

from torch import Tensor, nn

from rcnn_cli.config.architectures import pyramid_levels
from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.resnet import stage_channels
from rcnn_cli.model.layers import Conv, xavier
from rcnn_cli.ops.conv import add_doubled


class Fpn(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        fpn = config.FPN
        self.levels = pyramid_levels(config)
        self.channels = fpn.DIM
        self.p6_from_pyramid = config.conventions.retina.p6_from_pyramid
        norm = config.GROUP_NORM if fpn.USE_GN else None
        self.lateral = nn.ModuleDict()
        self.output = nn.ModuleDict()
        self.extra = nn.ModuleDict()
        for level in range(self.levels[0], 6):
            init = nn.init.zeros_ if fpn.ZERO_INIT_LATERAL and level < 5 else xavier
            self.lateral[f"p{level}"] = Lateral(stage_channels(config, level), fpn.DIM, 1, norm, init=init)
            if level in self.levels:
                self.output[f"p{level}"] = Conv(fpn.DIM, fpn.DIM, 3, norm)
        for level in range(6, self.levels[-1] + 1) if fpn.EXTRA_CONV_LEVELS else ():
            inputs = stage_channels(config, 5) if level == 6 and not self.p6_from_pyramid else fpn.DIM
            self.extra[f"p{level}"] = Conv(inputs, fpn.DIM, 3, stride=2)

    def forward(self, stages: dict[int, Tensor]) -> list[Tensor]:
        """The levels that the model reads, the finest first."""
        merged = {5: self.lateral["p5"](stages[5])}
        for level in range(4, self.levels[0] - 1, -1):
            merged[level] = self.lateral[f"p{level}"](stages[level], merged[level + 1])
        maps = [self.output[f"p{level}"](merged[level]) for level in self.levels if level <= 5]
        if "p6" in self.extra:  # RetinaNet's footnote 2
            maps.append(self.extra["p6"](maps[-1] if self.p6_from_pyramid else stages[5]))
        elif 6 in self.levels:
            maps.append(maps[-1][:, :, ::2, ::2])
        if "p7" in self.extra:
            maps.append(self.extra["p7"](maps[-1].relu()))
        return maps


class Lateral(Conv):
    """A 1x1 convolution of a stage, to which the level above is added at twice its size (FPN's figure 3)."""

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is None:
            return super().forward(x)
        if self.bias is None:  # GroupNorm comes between the two
            return add_doubled(super().forward(x), skip)
        return self.kernels.lateral(x, self.weight.to(x.dtype), self.bias.to(x.dtype), skip)


class LastStage(nn.Module):
    """What stands in for a pyramid in a model that has none."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, stages: dict[int, Tensor]) -> list[Tensor]:
        return [stages[max(stages)]]
