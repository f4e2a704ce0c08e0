"""Which images validate: relatives stay together, and a run remembers."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.formats.coco import read_coco
from rcnn_cli.data.splits import near_duplicates
from rcnn_cli.data.splits.holdout import hold_out
from tests.scenes import BOX, BRIEF, load, names_of, numbered, read, save, scene, write_set
from tests.support import SHARED, needs_shared, small_coco


def unpictured(names, **columns):
    coco = small_coco([[BOX]] * len(names), names=["cat"])
    for image, name in zip(coco["images"], names):
        image["file_name"] = name
    dataset = read_coco(save("unpictured.json", coco), Findings())
    return replace(dataset, images=replace(dataset.images, **columns))


def held_out(dataset):
    nothing = np.zeros(len(dataset.images), bool)
    return names_of(dataset.with_images(hold_out(dataset, Findings(), nothing, nothing)))


def scored_names(rcnn, *arguments, data="data/all.json"):
    rcnn("eval", *arguments, "-o", "scored")
    names = {image["id"]: Path(image["file_name"]).name for image in load(data)["images"]}
    return {names[row["image_id"]] for row in load("scored/detections.json")}


@given(st.lists(st.text("ab012", min_size=1, max_size=6), min_size=4, max_size=90, unique=True), st.randoms())
def test_adding_images_moves_none_into_validation(names, rng):
    before = rng.sample(names, rng.randint(2, len(names)))
    trained = set(before) - held_out(unpictured(before))
    after = held_out(unpictured(names))
    assert after
    assert not after & trained


def test_numbered_images_give_exactly_a_tenth_and_others_about_that():
    assert len(held_out(unpictured(numbered(200)))) == 20
    for names in ([f"{10 * number}.jpg" for number in range(2000)], [f"{number:x}z.jpg" for number in range(2000)]):
        assert 160 < len(held_out(unpictured(names))) < 240  # three standard deviations


@pytest.mark.parametrize(
    "pattern",
    [
        "photo{0}_jpg.rf.{1}f{0}e.jpg",
        "match{0}_frame_{1:04}.jpg",
        "videos/clip{0}/{1:06}.jpg",
        "match{0}_frame_{1:04}_rgb.jpg.png",
        "seq_{0}_{1:06}_leftImg8bit.png",
        "match{0} frame ({1}).png",
        "video{0}_00m{1:02}s.png",
        "match{0}.mp4#t={1}.5.png",
        "upload/3fa{1}c{0:03}-match{0}_frame_{1}.png",
        "IMG_{0}_MOV-{1}_jpg.rf.a{1}b.jpg",
    ],
)
def test_copies_and_frames_that_their_names_show_stay_together(pattern):
    families = [{pattern.format(family, member) for member in range(6)} for family in range(30)]
    held = held_out(unpictured(sorted(set().union(*families))))
    assert sorted(len(held & family) for family in families) == [0] * 27 + [6] * 3


def test_frames_stay_together_by_their_video_id():
    coco = write_set("data/all.json", numbered(60))
    for image in coco["images"]:
        image["video_id"] = (image["id"] - 1) % 10
    held = read(save("data/all.json", coco))[0].val.images.own_ids()
    assert (len(held), len({id % 10 for id in held})) == (6, 1)


@pytest.mark.parametrize(
    "copy",
    [
        Image.Image.copy,
        ImageOps.mirror,
        lambda picture: picture.resize((128, 96)),
        lambda picture: ImageEnhance.Brightness(picture).enhance(1.1),
        lambda picture: picture.crop((1, 0, 64, 48)),
    ],
)
def test_pictures_that_look_the_same_stay_together_whatever_their_names(copy):
    pictures = {name: scene(name) for name in numbered(40)}
    twins = {name: hashlib.md5(name.encode()).hexdigest() + "z.jpg" for name in pictures}
    write_set("data/all.json", pictures | {twins[name]: copy(picture) for name, picture in pictures.items()})
    held = names_of(read("data")[0].val)
    assert 2 <= len(held) <= 8
    assert all((name in held) == (twin in held) for name, twin in twins.items())


def test_unnamed_clips_are_found_by_their_looks_and_a_single_one_gives_its_end():
    def frame(clip, time):
        return scene(f"clip {clip}").resize((128, 48)).crop((time, 0, time + 64, 48))

    write_set("many/all.json", {f"{8 * clip + time}.png": frame(clip, time) for clip in range(10) for time in range(8)})
    held = [int(name[:-4]) // 8 for name in names_of(read("many")[0].val)]
    assert set(np.bincount(held)) - {0} == {8}
    write_set("one/all.json", {f"frame_{time}.png": frame(0, time) for time in range(30)})
    data, said = read("one")
    assert (names_of(data.val), "too alike" in said) == ({"frame_27.png", "frame_28.png", "frame_29.png"}, True)


def test_a_long_clip_stays_whole_beside_short_ones_that_can_validate():
    clips = [set(numbered(length, pattern=f"{name}_frame_{{}}.png")) for name, length in zip("abc", (200, 10, 10))]
    assert held_out(unpictured(sorted(set().union(*clips)))) in (clips[1], clips[2], clips[1] | clips[2])


def test_eval_says_that_a_runs_validation_file_has_changed(rcnn):
    write_set("data/train.json", numbered(8))
    write_set("data/val.json", numbered(24, 20))
    rcnn(*BRIEF, "--data", "data", "-o", "run")
    assert "do not compare" not in rcnn("eval", "run", "-o", "out").err
    assert "do not compare" not in rcnn("eval", "run", "--detections", "out/detections.json").err
    write_set("data/val.json", numbered(27, 22))
    assert "now has 5 images, with 2 of the 4 that the run validated on" in rcnn("eval", "run").err


def test_the_search_finds_every_planted_copy_with_linear_work(monkeypatch):
    rng, compared, likeness = np.random.default_rng(0), [], near_duplicates.Looks.likeness
    monkeypatch.setattr(
        near_duplicates.Looks, "likeness", lambda *both: compared.append(len(both[0][0])) or likeness(*both)
    )
    for count in (200, 1600):
        originals = rng.integers(20, 230, (count, 8, 8, 3))
        thumbnails = np.concatenate([originals, originals + rng.integers(-12, 13, originals.shape)]).astype(np.uint8)
        groups = near_duplicates.near_duplicates(unpictured(numbered(2 * count), thumbnails=thumbnails).images)
        assert groups.tolist() == 2 * list(range(count))
    half = len(compared) // 2
    assert sum(compared[half:]) == 8 * sum(compared[:half])


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1, max_size=30))
def test_linking_gives_the_connected_components(pairs):
    reach = np.eye(20, dtype=bool)
    for one, other in pairs:
        reach[one, other] = reach[other, one] = True
    expected = np.linalg.matrix_power(reach, 32).argmax(1)
    assert near_duplicates.linked(np.arange(20), *np.array(pairs).T).tolist() == expected.tolist()


@needs_shared
def test_no_real_football_clip_is_on_both_sides():
    data = read(SHARED / "data" / "football" / "train.json")[0]
    train, val = ({name.rpartition("_")[0] for name in names_of(side)} for side in (data.train, data.val))
    assert val
    assert not train & val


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
    fixture = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1_held_out", Path("old"))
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
