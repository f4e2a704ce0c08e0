"""`model_card.md`: what someone who is handed a run's weights needs to know of them. It holds no local path."""

import re

import numpy as np

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.messages import counted, percent, printable, span
from rcnn_cli.metrics.coco import Figures
from rcnn_cli.metrics.summary import TASKS

MODEL_CARD = "model_card.md"
_TASK_NAMES = {"bbox": "Boxes", "segm": "Masks", "keypoints": "Keypoints"}


def model_card(config: Config, train: Dataset, figures: Figures, iterations: int) -> str:
    objects = train.objects[~train.objects.is_crowd]
    boxes = figures.get("bbox", {})
    threshold = boxes.get("best_threshold")
    facts = {
        "Backbone": _plain(body_of(config).timm_name or config.MODEL.CONV_BODY),
        "Started from": _origin(config.TRAIN.WEIGHTS),
        "Trained on": f"{counted(len(train.images), 'image')} with {counted(len(objects), 'object')}, "
        f"for {counted(iterations, 'iteration')} of {counted(config.batch_size, 'image')}",
        "Scored on": counted(figures["images"], "image") + ", by which the best weights were also chosen",
        "Input": f"tiles of {config.TILE} pixels"
        if config.is_tiled
        else f"a shorter side of {config.TEST.SCALE} pixels",
        "Suggested threshold": "none" if threshold is None else f"{threshold:.2f}",
    }
    facts |= {"Keypoint names": ", ".join(map(_plain, config.KRCNN.NAMES))} if config.MODEL.KEYPOINTS_ON else {}
    for task in (task for task in TASKS if task in figures):
        scores = figures[task]
        interval = f" (95% interval {span(scores['interval'])})" if scores["interval"] else ""
        facts[_TASK_NAMES[task]] = f"AP {percent(scores['AP'])}{interval}, AP50 {percent(scores['AP50'])}"
    counts = np.bincount(objects.labels, minlength=len(train.classes) + 1)[1:].tolist()
    rows = [boxes.get("per_class", {}).get(name, {}) for name in train.classes]
    lines = [
        "# Object detector\n\nUse it with `rcnn predict model_best.safetensors PICTURES`.\n",
        *(f"- **{name}:** {fact}" for name, fact in facts.items()),
        "\n| Class | Training objects | Validation objects | AP |\n| --- | --- | --- | --- |",
        *(
            f"| {_plain(name)} | {count:,} | {row.get('objects', 0):,} | {percent(row.get('AP'))} |"
            for name, count, row in zip(train.classes, counts, rows)
        ),
    ]
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[^\w .,'-]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"&#{ord(mark[0])};", printable(text))


def _origin(weights: str) -> str:
    if not weights:
        return "nothing"
    if not weights.startswith(("hf://", "torchvision://")):
        return "a weights file, whose licence is not known here"
    licence = None
    if weights.startswith("hf://timm/"):
        from timm.models import get_pretrained_cfg, is_model

        name = weights.split("/")[3]
        licence = getattr(get_pretrained_cfg(name), "license", None) if is_model(name) else None
    return f"{_plain(weights.partition('://')[2])}, " + (
        f"under the licence {licence}" if licence else "under its own licence"
    )
