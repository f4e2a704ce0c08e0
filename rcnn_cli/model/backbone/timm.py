"""A network of timm's as a backbone. timm takes a second or two to import, so that waits until one is asked for."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcnn_cli.messages import InputError, first_line
from rcnn_cli.model.backbone.interface import PROBE_SIZE, AdaptedBackbone, map_size
from rcnn_cli.ops.kernels import Kernels

# How the families whose input has a fixed size by default are told to take any.
_ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False})


class _WithKernels(TorchFunctionMode):
    """Within this, code that is not ours calls our kernel where it means PyTorch's."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.instead = dict(kernels.substitutes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.instead.get(func, func)(*args, **(kwargs or {}))


class TimmBackbone(AdaptedBackbone):
    """What `timm.create_model(name, features_only=True)` gives, with its own means and deviations."""

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        self.name = net.pretrained_cfg.get("architecture", self.name)  # most have one class, FeatureListNet
        self.pixel_means, self.pixel_stds = (
            tuple(round(255 * value, 4) for value in net.pretrained_cfg[key]) for key in ("mean", "std")
        )
        self.is_channels_last = getattr(net, "output_fmt", "NCHW") == "NHWC"
        self.reduction = net.feature_info.reduction()[-1]
        self.is_users = True  # passed in from Python, and not made by `create`
        self.resizes_maps = False  # convolutions with no padding give maps that are a little too small
        self.window = 0  # for a network that takes only one size, the side of the pieces that it is run on

    @classmethod
    def create(cls, name: str, state_dict: dict[str, Tensor] | None = None) -> Self:
        """With random weights, or those of its classifier's `state_dict`. Nothing is downloaded."""
        for options in _ANY_SIZE if _pretrained_cfg(name).get("fixed_input_size") else ():
            with suppress(Exception):  # each family refuses an option or a size in its own way
                return cls._in_eval_mode(_features(name, state_dict, options)).fitted(allow_windows=False)
        try:
            return cls._in_eval_mode(_features(name, state_dict, {})).fitted()
        except Exception as error:
            raise InputError(f"timm's {name} cannot be used as a backbone: {first_line(error)}") from error

    @classmethod
    def _in_eval_mode(cls, net: nn.Module) -> Self:
        """Ours has no dropout or stochastic depth, so that a step draws nothing from the global generator."""
        backbone = cls(net)
        backbone.is_users = False
        return backbone.train()

    def fitted(self, allow_windows: bool = True) -> Self:
        """Set up in the simplest way in which it gives the maps that it declares."""
        for resizes_maps in (False, True):
            self.resizes_maps = resizes_maps
            with suppress(InputError):
                return self.checked()
        if allow_windows:
            self.window = max(1, round(self._input_side / self.reduction)) * self.strides[-1]
        return self.checked()

    @property
    def _input_side(self) -> int:
        described: Any = self.net.pretrained_cfg
        return int(described["input_size"][-1])

    def _declared(self) -> tuple[Sequence[int], Sequence[int]]:
        """A stride that is no power of two, such as a patch of 14, becomes one by resizing the network's input."""
        info: Any = self.net.feature_info
        return info.channels(), [2 ** round(math.log2(stride)) for stride in info.reduction()]

    def _maps(self, pixels: Tensor) -> list[Tensor]:
        # A user's may be checkpointed, and would then be run again in the backward pass, by PyTorch's own kernels.
        with _WithKernels(self.kernels) if self.kernels.substitutes and not self.is_users else nullcontext():
            maps = self._in_windows(pixels) if self.window else self._whole(pixels)
        # Before a network's last norm, its activations can be in the hundreds, which fresh layers cannot learn from.
        return [F.layer_norm(level.movedim(1, 3), level.shape[1:2]).movedim(3, 1) for level in maps]

    def _whole(self, pixels: Tensor) -> list[Tensor]:
        sides = pixels.shape[2:]
        if self.window:
            pixels = F.interpolate(pixels, self._input_side, mode="bilinear")
        elif self.reduction != self.strides[-1]:
            pixels = F.interpolate(
                pixels, [side // self.strides[-1] * self.reduction for side in sides], mode="bilinear"
            )
        maps = [level.movedim(3, 1) if self.is_channels_last else level for level in super()._maps(pixels)]
        if not self.resizes_maps:
            return maps
        return [
            F.interpolate(level, map_size(sides, stride), mode="nearest-exact")
            for level, stride in zip(maps, self.strides)
        ]

    def _in_windows(self, pixels: Tensor) -> list[Tensor]:
        """Cut the canvas into squares, run the network on them as one batch, and lay their maps side by side."""
        images, _, height, width = pixels.shape
        side = self.window
        rows, columns = map_size((height, width), side)
        padded = F.pad(pixels, (0, columns * side - width, 0, rows * side - height))
        windows = padded.reshape(images, 3, rows, side, columns, side).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        maps = []
        for level, stride in zip(self._whole(windows), self.strides):
            joined = level.unflatten(0, (images, rows, columns)).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
            kept_rows, kept_columns = map_size((height, width), stride)
            maps.append(joined[:, :, :kept_rows, :kept_columns])
        return maps

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and getattr(self, "is_users", True))

    def freeze(self, last_stage: int) -> Self:
        """Fix the weights that the stages up to `last_stage` are made from. Stage `n` ends at a stride of `2 ** n`.

        A network of one stride has no stages, so the quarters of its depth count as 2 to 5.
        """
        is_plain = len(set(self.strides)) == 1
        stages = range(6 - len(self.strides), 6) if is_plain else [math.log2(stride) for stride in self.strides]
        if frozen := [index for index, stage in enumerate(stages) if stage <= last_stage]:
            parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
            with torch.enable_grad():
                output = self(torch.zeros(1, 3, *PROBE_SIZE))[frozen[-1]].sum()
            for parameter, gradient in zip(parameters, torch.autograd.grad(output, parameters, allow_unused=True)):
                parameter.requires_grad_(gradient is None)
        return self


def _pretrained_cfg(name: str) -> dict[str, Any]:
    """Only names in timm's own list get further, since `create_model` would also follow an address or a path."""
    import timm

    try:
        found = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # it has the network, but no weights of that tag
        found = None
    if found is None:
        raise InputError(f"timm {timm.__version__} has no model called {name}. `timm.list_pretrained()` lists them.")
    return dataclasses.asdict(found)


def pixel_statistics_by_tag(name: str) -> dict[str, tuple[tuple[float, ...], ...]]:
    """The means and deviations of each set of published weights that `name` may mean. With a tag, it means one."""
    import timm

    tagged = [name] if "." in name else timm.list_pretrained(f"{name}.*")
    return {each: tuple(tuple(_pretrained_cfg(each)[key]) for key in ("mean", "std")) for each in tagged}


def _features(name: str, state_dict: dict[str, Tensor] | None, options: dict[str, Any]) -> nn.Module:
    import timm

    weights: dict[str, Any] = {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": state_dict}}
    net: Any = timm.create_model(name, features_only=True, **options, **(weights if state_dict else {}))
    depth = len(net.feature_info.info)
    if len(set(net.feature_info.reduction())) == 1 and depth >= 4 and hasattr(net, "out_indices"):
        net.out_indices = [depth * quarter // 4 - 1 for quarter in range(1, 5)]
        net.feature_info = net.feature_info.from_other(net.out_indices)
    module: nn.Module = net
    return module
