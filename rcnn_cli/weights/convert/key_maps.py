"""What other tools call our layers. Each table goes from their name to ours; `.norm` is a convolution's norm."""

import re

Table = dict[str, str]
_BLOCKS = [(stage, block) for stage in range(2, 6) for block in range(36)]
_RETINA_TOWERS = (("cls", "class_tower"), ("bbox", "box_tower"))


def _ours(stage: int, block: int, conv: int | None) -> str:
    return f"body.res{stage}.{block}." + ("shortcut" if conv is None else f"convs.{conv}")


def in_first_stage(name: str) -> str:
    """Return the name that a tensor of a cascade's later stage has in the first. Other names stay as they are."""
    return re.sub(r"^box_head\.later\.\d+\.", "box_head.", name)


def torchvision_resnet(prefix: str = "") -> Table:
    """Return the table for torchvision's ResNets, whose layer names timm shares."""
    table = {"conv1": "body.stem", "bn1": "body.stem.norm"}
    for stage, block in _BLOCKS:
        at = f"layer{stage - 1}.{block}"
        shortcut = _ours(stage, block, None)
        table |= {f"{at}.downsample.0": shortcut, f"{at}.downsample.1": f"{shortcut}.norm"}
        for conv in range(3):
            table |= {
                f"{at}.conv{conv + 1}": _ours(stage, block, conv),
                f"{at}.bn{conv + 1}": f"{_ours(stage, block, conv)}.norm",
            }
    return {prefix + theirs: ours for theirs, ours in table.items()}


def torchvision_detector(finest_level: int) -> Table:
    """Return the table for torchvision's detectors.

    The published checkpoints have older names for some layers. Those are listed first, so that inverting the table
    gives the current names.
    """
    table = torchvision_resnet("backbone.body.")
    for index, level in enumerate(range(finest_level, 6)):
        for theirs, ours in (("inner_blocks", "lateral"), ("layer_blocks", "output")):
            table |= dict.fromkeys(
                (f"backbone.fpn.{theirs}.{index}", f"backbone.fpn.{theirs}.{index}.0"), f"fpn.{ours}.p{level}"
            )
    for index in range(8):
        masks = (f"roi_heads.mask_head.mask_fcn{index + 1}", f"roi_heads.mask_head.{index}.0")
        table |= dict.fromkeys(masks, f"mask_head.convs.{index}")
        table[f"roi_heads.keypoint_head.{2 * index}"] = f"keypoint_head.convs.{index}"
        for theirs, ours in (("classification", "class_tower"), ("regression", "box_tower")):
            at = f"head.{theirs}_head.conv"
            table |= dict.fromkeys((f"{at}.{2 * index}", f"{at}.{index}.0"), f"{ours}.{index}")
    return table | {
        "backbone.fpn.extra_blocks.p6": "fpn.extra.p6",
        "backbone.fpn.extra_blocks.p7": "fpn.extra.p7",
        "rpn.head.conv": "rpn.conv",
        "rpn.head.conv.0.0": "rpn.conv",
        "rpn.head.cls_logits": "rpn.objectness",
        "rpn.head.bbox_pred": "rpn.deltas",
        "roi_heads.box_head.fc6": "box_head.trunk.fc6",
        "roi_heads.box_head.fc7": "box_head.trunk.fc7",
        "roi_heads.box_predictor.cls_score": "box_head.classes",
        "roi_heads.box_predictor.bbox_pred": "box_head.deltas",
        "roi_heads.mask_predictor.conv5_mask": "mask_head.upsample",
        "roi_heads.mask_predictor.mask_fcn_logits": "mask_head.logits",
        "roi_heads.keypoint_predictor.kps_score_lowres": "keypoint_head.logits",
        "head.classification_head.cls_logits": "classes",
        "head.regression_head.bbox_reg": "deltas",
    }


def detectron2() -> Table:
    body = {"stem.conv1": "body.stem"}
    for stage, block in _BLOCKS:
        body[f"res{stage}.{block}.shortcut"] = _ours(stage, block, None)
        body |= {f"res{stage}.{block}.conv{conv + 1}": _ours(stage, block, conv) for conv in range(3)}
    table = {
        prefix + theirs: ours
        for prefix in ("", "backbone.", "backbone.bottom_up.", "roi_heads.")
        for theirs, ours in body.items()
    }
    for level in range(2, 6):
        table |= {f"backbone.fpn_{kind}{level}": f"fpn.{kind}.p{level}" for kind in ("lateral", "output")}
    for index in range(8):
        table[f"roi_heads.mask_head.mask_fcn{index + 1}"] = f"mask_head.convs.{index}"
        table[f"roi_heads.keypoint_head.conv_fcn{index + 1}"] = f"keypoint_head.convs.{index}"
        table |= {f"head.{theirs}_subnet.{2 * index}": f"{ours}.{index}" for theirs, ours in _RETINA_TOWERS}
    table |= _detectron2_box_head("", "box_head") | _detectron2_box_head(".0", "box_head")
    for index in range(8):  # a cascade numbers all of its stages, and we number those after the first
        table |= _detectron2_box_head(f".{index + 1}", f"box_head.later.{index}")
    return _with_norms(
        table
        | {
            "backbone.top_block.p6": "fpn.extra.p6",
            "backbone.top_block.p7": "fpn.extra.p7",
            "proposal_generator.rpn_head.conv": "rpn.conv",
            "proposal_generator.rpn_head.objectness_logits": "rpn.objectness",
            "proposal_generator.rpn_head.anchor_deltas": "rpn.deltas",
            "roi_heads.mask_head.deconv": "mask_head.upsample",
            "roi_heads.mask_head.predictor": "mask_head.logits",
            "roi_heads.keypoint_head.score_lowres": "keypoint_head.logits",
            "head.cls_score": "classes",
            "head.bbox_pred": "deltas",
        }
    )


def _detectron2_box_head(stage: str, ours: str) -> Table:
    trunk, predictor = f"roi_heads.box_head{stage}", f"roi_heads.box_predictor{stage}"
    return {f"{trunk}.conv{index + 1}": f"{ours}.trunk.convs.{index}" for index in range(8)} | {
        f"{trunk}.fc1": f"{ours}.trunk.fc6",
        f"{trunk}.fc2": f"{ours}.trunk.fc7",
        f"{predictor}.cls_score": f"{ours}.classes",
        f"{predictor}.bbox_pred": f"{ours}.deltas",
    }


def detectron() -> Table:
    """Return the table for Detectron, whose blob names must first go through `dotted`."""
    table = {"conv1": "body.stem", "res_conv1": "body.stem", "fpn_6": "fpn.extra.p6", "fpn_7": "fpn.extra.p7"}
    for stage, block in _BLOCKS:
        table[f"res{stage}_{block}_branch1"] = _ours(stage, block, None)
        table |= {f"res{stage}_{block}_branch2{letter}": _ours(stage, block, conv) for conv, letter in enumerate("abc")}
        table[f"fpn_inner_res{stage}_{block}_sum" + "_lateral" * (stage < 5)] = f"fpn.lateral.p{stage}"
        table[f"fpn_res{stage}_{block}_sum"] = f"fpn.output.p{stage}"
    for index in range(8):
        table[f"head_conv{index + 1}"] = f"box_head.trunk.convs.{index}"
        table |= dict.fromkeys((f"_[mask]_fcn{index + 1}", f"_mask_fcn{index + 1}"), f"mask_head.convs.{index}")
        table[f"conv_fcn{index + 1}"] = f"keypoint_head.convs.{index}"
        table |= {f"retnet_{theirs}_conv_n{index}": f"{ours}.{index}" for theirs, ours in _RETINA_TOWERS}
    return _with_norms(
        table
        | {
            "conv_rpn": "rpn.conv",
            "rpn_cls_logits": "rpn.objectness",
            "rpn_bbox_pred": "rpn.deltas",
            "fc6": "box_head.trunk.fc6",
            "fc7": "box_head.trunk.fc7",
            "cls_score": "box_head.classes",
            "bbox_pred": "box_head.deltas",
            "conv5_mask": "mask_head.upsample",
            "mask_fcn_logits": "mask_head.logits",
            "kps_score_lowres": "keypoint_head.logits",
            "kps_score": "keypoint_head.logits",
            "retnet_cls_pred": "classes",
            "retnet_bbox_pred": "deltas",
        }
    )


_DETECTRON_ENDINGS = {
    "bn_s": "scale",
    "bn_b": "bias",
    "bn_gamma": "scale",
    "bn_beta": "bias",
    "bn_rm": "norm.running_mean",
    "bn_running_mean": "norm.running_mean",
    "bn_riv": "norm.running_var",
    "bn_running_var": "norm.running_var",
    "gn_s": "norm.weight",
    "gn_b": "norm.bias",
    "w": "weight",
    "b": "bias",
}
_DETECTRON_NAME = re.compile(rf"(?:gpu_\d+/)?(.+?)(?:_fpn\d)?_({'|'.join(_DETECTRON_ENDINGS)})")
_DETECTRON_BODY_BIAS = re.compile(r"(gpu_\d+/)?(conv1|res\d_\d+_branch\d[abc]?)_b")


def dotted(blob: str) -> str | None:
    """Rewrite a Detectron blob name as `layer.part`. Return None for a blob that no model reads, such as momentum."""
    parts = _DETECTRON_NAME.fullmatch(blob)
    if parts is None or _DETECTRON_BODY_BIAS.fullmatch(blob):
        return None
    return f"{parts[1]}.{_DETECTRON_ENDINGS[parts[2]]}"


def _with_norms(table: Table) -> Table:
    return table | {f"{theirs}.norm": f"{ours}.norm" for theirs, ours in table.items()}
