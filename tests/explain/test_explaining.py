import html.parser
import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager

from rcnn_cli.debug.anchor_coverage import Boxes, cover
from rcnn_cli.model.anchors import AnchorGrid
from rcnn_cli.model.faster_rcnn import FasterRcnn
from rcnn_cli.model.rpn.targets import label_anchors, rpn_targets
from rcnn_cli.ops.matching import match
from rcnn_cli.report import drawing
from rcnn_cli.report.drawing import legible
from tests.scenes import TRAIN
from tests.support import FAMILY, demo_config, small_coco, words, write_coco


@given(
    st.sampled_from(["faster", "c4", "retinanet"]),
    st.sampled_from(["detectron", "detectron2", "torchvision"]),
    st.sampled_from([-1, 0, 7]),
    st.integers(0, 999),
)
def test_the_short_list_gives_what_matching_every_anchor_gives(kind, conventions, margin, seed):
    config = demo_config(FAMILY[kind], {"MODEL.CONVENTIONS": conventions, "TRAIN.RPN_STRADDLE_THRESH": margin})
    rng = np.random.default_rng(seed)
    size = rng.integers(30, 200, 2)
    low, sides = rng.uniform(0, size - 3, (12, 2)), np.exp(rng.uniform(0.7, 5.3, (12, 2)))
    corners, canvas = (
        torch.tensor(np.hstack([low, np.minimum(low + sides, size)]).round(seed % 3)).float(),
        -(-size // 32) * 32,
    )
    sizes = torch.tensor(size).float().expand(12, 2)
    coverage = cover(Boxes(np.arange(12), np.zeros(12, int), corners, sizes, np.tile(canvas, (12, 1))), config)
    anchors = AnchorGrid(config)(*canvas[::-1].tolist()).boxes
    labels = label_anchors(anchors, corners[None], torch.ones(1, 12, dtype=torch.bool), sizes[:1], config, match)
    assert coverage.best_iou.tolist() == labels.matches.gt_iou[0].tolist()
    assert (
        coverage.positives.tolist()
        == torch.bincount(labels.matches.gt_index[labels.trained_positive], minlength=12).tolist()
    )


def test_the_paper_has_261888_anchors(rcnn):
    assert (
        rcnn("inspect-anchors", "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", "TRAIN.MAX_SIZE=1024", "--json").json[
            "total_anchors"
        ]
        == 261_888
    )


def test_a_box_that_no_anchor_reaches_is_named(rcnn):
    Path("a.json").write_text(json.dumps(small_coco([[[34, 34, 32, 32], [0, 0, 2, 2]]], (128, 128))))
    arguments = [
        "inspect-anchors",
        "--cfg",
        "e2e_faster_rcnn_R-50-FPN_1x",
        "--data",
        "a.json",
        "TRAIN.SCALES=128",
        "-o",
        "out",
    ]
    coverage = rcnn(*arguments, "--json").json["coverage"]
    assert [coverage[key] for key in ("boxes", "matched", "unmatched")] == [2, 1, 1]
    assert {level: row["mean_best_iou"] for level, row in coverage["by_level"].items()} == {"P2": 1, "none": 0}
    assert "No anchor learns 1 box: 2 in p1.png" in rcnn(*arguments).out
    assert Path("out/anchors.png").stat().st_size > 5000


@pytest.mark.parametrize("kind", ["faster", "c4", "retinanet"])
def test_applying_a_suggestion_gives_the_promised_figure(kind, rcnn):
    rng = np.random.default_rng(0)
    poles = [np.hstack([rng.uniform(0, 50, (8, 2)), rng.uniform([14, 90], [17, 105], (8, 2))]) for _ in range(20)]
    Path("a.json").write_text(json.dumps(small_coco(poles, (160, 160))))
    arguments = ["inspect-anchors", "--cfg", "demo", "--data", "a.json", "TRAIN.SCALES=160", *words(FAMILY[kind])]
    shown = rcnn(*arguments, "--suggest", "--json").json
    pasted = shlex.split(rcnn(*arguments, "--suggest").out.splitlines()[-1])
    assert (
        rcnn(*arguments, *pasted, "--json").json["coverage"]["matched"]
        == shown["suggestion"]["matched"]
        > shown["coverage"]["matched"] + 10
    )
    assert len(list(shown["suggestion"]["overrides"].values())[1]) <= 3  # one shape of box calls for no more anchors


def test_dump_blobs_gives_an_iterations_own_minibatch(rcnn, quick, monkeypatch):
    seen, losses = [], FasterRcnn.losses
    monkeypatch.setattr(FasterRcnn, "losses", lambda self, batch: seen.append((self, batch)) or losses(self, batch))
    rcnn(*quick, "-o", "run", "TRAIN.SCALES=(96,128)")
    model, batch = seen[2]
    blobs = np.load(rcnn("dump-blobs", "--cfg", "run/config.yaml", "--iteration", 2, "--json").json["file"])
    assert np.array_equal(blobs["data"], batch.pixels)
    anchors = model.rpn.grid(*batch.pixels.shape[2:])
    drawn = rpn_targets(anchors, batch, model.config, match)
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


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.to_device(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_page_the_pictures_and_the_terminal(rcnn):
    names = ["<script>alert(1)</script>", "[red]$x^$ 猫 {{7*7}}\x1b[2J"]
    data = write_coco(
        Path("data"), small_coco([[[5, 5, 40, 30], [50, 40, 30, 30]]] * 3, prefix="<img src=x>&", names=names)
    )
    runs = [rcnn(*TRAIN, "--data", data, "--val", data, "-o", "run")]
    runs += [rcnn(command, "--cfg", "demo", "--data", data) for command in ("check", "inspect-anchors", "dump-blobs")]
    assert not any("\x1b" in ran.out + ran.err for ran in runs)
    assert all("[red]$x^$ 猫" in ran.out for ran in runs[:3])
    page = Page(Path("run/report.html"))
    assert not page.tags & {"script", "img", "link"}
    assert all(name in page.text for name in [*names, "<img src=x>&1.png", "Learning rate"])
    assert page.links
    assert all(link.startswith(("data:image/jpeg", "#")) for link in page.links)


def test_a_name_that_no_font_can_show_gives_way_to_its_number(monkeypatch):
    """The font that can is not on matplotlib's list, and one that is has been uninstalled."""
    listed = next(font for font in font_manager.fontManager.ttflist if font.fname.endswith("DejaVuSans.ttf"))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [replace(listed, fname="gone.ttf")])
    monkeypatch.setattr(drawing, "_system_fonts", lambda: [listed.fname])
    assert [legible(name, "class 2") for name in ("cuña блок", "a\nb", "鱼")] == ["cuña блок", "a b", "class 2"]


def test_boxes_are_counted_by_their_shape(rcnn):
    file = write_coco(Path("data"), small_coco([[[0, 0, 80, 20], [0, 30, 10, 20], [20, 30, 15, 30], [50, 30, 20, 20]]]))
    shapes = rcnn("inspect-anchors", "--cfg", "demo", "--data", file, "--json").json["coverage"]["by_shape"]
    assert {name: row["boxes"] for name, row in shapes.items()} == {"over 3 times as wide": 1, "squarish": 1, "tall": 2}
