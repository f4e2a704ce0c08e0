"""The mistakes in a data set that are refused, repaired or reported."""

import json
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image

from rcnn_cli.data.checks import image_cache
from rcnn_cli.data.images.decode import read_image
from tests.scenes import BOX, TRAIN, check, split
from tests.support import FAMILY, small_coco, words, write_coco


def test_every_problem_is_reported_at_once_and_nothing_is_changed(rcnn):
    coco = small_coco(
        [[BOX, BOX, BOX], [[200, 5, 9, 9], BOX], [BOX], [BOX], [[1, 1, 2 + n, 9] for n in range(6)]], names=["cat"]
    )
    coco["annotations"] += [
        {"id": 71, "image_id": 99, "category_id": 1, "bbox": BOX},
        {"id": 72, "image_id": "1.0", "category_id": "1", "bbox": ["1", 2, None, 4]},
    ]
    write_coco(Path("data"), coco, "train.json")
    Path("data/val.json").write_text(json.dumps(small_coco([[BOX]], names=["cat"])))
    Path("data/images/p3.png").unlink()
    Image.new("RGB", (50, 40)).save("data/images/p4.png")
    before = {path: path.read_bytes() for path in Path("data").rglob("*.*")}
    said = check(rcnn, "--data", "data", "TEST.DETECTIONS_PER_IM=5", status=2)[1]
    for expected in (
        "2 boxes the exact duplicate of another (2, 3)",
        "outside the picture (4)",
        "not listed (71)",
        "not four numbers (72)",
        "missing (p3.png)",
        "p4.png is 50x40, not 100x80",
        "identical to a training image (p1.png)",
        "DETECTIONS_PER_IM (5) (p5.png)",
    ):
        assert expected in said
    assert {path: path.read_bytes() for path in Path("data").rglob("*.*")} == before


def test_input_past_a_limit_is_refused_without_being_decoded(rcnn):
    data = write_coco(Path("data"), small_coco([[BOX], [BOX] * 20_001]))
    picture = bytearray(Path("data/images/p1.png").read_bytes())
    picture[16:24] = struct.pack(">II", 60_000, 60_000)
    picture[29:33] = struct.pack(">I", zlib.crc32(picture[12:29]))
    Path("data/images/p1.png").write_bytes(picture)
    said = check(rcnn, "--data", data, status=2)[1]
    assert "over 178,000,000 pixels (p1.png)" in said
    assert "over 20,000 boxes (p2.png)" in said


def test_image_checks_are_remembered_until_the_file_changes(rcnn, monkeypatch):
    data, seen, probe = write_coco(Path("data"), split(3, "p")), [], image_cache._probe
    check(rcnn, "--data", data)
    monkeypatch.setattr(image_cache, "_probe", lambda path: seen.append(path) or probe(path))
    Path("data/images/p2.png").write_text("spoilt")
    assert "damaged (p2.png" in check(rcnn, "--data", data)[1]
    assert [Path(path.decode()).name for path in seen] == ["p2.png"]


def test_the_number_of_classes_is_the_datas(rcnn, quick):
    Path("mine.yaml").write_text("_BASE_: demo\nMODEL: {NUM_CLASSES: 81}")
    assert "MODEL.NUM_CLASSES is 81, but the data has 3 classes" in rcnn(*quick, "--cfg", "mine.yaml").err
    assert "Leave it out" in rcnn(*quick, "MODEL.NUM_CLASSES=3", status=2).err


def test_masks_and_proposals_that_are_not_there_are_refused_by_name(rcnn, quick, shapes):
    data = write_coco(Path("data"), split(3, "p"))
    assert "MODEL.MASK_ON needs masks" in rcnn(*TRAIN, "--data", data, *words(FAMILY["mask"]), status=2).err
    assert "TRAIN.PROPOSAL_FILES needs one file" in rcnn(*quick, *words(FAMILY["fast"]), status=2).err
    rcnn(*quick, *words(FAMILY["rpn"]), "-o", "rpn")
    rcnn("eval", "rpn", "--data", shapes / "train.json", "-o", "p")
    files = [f"{role}.PROPOSAL_FILES=p/proposals.npz" for role in ("TRAIN", "TEST")]
    assert (
        f"p/proposals.npz does not fit {shapes / 'val.json'}"
        in rcnn(*quick, *words(FAMILY["fast"]), *files, status=2).err
    )


def test_boxes_that_spoil_a_score_or_look_like_centres_get_a_warning(rcnn):
    data = write_coco(Path("data"), small_coco([[[80, 60, 40, 40]] * 2] * 4, names=["cat"]))
    said = check(rcnn, "--data", data, "--val", data)[1]
    assert "duplicate of another (2, 4, 6, 8). Scored as objects to find" in said
    assert "100% of its boxes run well past the border" in said


@pytest.mark.parametrize("tags", [b"Exif\0\0II*\0", b"Exif\0\0garbagegarbage"])
def test_damaged_exif_does_not_damage_a_picture(tags):
    Image.new("RGB", (9, 7)).save("a.jpg", exif=tags, dpi=(72, 72))
    assert read_image("a.jpg").size == (9, 7)


def test_with_no_stated_size_boxes_that_fit_only_the_stored_pixels_are_not_guessed_at(rcnn):
    coco, tags = small_coco([[[70, 5, 29, 20]]]), Image.Exif()
    data, tags[0x0112] = write_coco(Path("data"), coco), 6
    Image.new("RGB", (100, 80)).save("data/images/p1.png", exif=tags)
    data.write_text(data.read_text().replace('"width": 100', '"width": null'))
    assert "--exif stored" in check(rcnn, "--data", data, status=2)[1]
    assert check(rcnn, "--data", data, "--exif", "stored")[0]["train"]["boxes"] == 1
