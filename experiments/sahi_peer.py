"""Our tiles beside SAHI's, with the same weights, tile size and overlap. It needs sahi.

python experiments/sahi_peer.py speed PICTURE TILE              # torchvision's Faster R-CNN, with random weights
python experiments/sahi_peer.py score MODEL ANNOTATIONS TILE    # our model under both, on pictures in images/
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sahi import AutoDetectionModel
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction
from torchvision.models import detection

import rcnn_cli


def sliced(picture, model, tile, **options):
    sizes = {"slice_height": tile, "slice_width": tile}
    return get_sliced_prediction(str(picture), model, **sizes, **options, verbose=0).object_prediction_list


def speed(picture, tile):
    tile, backbone = int(tile), detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.FasterRCNN(backbone, 5, min_size=tile, max_size=1333, rpn_post_nms_top_n_test=300).eval()
    settings = {"TILE": tile, "TEST.SCALE": tile, "TEST.MAX_SIZE": 1333, "TEST.RPN_POST_NMS_TOP_N": 300}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), f"{folder}/model.pth")
        ours = rcnn_cli.load(f"{folder}/model.pth", "cpu", overrides=settings)
    names = {str(label): str(label) for label in range(5)}
    theirs = AutoDetectionModel.from_pretrained("torchvision", model=model, category_mapping=names, device="cpu")
    ways = {"rcnn": lambda: ours.predict(picture, 0.3), "SAHI": lambda: sliced(picture, theirs, tile)}
    seconds = {name: [] for name in ways}
    for name in [*ways] * 3:
        started = time.perf_counter()
        with torch.inference_mode():
            ways[name]()
        seconds[name].append(time.perf_counter() - started)
    print({name: round(statistics.median(each), 1) for name, each in seconds.items()})


class Ours(DetectionModel):
    """Our model on one tile at a time, at the pictures' own scale. Each is detected in once, however it is merged."""

    def set_model(self, model, **_):
        self.model, self.seen = model, {}

    def perform_inference(self, image):
        if (key := hash(image.tobytes())) not in self.seen:
            self.seen[key] = self.model.predict(image)[0]
        self._original_predictions = self.seen[key]

    def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, full_shape_list):
        shift, shape = (np.ravel(each).tolist() for each in (shift_amount_list, full_shape_list))
        found, place = self._original_predictions, {"shift_amount": shift, "full_shape": shape}
        rows = zip(found.boxes.tolist(), found.labels.tolist(), found.names, found.scores.tolist())
        self._object_prediction_list_per_image = [
            [ObjectPrediction(box, label, name, score=score, **place) for box, label, name, score in rows]
        ]


def score(model, annotations, tile):
    tile, file = int(tile), Path(annotations)
    figures = rcnn_cli.evaluate(model, file, overrides={"TILE": tile})
    print(f"rcnn: {figures['bbox']['AP']:.3f}")
    trained = rcnn_cli.load(model).config
    side = round(tile * trained.TEST.SCALE / trained.TRAINED_SIZE[0])
    theirs = Ours(model=rcnn_cli.load(model, overrides={"TEST.SCALE": side}), confidence_threshold=0)
    for merging in ({}, {"postprocess_type": "GREEDYNMM", "force_postprocess_type": True}):
        rows = [
            {"image_id": image["id"], "name": it.category.name, "bbox": it.bbox.to_xywh(), "score": it.score.value}
            for image in json.loads(file.read_text())["images"]
            for it in sliced(file.parent / "images" / image["file_name"], theirs, tile, **merging)
        ]
        (found := figures.folder / "sahi.json").write_text(json.dumps(rows))
        scored = rcnn_cli.evaluate(None, file, detections=found, overrides={"TILE": tile})
        print(f"SAHI with {merging or 'its defaults'}: {scored['bbox']['AP']:.3f}")


if __name__ == "__main__":
    {"speed": speed, "score": score}[sys.argv[1]](*sys.argv[2:])
