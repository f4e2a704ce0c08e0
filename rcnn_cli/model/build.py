"""The detector that a config describes."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import require_model
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.faster_rcnn import FasterRcnn, RpnOnly
from rcnn_cli.model.retinanet import RetinaNet


class _WithoutDraws(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = func in (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_)
        return None if is_draw else func(*args, **kwargs or {})


def build_detector(config: Config, initialise: bool = True) -> Detector:
    """With initial weights that depend on `RNG_SEED` alone. One that is about to be loaded need not `initialise`."""
    require_model(config)
    kind = RetinaNet if config.RETINANET.RETINANET_ON else RpnOnly if config.MODEL.RPN_ONLY else FasterRcnn
    with torch.random.fork_rng(devices=[]), nullcontext() if initialise else _WithoutDraws():
        torch.default_generator.manual_seed(config.RNG_SEED)
        return kind(config)
