"""What the report shows, and its controls."""

import base64
import io
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from PIL import Image

from rcnn_cli.report.drawing import place_labels
from tests.results import score
from tests.scenes import save, scene
from tests.support import random_boxes, seeds, small_coco, write_coco


def worst_images():
    page = Path("out/report.html").read_text("utf-8")
    return re.findall(r"<bdi>(p\d+)\.png", page.partition("The worst images")[2])


@pytest.fixture
def report(rcnn):
    """A crowd with few mistakes, an image with only mistakes and a brighter copy of it, and a swapped label."""
    grid = [[10 * (place % 10), 10 * (place // 10), 8, 8] for place in range(60)]
    coco = small_coco([grid, grid[:3], grid[:3], [[10, 10, 30, 30], [50, 20, 30, 30]]])
    rows = coco["annotations"]
    found = [row | {"score": 0.9} for row in rows[6:60] + rows[66:]]
    rows[66]["category_id"] = 1
    pictures = {id: np.array(scene(str(id)).resize((100, 80))) for id in (1, 2, 4)}
    pictures[4][10:40, 10:40] = (255, 0, 0)
    write_coco(Path(), coco, pictures=pictures | {3: pictures[2] + 20})
    score(rcnn, coco, found)
    return Path("out/report.html").absolute()


def test_the_worst_images_are_not_the_crowded_ones_nor_copies(report):
    assert worst_images() == ["p2", "p4", "p1"]


def test_a_close_up_shows_its_object_where_its_box_is(report):
    cats = report.read_text("utf-8").partition('<section data-class="1">')[2]
    crop = next(each for each in cats.split('<figure class="crop"') if "dog?" in each)
    picture = Image.open(io.BytesIO(base64.b64decode(re.search(r"base64,([^\"]+)", crop)[1])))
    rows, columns = np.nonzero((np.array(picture)[..., 0] > 200) & (np.array(picture)[..., 1] < 60))
    red = np.array([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]) * 100 / picture.width
    box = re.search(r'class="label" x="(.*?)" y="(.*?)" width="(.*?)" height="(.*?)"', crop).groups()
    assert list(map(float, box)) == [17, 17, 67, 67] == pytest.approx(red, abs=3)


@given(seeds)
def test_no_label_covers_another_or_leaves_the_picture(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.uniform(10, 60, 40)
    places = place_labels(random_boxes(rng, 40, 200, 100), lengths, 12, (200, 100))
    placed = np.array([[*place, place[0] + length, place[1] + 12] for place, length in zip(places, lengths) if place])
    covers = ((placed[:, None, :2] < placed[:, 2:] - 1e-9) & (placed[:, :2] < placed[:, None, 2:] - 1e-9)).all(2)
    assert (places[0] is not None, covers.sum()) == (True, len(placed))
    assert (placed >= 0).all()
    assert (placed[:, 2:] <= [200 + 1e-9, 100 + 1e-9]).all()


@pytest.mark.slow
def test_the_page_stays_under_10_mb_with_80_classes_of_noise(rcnn):
    rng = np.random.default_rng(0)
    boxes = [np.hstack([rng.uniform(0, 500, (90, 2)), rng.uniform(60, 120, (90, 2))]) for _ in range(40)]
    coco = small_coco(boxes, (1200, 1200), names=[f"class {label}" for label in range(80)])
    noise = {id: rng.integers(256, size=(1200, 1200, 3), dtype=np.uint8) for id in range(1, 41)}
    write_coco(Path(), coco, pictures=noise)
    found = [row | {"category_id": int(rng.integers(1, 81)), "score": rng.random()} for row in coco["annotations"]]
    rcnn("eval", "--detections", save("found.json", found), "--data", "annotations.json", "-o", "out")
    assert 3e6 < Path("out/report.html").stat().st_size < 10e6


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="it needs Chromium")
def test_the_controls_work_in_a_browser(report):
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService
    from selenium.webdriver.support.select import Select

    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = (
        "headless disable-gpu disable-quic disable-background-networking disable-component-update window-size=1200,900"
    )
    for flag in [*flags.split(), *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(report.as_uri())

        def shown(selector):
            return [each for each in browser.find_elements("css selector", selector) if each.is_displayed()]

        assert sorted(each.text for each in shown("h3")) == ["cat", "dog"]
        shown("[data-picks='2']")[0].click()
        assert [each.text for each in shown("h3, h4")] == ["dog", "False alarms", "Misses", "Suspect labels"]
        Select(shown("#class")[0]).select_by_visible_text("cat")
        shown("[data-shows=shelf-missed]")[0].click()
        assert [each.text for each in shown("h3, h4")] == ["cat", "Suspect labels"]
        assert shown(".matched")
        shown("[data-shows=matched]")[0].click()
        assert (shown(".matched"), bool(shown("g.missed"))) == ([], True)
        before = (scene := shown(".scene")[0]).size["width"]
        scene.click()
        assert scene.size["width"] > 1.9 * before
        assert browser.get_log("browser") == []
