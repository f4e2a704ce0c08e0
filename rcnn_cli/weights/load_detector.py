"""From the MODEL that a command is given to a detector with its weights loaded."""

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.merge import Request
from rcnn_cli.config.schema import Config
from rcnn_cli.messages import InputError, first_few, log
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.own_parts import NO_OWN_PARTS, OwnParts
from rcnn_cli.weights.load import load_whole
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.resolve_config import for_inference
from rcnn_cli.weights.types import Classes, Weights


def model_weights(source: str | None, request: Request) -> Weights:
    asked = request.build()
    if not (source := source or asked.TEST.WEIGHTS):
        raise InputError("There is no model. Give a run's folder or a weights file, or set TEST.WEIGHTS.")
    return read_weights(source, asked.RESNETS.NORM_EPSILON)


def starting_weights(config: Config) -> Weights | None:
    """Those of `TRAIN.WEIGHTS`, if it names any."""
    if not config.TRAIN.WEIGHTS:
        return None
    return _with_tensors(read_weights(config.TRAIN.WEIGHTS, config.RESNETS.NORM_EPSILON, body_of(config).timm_name))


def _with_tensors(weights: Weights) -> Weights:
    if weights.graph:
        raise InputError(f"{weights.source} is an export, which can only be run. Give the run that it was made from.")
    return weights


def loaded_model(weights: Weights, request: Request, own: OwnParts = NO_OWN_PARTS) -> Detector:
    if lacking := [f"{role}={name}" for role, name in weights.own_parts.items() if role not in own.names()]:
        raise InputError(
            f"{weights.source} was trained with {first_few(lacking)}, and weights hold no code. "
            "Pass the same to `rcnn_cli.load` or `rcnn_cli.evaluate`."
        )
    for role, name in weights.own_parts.items():
        if own.names()[role] != name:  # it may have been renamed, or changed on purpose
            log.warning(f"{weights.source} was trained with the {role} {name}, and is run with {own.names()[role]}.")
    model = build_detector(for_inference(request, _with_tensors(weights)), own, initialise=False, learns=False)
    load_whole(model, weights)
    return model


def model_and_config(weights: Weights, request: Request, own: OwnParts) -> tuple[Detector | None, Config]:
    """For inference. An ONNX file has a config too, but no module."""
    if weights.graph:
        return None, for_inference(request, weights)
    model = loaded_model(weights, request, own)
    return model, model.config


def threshold_of(weights: Weights) -> float:
    """The least score worth showing: the one that training suggested, if the weights record one."""
    return 0.5 if weights.threshold is None else weights.threshold


def classes_found_by(config: Config, weights: Weights) -> Classes:
    return Classes(("object",), (1,)) if config.MODEL.RPN_ONLY else weights.classes
