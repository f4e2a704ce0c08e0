"""`dump-blobs`: which images it shows."""

import json

import numpy as np

from rcnn_cli.model.build import anchor_rules
from rcnn_cli.model.faster_rcnn import FasterRcnn
from rcnn_cli.model.rpn.targets import rpn_targets


def test_dump_blobs_gives_an_iterations_own_minibatch(rcnn, quick, monkeypatch):
    seen, losses = [], FasterRcnn.losses
    monkeypatch.setattr(FasterRcnn, "losses", lambda self, batch: seen.append((self, batch)) or losses(self, batch))
    rcnn(*quick, "-o", "run", "TRAIN.SCALES=(96,128)")
    model, batch = seen[2]
    blobs = np.load(rcnn("dump-blobs", "--cfg", "run/config.yaml", "--iteration", 2, "--json").json["file"])
    assert np.array_equal(blobs["data"], batch.pixels)
    anchors = model.rpn.grid(*batch.pixels.shape[2:])
    drawn = rpn_targets(anchors, batch, anchor_rules(model.config), model.config.TRAIN)
    for image, (indices, positive) in enumerate(zip(drawn.indices, drawn.positive)):
        labels = [
            blobs[f"rpn_labels_int32_wide_fpn{level + 2}"][image, slot, y, x]
            for level, y, x, slot in zip(*anchors.locate(indices))
        ]
        assert labels == positive.int().tolist()
    assert sum((blobs[name] >= 0).sum() for name in blobs if "labels" in name) == drawn.valid.sum()
    assert {entry["flipped"] for entry in json.loads(str(blobs["roidb"]))} == {False, True}


def test_dump_blobs_picks_images_by_id_or_name(rcnn, shapes):
    arguments = ["dump-blobs", "--cfg", "demo", "--data", shapes, "--json", "--image", 7, "--image"]
    assert [image["file_name"] for image in rcnn(*arguments, "train_002.jpg").json["images"]] == [
        "train_007.jpg",
        "train_002.jpg",
    ]
    assert "nowhere.jpg is no id or file name" in rcnn(*arguments, "nowhere.jpg", status=2).err
