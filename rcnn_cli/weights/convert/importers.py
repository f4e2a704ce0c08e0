"""Importing weights from Detectron, Detectron2, torchvision and timm. The tensors' names identify the origin."""

import hashlib
import re
from pathlib import Path
from typing import Any

from rcnn_cli.config.conventions import IMAGENET_RGB, RGB_MEANS, RGB_STDS
from rcnn_cli.config.keys import KEYS, Settings
from rcnn_cli.messages import InputError, first_few
from rcnn_cli.weights.convert import infer_config, key_maps, tensor_layouts
from rcnn_cli.weights.convert.detectron_cfg import saved_settings
from rcnn_cli.weights.types import OUTPUT_KEYS, PREPROCESSING_KEYS, Classes, Tensors, Weights

# Tensors to drop: an image classifier's last layer, buffers that the config determines, and training counters.
_NOT_WEIGHTS = re.compile(
    r"(fc|fc1000|pred|stem\.fc|linear)\.[\w.]+|.*num_batches_tracked|.*cell_anchors.*|pixel_(mean|std)"
    r"|.*loss_normalizer|n_averaged"
)
# torchvision's COCO_V1 detectors were trained with no epsilon in their norms, and only their checksums say so.
_WITHOUT_EPSILON = ("258fb6c6", "bf2d0c1e", "eeacb38b", "fc266e95")
_EPSILON = 1e-5
_BGR_MEANS = RGB_MEANS[::-1]
_BGR_STDS = RGB_STDS[::-1]


def imported(source: str, path: Path, theirs: Tensors, extras: dict[str, Any], epsilon: float) -> Weights:
    """Convert another tool's tensors, `theirs`, to our names and layouts.

    `extras` is the rest of the checkpoint. `epsilon` is for folding batch norms, and a negative one selects the value
    that the origin uses.
    """
    try:
        if any(name.endswith("conv1_w") for name in theirs):
            return _from_detectron(source, theirs, extras)
        if any(name.endswith("stem.conv1.weight") for name in theirs):
            return _from_detectron2(source, theirs, extras, _EPSILON if epsilon < 0 else epsilon)
        if "backbone.body.conv1.weight" in theirs or "conv1.weight" in theirs:
            return _from_torchvision(source, theirs, _torchvision_epsilon(path) if epsilon < 0 else epsilon)
    except (KeyError, RuntimeError, StopIteration, ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(
            f"{source} is not a whole ResNet or detector of a kind that is read here: {error!r}."
        ) from error
    raise InputError(
        f"{source} is not from rcnn, Detectron, Detectron2, or a ResNet or detector of torchvision's or timm's. "
        f"Its tensors are {first_few(list(theirs)) or 'none'}."
    )


def _from_detectron(source: str, blobs: Tensors, extras: dict[str, Any]) -> Weights:
    theirs = {name: tensor for blob, tensor in blobs.items() if (name := key_maps.dotted(blob))}
    if "kps_score_lowres.weight" in theirs:  # `kps_score` is then a fixed bilinear filter
        theirs = {name: tensor for name, tensor in theirs.items() if not name.startswith("kps_score.")}
    # Batch norm statistics in a backbone's file are applied, as Detectron2 does. In a Detectron detector's file they
    # are unused leftovers.
    is_whole = infer_config.count(theirs, r"(conv_rpn|cls_score|retnet_cls_pred)\.weight") > 0
    theirs = tensor_layouts.without_statistics(theirs) if is_whole else tensor_layouts.with_whole_norms(theirs)
    tensors = _ours(theirs, key_maps.detectron())
    saved = saved_settings(extras.get("cfg"))
    assumed = {key: KEYS[key].default for key in PREPROCESSING_KEYS} | {"RESNETS.STRIDE_1X1": _is_msra(tensors)}
    if infer_config.count(theirs, r".*\.running_var"):
        assumed |= {"PIXEL_MEANS": _BGR_MEANS, "PIXEL_STDS": _BGR_STDS}
    if not is_whole:
        return Weights(source, "Detectron", tensors, assumed)
    implied_settings = assumed | {"MODEL.CONVENTIONS": "detectron"} | infer_config.box_sharing(tensors)
    implied_settings |= {key: saved[key] for key in PREPROCESSING_KEYS + OUTPUT_KEYS if key in saved}
    config = (*infer_config.detector_config(tensors), saved)
    count = saved.get("MODEL.NUM_CLASSES", -1)
    classes = _classes((count if count > 1 else infer_config.class_count(tensors)) - 1)
    return Weights(source, "Detectron", tensors, implied_settings, config, classes)


def _from_detectron2(source: str, theirs: Tensors, extras: dict[str, Any], epsilon: float) -> Weights:
    tensors = tensor_layouts.background_first(_ours(theirs, key_maps.detectron2(), epsilon))
    usual_stds = _BGR_STDS if infer_config.body_settings(tensors)["RESNETS.NUM_GROUPS"] > 1 else (1, 1, 1)
    implied_settings: Settings = {
        "PIXEL_ORDER": "BGR",
        "PIXEL_MEANS": theirs["pixel_mean"].flatten().tolist() if "pixel_mean" in theirs else _BGR_MEANS,
        "PIXEL_STDS": theirs["pixel_std"].flatten().tolist() if "pixel_std" in theirs else usual_stds,
        "RESNETS.STRIDE_1X1": _is_msra(tensors),
    }
    if extras.get("__author__") == "torchvision":  # written by Detectron2's converter
        implied_settings = dict(IMAGENET_RGB)
    if not _is_detector(tensors):
        return Weights(source, "Detectron2", tensors, implied_settings)
    implied_settings |= {"MODEL.CONVENTIONS": "detectron2", **_torch_detector(tensors, samples=0)}
    classes = _classes(infer_config.class_count(tensors) - 1)
    return Weights(source, "Detectron2", tensors, implied_settings, infer_config.detector_config(tensors), classes)


def _from_torchvision(source: str, theirs: Tensors, epsilon: float) -> Weights:
    if "conv1.weight" in theirs:
        return Weights(source, "torchvision", _ours(theirs, key_maps.torchvision_resnet(), epsilon), dict(IMAGENET_RGB))
    finest = 6 - infer_config.count(theirs, r"backbone\.fpn\.inner_blocks\.\d(\.0)?\.weight")
    tensors = _ours(theirs, key_maps.torchvision_detector(finest), epsilon)
    if later := [name for name in tensors if name.startswith(("backbone.fpn.", "rpn.head.", "roi_heads.", "head."))]:
        raise InputError(
            f"{source} has layers that torchvision's first Faster, Mask and Keypoint R-CNN and RetinaNet lack: "
            f"{first_few(later)}."
        )
    implied_settings = {**IMAGENET_RGB, "MODEL.CONVENTIONS": "torchvision", **_torch_detector(tensors, samples=2)}
    # Its RetinaNet has a logit for label 0 too, which some data sets use.
    classes = _torchvision_classes(0 if "classes.weight" in tensors else 1, infer_config.class_count(tensors) - 1)
    return Weights(source, "torchvision", tensors, implied_settings, infer_config.detector_config(tensors), classes)


def _ours(theirs: Tensors, table: key_maps.Table, epsilon: float = _EPSILON) -> Tensors:
    weights = {name: tensor for name, tensor in theirs.items() if not _NOT_WEIGHTS.fullmatch(name)}
    return tensor_layouts.fc6_to_hwc(tensor_layouts.fold_batch_norms(tensor_layouts.renamed(weights, table), epsilon))


def _torch_detector(tensors: Tensors, samples: int) -> Settings:
    by_head: dict[str, Settings] = {
        "box_head.classes": {"FAST_RCNN.ROI_XFORM_SAMPLING_RATIO": samples},
        "mask_head.logits": {"MRCNN.ROI_XFORM_SAMPLING_RATIO": samples},
        "keypoint_head.logits": {"KRCNN.ROI_XFORM_SAMPLING_RATIO": samples},
        "classes": {"RETINANET.ASPECT_RATIOS": (0.5, 1.0, 2.0)},
    }
    settings: Settings = {**infer_config.box_sharing(tensors), "FPN.COARSEST_STRIDE": 32}
    for layer, some in by_head.items():
        settings |= some if f"{layer}.weight" in tensors else {}
    return settings


def _is_detector(tensors: Tensors) -> bool:
    return any(f"{layer}.weight" in tensors for layer in ("rpn.conv", "box_head.classes", "classes"))


def _is_msra(tensors: Tensors) -> bool:
    """Return True if the backbone is taken to stride in its 1x1 convolutions, as MSRA's original ResNets do.

    The published ResNeXt and GroupNorm backbones stride in the 3x3 convolution.
    """
    return infer_config.body_settings(tensors)["RESNETS.NUM_GROUPS"] == 1 and "body.stem.norm.weight" not in tensors


def _torchvision_epsilon(path: Path) -> float:
    with path.open("rb") as file:
        return 0.0 if hashlib.file_digest(file, "sha256").hexdigest().startswith(_WITHOUT_EPSILON) else _EPSILON


def _coco_names() -> dict[int, str]:
    """Return COCO's class names by category id."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    categories = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return {id: name for id, name in enumerate(categories) if id and name != "N/A"}


def _classes(count: int) -> Classes:
    if count == 80:
        return Classes(tuple(_coco_names().values()), tuple(_coco_names()))
    return Classes(
        tuple(f"class_{label}" for label in range(1, count + 1)), tuple(range(1, count + 1)), are_known=False
    )


def _torchvision_classes(first: int, count: int) -> Classes:
    ids = tuple(range(first, first + count))
    if ids[-1] == 90:
        coco = _coco_names()
        return Classes(tuple(coco.get(id, f"unused_{id}") for id in ids), ids)
    return Classes(tuple(f"class_{id}" for id in ids), ids, are_known=False)
