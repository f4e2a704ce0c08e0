"""Weights from any source, under our names and with what it takes to use them rightly."""

from typing import Literal, NamedTuple

from torch import Tensor

from rcnn_cli.config.keys import Settings
from rcnn_cli.data.dataset import Id

Tensors = dict[str, Tensor]

# How a network is fed. Getting one of these wrong loads without error, and costs accuracy.
PREPROCESSING_KEYS = ("PIXEL_ORDER", "PIXEL_MEANS", "PIXEL_STDS", "RESNETS.STRIDE_1X1")
# What a detector's outputs mean.
OUTPUT_KEYS = ("MODEL.CONVENTIONS", "MODEL.BBOX_REG_WEIGHTS", "MODEL.CLS_AGNOSTIC_BBOX_REG")
NETWORK_SECTIONS = ("MODEL.", "RESNETS.", "GROUP_NORM.", "FPN.", "RPN.", "FAST_RCNN.", "MRCNN.", "KRCNN.", "RETINANET.")


class Classes(NamedTuple):
    """A detector's classes from label 1 on, and the category id that each had in its training data."""

    names: tuple[str, ...] = ()
    ids: tuple[Id, ...] = ()
    are_known: bool = True  # otherwise the names are made up


class Weights(NamedTuple):
    source: str
    origin: Literal["rcnn", "Detectron", "Detectron2", "torchvision", "timm"]  # timm's ResNets count as torchvision's
    tensors: Tensors
    implied_settings: Settings  # these overrule a config file
    config: tuple[Settings, ...] = ()  # the layers of a config for it, where the user gives none; empty for a body
    classes: Classes = Classes()
    threshold: float | None = None  # the least score to keep, as its training suggested
    own_parts: dict[str, str] = {}  # noqa: RUF012  what was passed in from Python to train it; see `OwnParts.names`
    graph: bytes = b""  # the content of an exported ONNX file, which takes the place of the tensors

    @property
    def is_detector(self) -> bool:
        return bool(self.config)

    def __str__(self) -> str:
        return self.source if self.origin == "rcnn" else f"{self.source}, in {self.origin}'s format"
