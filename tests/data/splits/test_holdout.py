"""The automatic choice of validation images."""

import hashlib
import json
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
from rcnn_cli.data.groups import linked
from rcnn_cli.data.splits import near_duplicates
from rcnn_cli.data.splits.holdout import hold_out
from tests.scenes import BOX, TRAIN, check, names_of, numbered, read, save, scene, split, write_set
from tests.support import SHARED, needs_shared, small_coco, write_coco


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


def test_the_last_image_of_a_class_is_never_held_out(rcnn):
    for rare in range(4):
        coco = small_coco([[BOX]] * 4, names=["cat"])
        coco["categories"].append({"id": 2, "name": "rare"})
        coco["annotations"][rare]["category_id"] = 2
        assert check(rcnn, "--data", write_coco(Path("data"), coco))[0]["train"]["boxes_by_class"] == {
            "cat": 2,
            "rare": 1,
        }


def unpictured(names, **columns):
    coco = small_coco([[BOX]] * len(names), names=["cat"])
    for image, name in zip(coco["images"], names):
        image["file_name"] = name
    dataset = read_coco(save("unpictured.json", coco), Findings())
    return replace(dataset, images=replace(dataset.images, **columns))


def held_out(dataset):
    nothing = np.zeros(len(dataset.images), bool)
    return names_of(dataset.with_images(hold_out(dataset, Findings(), nothing, nothing)))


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
    assert linked(np.arange(20), *np.array(pairs).T).tolist() == expected.tolist()


@needs_shared
def test_no_real_football_clip_is_on_both_sides():
    data = read(SHARED / "data" / "football" / "train.json")[0]
    train, val = ({name.rpartition("_")[0] for name in names_of(side)} for side in (data.train, data.val))
    assert val
    assert not train & val
