"""What the rest of the model needs of a backbone, and an adapter that gives it to any network."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from rcnn_cli.config.conventions import RGB_MEANS, RGB_STDS
from rcnn_cli.config.keys import Settings
from rcnn_cli.messages import InputError, first_line
from rcnn_cli.model.layers import KernelModule

PROBE_SIZE = (288, 352)  # the height and width that a network is tried on: odd multiples of 32, as a canvas may be


def map_size(sides: Sequence[int], stride: int) -> list[int]:
    return [(side + stride - 1) // stride for side in sides]


class Backbone(KernelModule):
    """Turns pixels [B, 3, H, W] into a list of feature maps, the finest first.

    Map `i` is [B, channels[i], H / strides[i], W / strides[i]], and of the same type as the pixels.
    """

    channels: Sequence[int]
    strides: Sequence[int]

    def undecayed_parameters(self) -> list[nn.Parameter]:
        """Those that learn at the body's rate, but with no weight decay."""
        return []

    def blocks(self) -> list[list[nn.Parameter]]:
        """The parameters of each block, from the input on. A block is a numbered layer, as `res3.1` or `blocks.7` is.

        A parameter outside them goes with the block before it, and those before the first are a block of their own.
        """
        blocks: dict[str, list[nn.Parameter]] = {}
        current = ""
        for name, parameter in self.named_parameters():
            current = numbered[0] if (numbered := re.match(r".*?\.\d+\.", name)) else current
            blocks.setdefault(current, []).append(parameter)
        return list(blocks.values())


class AdaptedBackbone(Backbone):
    """Someone else's network, with its precision and its training mode handled for it.

    `net` has `channels` and `strides`, and returns a list of maps. It is fed RGB, normalised by its `pixel_means` and
    `pixel_stds` (of 0..255), or else by ImageNet's.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.name = net, type(net).__name__
        self.channels, self.strides = self._declared()
        self.pixel_means = tuple(map(float, getattr(net, "pixel_means", RGB_MEANS)))
        self.pixel_stds = tuple(map(float, getattr(net, "pixel_stds", RGB_STDS)))
        self.train()

    def _declared(self) -> tuple[Sequence[int], Sequence[int]]:
        try:
            return tuple(map(int, getattr(self.net, "channels"))), tuple(map(int, getattr(self.net, "strides")))  # noqa: B009
        except (AttributeError, TypeError) as error:
            raise InputError(
                "A backbone needs `channels` and `strides`, each a list with a number for every map that it returns. "
                "A network of timm's needs features_only=True."
            ) from error

    def preprocessing(self) -> Settings:
        """The config's keys that feed it as it expects."""
        return {"PIXEL_ORDER": "RGB", "PIXEL_MEANS": self.pixel_means, "PIXEL_STDS": self.pixel_stds}

    def forward(self, pixels: Tensor) -> list[Tensor]:
        # Autocast's cache of converted weights would outlive the capture of a CUDA graph.
        is_half = pixels.dtype != torch.float32
        with torch.autocast(pixels.device.type, pixels.dtype, cache_enabled=False) if is_half else nullcontext():
            maps = self._maps(pixels)
        return [level.to(pixels.dtype, memory_format=torch.channels_last) for level in maps]

    def _maps(self, pixels: Tensor) -> list[Tensor]:
        maps = self.net(pixels)
        return [maps] if isinstance(maps, Tensor) else list(maps.values() if isinstance(maps, dict) else maps)

    def train(self, mode: bool = True) -> Self:
        """Batch norms keep their statistics, since a detector's batch is too small to estimate them from."""
        super().train(mode)
        for norm in self.batch_norms():
            norm.eval()
        return self

    def batch_norms(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if getattr(layer, "track_running_stats", False)]

    def undecayed_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.ndim <= 1]  # biases and the norms' scales

    def checked(self) -> Self:
        """Refuse a network whose maps are not as it declares, since its boxes would then be misplaced."""
        height, width = PROBE_SIZE
        try:
            with torch.no_grad():
                found = [tuple(level.shape[1:]) for level in self.eval()(torch.zeros(1, 3, height, width))]
        except Exception as error:  # it is not our code, and may raise anything
            raise InputError(
                f"The backbone {self.name} fails on an image of {width}x{height}: {first_line(error)}"
            ) from error
        finally:
            self.train()
        declared = [(count, *map_size(PROBE_SIZE, stride)) for count, stride in zip(self.channels, self.strides)]
        if found != declared or len(self.channels) != len(self.strides):
            raise InputError(
                f"By its channels and strides, the backbone {self.name} should turn an image of {width}x{height} "
                f"into maps of {declared} (channels, height, width), but it gives {found}."
            )
        return self
