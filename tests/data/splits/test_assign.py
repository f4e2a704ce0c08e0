"""Which images each command trains on and scores."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.scenes import BOX, BRIEF, check, load, names_of, numbered, read, save, scene, write_set
from tests.support import ROOT, small_coco, write_coco


def test_several_data_sets_are_joined_by_class_name(rcnn):
    write_coco(Path("a"), small_coco([[BOX]], names=["cat"]))
    write_coco(Path("b"), small_coco([[BOX, [1, 1, 9, 9], [2, 2, 9, 9]]], names=["owl", "cat"]))
    train = check(rcnn, "TRAIN.DATASETS=('a','b')", "TEST.DATASETS=b")[0]["train"]
    assert train["boxes_by_class"] == {"cat": 3, "owl": 1}


def scored_names(rcnn, *arguments, data="data/all.json"):
    rcnn("eval", *arguments, "-o", "scored")
    names = {image["id"]: Path(image["file_name"]).name for image in load(data)["images"]}
    return {names[row["image_id"]] for row in load("scored/detections.json")}


def test_eval_says_that_a_runs_validation_file_has_changed(rcnn):
    write_set("data/train.json", numbered(8))
    write_set("data/val.json", numbered(24, 20))
    rcnn(*BRIEF, "--data", "data", "-o", "run")
    assert "do not compare" not in rcnn("eval", "run", "-o", "out").err
    assert "do not compare" not in rcnn("eval", "run", "--detections", "out/detections.json").err
    write_set("data/val.json", numbered(27, 22))
    assert "now has 5 images, with 2 of the 4 that the run validated on" in rcnn("eval", "run").err


def test_a_validation_image_is_left_out_of_training_and_a_near_duplicate_is_reported():
    write_set("data/train.json", ["a.png", "b.jpg", "c.png", "d.png"])
    copies = {
        "w.png": scene("a.png"),
        "x.png": Image.open("data/images/b.jpg"),
        "y.png": scene("c.png").resize((96, 72)),
    }
    write_set("data/val.json", copies | {"z.png": scene("z")})
    data, said = read("data")
    assert (names_of(data.train), len(data.val.images)) == ({"c.png", "d.png"}, 4)
    assert "2 images identical to a training image (w.png, x.png)" in said
    assert "1 image nearly identical to a training image (y.png like c.png)" in said
    data, said = read("data/train.json", val="data/train.json")
    assert (len(data.train.images), "4 images identical" in said) == (4, True)


def test_a_second_data_set_is_added_and_all_test_sets_choose_the_best_weights(rcnn):
    for name, count in (("cat", 2), ("dog", 3)):
        write_set(f"{name}/train.json", numbered(4, pattern=name + "{}.png"), name=name)
        write_set(f"{name}/val.json", numbered(count, pattern=name + "_v{}.png"), name=name)
    write_set("owls.json", ["owl.png"], name="owl")
    data = ["--data", "cat", "--data", "dog", "--data", "owls.json", "--data", "./cat"]
    ran = rcnn(*BRIEF, *data, "-o", "run", "--json")
    assert (ran.json["train_images"], ran.json["metrics"]["images"]) == (9, 5)
    assert "1 class with no object to validate on (owl)" in ran.err
    scored = rcnn("eval", "run", "--json").json
    assert [each["images"] for each in (scored, *scored["datasets"].values())] == [5, 2, 3]
    assert scored["bbox"]["lost"] == ran.json["metrics"]["bbox"]["lost"]


@pytest.mark.slow
def test_every_command_reads_the_runs_own_split_after_the_data_has_changed(rcnn):
    write_set("data/all.json", numbered(20))
    rcnn(*BRIEF, "--data", "data", "-o", "run")
    split = {side: {each["file_name"] for each in load("run/split.json")[side]} for side in ("train", "val")}
    assert (len(split["train"]), len(split["val"])) == (18, 2)
    first = rcnn("dump-blobs", "--cfg", "run", "--iteration", 3, "--json").json["images"]

    renamed = {f"other_{number * 7}.png": scene(name) for number, name in enumerate(numbered(20))}
    was = dict(zip(renamed, numbered(20)))
    write_set("data/all.json", renamed)
    assert rcnn(*BRIEF, "--data", "data", "-o", "run", "SOLVER.MAX_ITER=2", "--json").json["resumed_from"] == 1
    write_set("data/all.json", renamed | {name: scene(name) for name in numbered(60, 20)})
    shutil.copytree("data", "test")
    for data in ([], ["--data", "data"], ["--data", "test"]):
        assert {was[name] for name in scored_names(rcnn, "run", *data)} == split["val"]
    assert rcnn("eval", "--detections", "scored/detections.json", "--data", "data", "--json").json["images"] == 2
    save("found.json", [row | {"score": 1} for row in load("data/all.json")["annotations"]])
    for run in (["run"], ["--cfg", "run"]):
        assert rcnn("eval", *run, "--detections", "found.json", "--json").json["images"] == 2
    assert rcnn("eval", "--detections", "found.json", "--data", "data", "--json").json["images"] > 2
    again = rcnn("dump-blobs", "--cfg", "run", "--iteration", 3, "--json").json["images"]
    assert [each | {"file_name": was[each["file_name"]]} for each in again] == first
    assert "18 images that the model was trained on" in rcnn("eval", "run", "--data", "data/all.json").err

    rcnn(*BRIEF, "--data", "data", "-o", "tuned", "TRAIN.WEIGHTS=run")
    tuned = {was.get(each["file_name"]) for each in load("tuned/split.json")["val"]}
    assert tuned == split["val"] | {None}


def test_a_run_that_stored_no_split_keeps_its_own(rcnn):
    """The fixture is never made again. Its record lists the images that its release validated on."""
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1_held_out", Path("old"))
    shutil.move(fixture / "data", "data")
    expected = set(load(fixture / "validated.json"))
    assert scored_names(rcnn, fixture / "run", "--data", "data") == expected != names_of(read("data")[0].val)
    Path("scored/split.json").unlink()
    figures = rcnn("eval", "--detections", "scored/detections.json", "--data", "data", "--json").json
    assert figures["bbox"]["per_class"]["cat"]["objects"] == len(expected)
    resumed = rcnn(
        "train", "--cfg", fixture / "run", "--data", "data", "-o", fixture / "run", "SOLVER.MAX_ITER=2", "--json"
    )
    assert (resumed.json["resumed_from"], resumed.json["metrics"]["images"]) == (1, len(expected))
    assert list(resumed.json["metrics"]["bbox"]["per_class"]) == ["_background_", "cat"]
    write_set("data/all.json", numbered(30))
    assert "stored no list of its validation images" in rcnn("eval", fixture / "run", status=2).err


def test_a_finished_run_notices_other_pictures_areas_and_starting_weights(rcnn):
    def train(status=0):
        return rcnn(*BRIEF, "--data", "data", "-o", "run", "TRAIN.WEIGHTS=start.safetensors", status=status).err

    write_set("data/train.json", numbered(2))
    picture = scene("large").resize((640, 480))
    coco = write_set("data/val.json", {"v.jpg": picture})
    rcnn(*BRIEF, "--data", "data", "-o", "base")
    shutil.copy("base/model_best.safetensors", "start.safetensors")
    train()
    tags = Image.Exif()
    for tag, value, said in ((0x010E, "a caption", "already finished"), (0x0112, 3, "the validation data was")):
        tags[tag] = value
        picture.save("data/images/v.jpg", exif=tags)
        assert said in train(status=None)
    picture.save("data/images/v.jpg")
    save("data/val.json", coco | {"annotations": [coco["annotations"][0] | {"area": 10}]})
    assert "the validation data was" in train(status=2)
    save("data/val.json", coco)
    shutil.copy("run/model_final.safetensors", "start.safetensors")
    assert "no longer holds the weights" in train(status=2)
    Path("start.safetensors").unlink()
    assert "already finished" in train()


def test_another_tools_run_json_is_refused(rcnn):
    save("out/run.json", {"name": "my experiment", "format_version": "2"})
    assert "not rcnn's" in rcnn(*BRIEF, "-o", "out", status=2).err


def test_a_run_with_too_few_images_to_split_resumes(rcnn):
    write_set("data/all.json", ["only.png"])
    assert "scores are on the training images" in rcnn(*BRIEF, "--data", "data", "-o", "run").err
    assert "already finished" in rcnn(*BRIEF, "--data", "data", "-o", "run").err


@pytest.mark.parametrize("lost", [["a.png"], ["b.png"], ["a.png", "b.png"]])
def test_a_split_with_none_of_its_pictures_is_an_error_like_any_other(lost):
    write_set("data/train.json", ["a.png"])
    write_set("data/val.json", ["b.png"])
    for name in lost:
        Path("data/images", name).unlink()
    assert read("data")[1].count("1 image missing") == len(lost)
