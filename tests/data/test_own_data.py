"""Data as people bring it."""

import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle_ops

from rcnn_cli.config.merge import build
from rcnn_cli.data.checks import image_cache
from rcnn_cli.data.images.decode import read_image
from rcnn_cli.data.loading.sampler import MAX_CANVASES, TrainingSampler
from rcnn_cli.data.loading.transforms import resize_transform
from rcnn_cli.data.segmentation import Rle, small_mask
from rcnn_cli.data.sources.catalog import CATALOGUE
from tests.scenes import TRAIN
from tests.support import FAMILY, GOLDEN, SHARED, needs_shared, small_coco, words, write_coco

BOX = [10, 10, 30, 20]


def split(count, prefix):
    return small_coco([[BOX, [40, 30, 20, 20]]] * count, prefix=prefix)


def lay_out(json_path, image_folder, count):
    """Every split numbers its pictures alike, so that a wrong folder would not be noticed by their names."""
    written = write_coco(Path("scratch"), split(count, "p"), name=f"{count}.json")
    Path(image_folder).mkdir(parents=True, exist_ok=True)
    for picture in Path("scratch/images").iterdir():
        picture.rename(Path(image_folder, picture.name))
    Path(json_path).parent.mkdir(parents=True, exist_ok=True)
    written.rename(json_path)


def check(rcnn, *arguments, status=0):
    summary = rcnn("check", "--json", *arguments, status=status).json
    return summary, " ".join(finding["message"] for finding in summary["findings"])


@pytest.mark.parametrize(
    "layout",
    [
        [
            ("annotations/instances_train2017.json", "train2017"),
            ("annotations/instances_val2017.json", "val2017"),
            ("annotations/captions_val2017.json", "x"),
        ],
        [(f"{name}/_annotations.coco.json", name) for name in ("train", "valid", "test")],
        [(f"annotations/{name}.json", f"images/{name}") for name in ("train", "val")],
        [(f"annotations/{name}_annotations.json", f"{name}/images") for name in ("train", "val")],
        [("train.json", "Images"), ("val.json", "valid")],
        [("Train.json", "Train"), ("validation.json", "validation"), ("test.json", "test")],
    ],
)
def test_each_layout_is_understood(layout, rcnn):
    for (annotations, images), count in zip(layout, (5, 3, 2)):
        lay_out(f"data/{annotations}", f"data/{images}", count)
    summary, said = check(rcnn, "--data", "data")
    assert (summary["train"]["images"], summary["val"]["images"], said) == (5, 3, "")
    assert all(Image.open(picture).width > 400 for picture in summary["pictures"])


def test_catalogue_names_are_looked_up_under_the_data_root(rcnn, monkeypatch):
    assert "RCNN_DATA_ROOT" in check(rcnn, "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", status=2)[1]
    for name, count in (("train", 4), ("val", 2)):
        lay_out(f"root/coco/annotations/instances_{name}2017.json", f"root/coco/{name}2017", count)
    monkeypatch.setenv("RCNN_DATA_ROOT", "root")
    assert check(rcnn, "--cfg", "e2e_faster_rcnn_R-50-FPN_1x")[0]["val"]["images"] == 2


@needs_shared
def test_the_catalogue_has_detectrons():
    for name, entry in json.loads((GOLDEN / "dataset_catalog.json").read_text()).items():
        assert CATALOGUE[name] == (entry["annotation_file"], entry["image_directory"], entry.get("image_prefix", ""))


def test_a_fixed_tenth_is_held_out_whatever_the_order_and_eval_finds_it_again(rcnn):
    coco, held = split(30, "p"), []
    for number, image in enumerate(coco["images"]):
        image["file_name"] = f"p{number}.png"
    for name in ("forwards", "backwards"):
        write_coco(Path(name), coco)
        assert (
            "a fixed tenth (3 images)" in rcnn(*TRAIN, "--data", name, "-o", f"{name}-run", "TEST.SCORE_THRESH=0").err
        )
        scored = rcnn(
            "eval", f"{name}-run", "--data", shutil.move(name, f"{name}-moved"), "-o", "scored", "--json"
        ).json
        again = rcnn("eval", "--detections", "scored/detections.json", "--data", f"{name}-moved", "--json").json
        assert again["images"] == scored["images"] == 3
        held.append({row["image_id"] for row in json.loads(Path("scored/detections.json").read_text())})
        coco["images"].reverse()
    assert held[0] == held[1]
    assert len(held[0]) == 3


def test_several_data_sets_are_joined_by_class_name(rcnn):
    write_coco(Path("a"), small_coco([[BOX]], names=["cat"]))
    write_coco(Path("b"), small_coco([[BOX, [1, 1, 9, 9], [2, 2, 9, 9]]], names=["owl", "cat"]))
    train = check(rcnn, "TRAIN.DATASETS=('a','b')", "TEST.DATASETS=b")[0]["train"]
    assert train["boxes_by_class"] == {"cat": 3, "owl": 1}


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


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["Annotations/a.xml", "JPEGImages/a.jpg"], "Pascal VOC"),
        (["train/labels/a.txt", "train/images/a.jpg", "data.yaml"], "YOLO"),
        (["labels/a.txt", "notes.json"], "YOLO"),
        (["a.json", "b.json"], "several files"),
        (["a.jpg"], "no annotation file"),
    ],
)
def test_a_folder_of_another_kind_is_told_what_it_is_and_what_is_read(files, said, rcnn):
    for name in files:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    error = rcnn("train", "--data", "data", status=2).err
    assert said in error
    assert "reads COCO json" in error


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not valid JSON"),
        ('{"images": [', "line 1 column 13"),
        ("[]", "not a COCO annotation file"),
        ('{"images": [{"id": []}]}', "$.images[0].id"),
        ('{"info":' + "[" * 100_000, "nested too deeply"),
        ('{"images": []}', "lists no images"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_json_is_named_with_its_fault(text, said, rcnn):
    Path("bad.json").write_text(text)
    error = rcnn("train", "--cfg", "demo", "--data", "bad.json", status=2).err
    assert "bad.json" in error
    assert said in error


def test_input_past_a_limit_is_refused_without_being_decoded(rcnn):
    data = write_coco(Path("data"), small_coco([[BOX], [BOX] * 20_001]))
    picture = bytearray(Path("data/images/p1.png").read_bytes())
    picture[16:24] = struct.collate(">II", 60_000, 60_000)
    picture[29:33] = struct.collate(">I", zlib.crc32(picture[12:29]))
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


def test_polygons_and_both_kinds_of_run_lengths_give_one_mask():
    polygon = [[10.0, 20, 190, 20, 10, 140]]
    rle = rle_ops.frPyObjects(polygon, 150, 200)[0]
    pixels = rle_ops.decode(rle).ravel("F")
    runs = np.diff([0, *np.flatnonzero(np.diff(pixels)) + 1, len(pixels)]).tolist()
    triangle = np.add.outer(np.arange(112), np.arange(112)) < 111
    for given_mask in (polygon, Rle((150, 200), rle["counts"].decode()), Rle((150, 200), runs)):
        mask, extent = small_mask(given_mask)
        np.testing.assert_allclose(extent, [10, 20, 190, 140], atol=1)
        assert ((mask > 127) != triangle).mean() < 0.02


@needs_shared
def test_under_a_tenth_of_cocos_training_pixels_are_padding():
    images = json.loads((SHARED / "data" / "coco-annotations" / "val2017_boxes.json").read_text())["images"]
    sizes, config = (
        np.array([(image["width"], image["height"]) for image in images]),
        build({"TRAIN.SCALES": (800,), "TRAIN.MAX_SIZE": 1333, "NUM_GPUS": 8}),
    )
    order, resized = TrainingSampler(sizes, config), resize_transform(sizes, 800, 1333, "one_scale").size
    plans = [order(iteration) for iteration in range(600)]
    used = sum(resized[slot.image].prod() for plan in plans for slot in plan.samples) / sum(
        16 * np.prod(plan.canvas) for plan in plans
    )
    print(f"{1 - used:.3f} padding")
    assert used > 0.9
    assert len({plan.canvas for plan in plans}) <= MAX_CANVASES + 3


def test_other_json_and_our_own_results_in_the_folder_do_not_confuse_it(rcnn):
    write_coco(Path("data"), split(4, "p"), "export.json")
    Path("data/train_config.json").write_text("{}")
    rcnn(*TRAIN, "--data", "data", "-o", "data/train_run")
    rcnn("eval", "data/train_run", "-o", "data/eval")
    assert check(rcnn, "--data", "data")[0]["train"]["images"] == 3


def test_no_command_overwrites_a_file_that_it_did_not_write(rcnn):
    data = write_coco(Path("data"), split(4, "p"), "boxes.json")
    assert "would overwrite its boxes.json" in rcnn("inspect-anchors", "--data", data, "-o", "data", status=2).err
    for _ in range(2):
        rcnn("inspect-anchors", "--data", data, "-o", "out")
    Path("out/train.png").touch()
    assert "would overwrite its train.png" in rcnn("check", "--data", data, "-o", "out", status=2).err


def test_the_last_image_of_a_class_is_never_held_out(rcnn):
    for rare in range(4):
        coco = small_coco([[BOX]] * 4, names=["cat"])
        coco["categories"].append({"id": 2, "name": "rare"})
        coco["annotations"][rare]["category_id"] = 2
        assert check(rcnn, "--data", write_coco(Path("data"), coco))[0]["train"]["boxes_by_class"] == {
            "cat": 2,
            "rare": 1,
        }


def test_blanks_count_as_absent_and_an_image_that_lost_its_boxes_is_not_background(rcnn):
    coco = small_coco([[BOX]] * 3)
    for row, blanks in zip(coco["annotations"], [{"bbox": None}, {"iscrowd": float("nan"), "area": ""}, {"area": -1}]):
        row |= blanks
    data = write_coco(Path(os.fsdecode(b"donn\xe9es")), coco)
    data.write_text(data.read_text().replace('"width": 100', '"width": "n/a"'))
    summary, said = check(rcnn, "--data", data, "--val", data)
    assert [summary["train"][key] for key in ("images", "boxes", "crowd")] == [2, 2, 0]
    assert "left with no usable box (p1.png)" in said
    Path("found.json").write_text(json.dumps([row | {"score": 1} for row in coco["annotations"][1:]]))
    assert rcnn("eval", "--detections", "found.json", "--data", data, "--json").json["bbox"]["APs"] == pytest.approx(1)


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
