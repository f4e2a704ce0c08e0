import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rcnn_cli
from rcnn_cli.inference.detections_file import DetectionsFile
from tests.scenes import load

av = pytest.importorskip("av")


def write_clip(path, pictures, rotation=0, **options):
    """Ten frames a second, each of which stands alone."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, options={"crf": "4", "g": "1"})
        pictures = [picture.rotate(-rotation, expand=True) for picture in pictures]
        stream.codec_context.width, stream.codec_context.height = pictures[0].size
        stream.set_display_rotation(rotation)
        for picture in [*map(av.VideoFrame.from_image, pictures), None]:
            container.mux(stream.encode(picture))
    return path


@pytest.fixture
def pictures(shapes):
    return [Image.open(shapes / "images" / f"val_00{number}.jpg") for number in range(1, 7)]


def frames_of(path):
    with av.open(path) as container:
        return [(frame.time, frame.width > frame.height) for frame in container.decode(video=0)]


@pytest.mark.parametrize("rotation", [0, -90])
def test_frames_get_the_detections_of_their_pictures_upright(rotation, rcnn, demo_run, pictures):
    clip = write_clip("clip.mp4", pictures, rotation)
    summary = rcnn("predict", demo_run, clip, "--every", 2, "--threshold", 0.8, "-o", "out", "--json").json
    rows, detector = load("out/detections.json"), rcnn_cli.load(demo_run, "cpu")
    assert (summary["images"], summary["damaged"]) == (3, [])
    assert sorted({(row["frame"], row["time"]) for row in rows}) == [(0, 0), (2, 0.2), (4, 0.4)]
    for row in rows:
        [found] = detector.predict(pictures[row["frame"]])
        assert np.abs(found.boxes[:, :2] - row["bbox"][:2]).max(1).min() < 1.5
    assert frames_of("out/pictures/clip.mp4") == [(0, True), (0.2, True), (0.4, True)]
    assert [found.size for found in detector.stream(clip)] == [(160, 128)] * 6


def test_a_cut_off_video_keeps_its_first_frames_and_a_playlist_is_no_video(rcnn, demo_run, pictures):
    content = Path(write_clip("clip.mp4", pictures, movflags="faststart")).read_bytes()
    Path("cut.mp4").write_bytes(content[: len(content) * 6 // 10])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    ran = rcnn("predict", demo_run, "list.mp4", "cut.mp4", "-o", "out", "--json")
    assert (ran.json["damaged"], 1 <= ran.json["images"] <= 4) == (["list.mp4", "cut.mp4"], True)
    assert len(frames_of("out/pictures/cut.mp4")) == ran.json["images"]


def test_an_interrupted_video_keeps_what_was_done(rcnn, demo_run, pictures, monkeypatch):
    def add(self, found, place, add=DetectionsFile.add):
        return signal.raise_signal(signal.SIGINT) if place["frame"] == 3 else add(self, found, place)

    monkeypatch.setattr(DetectionsFile, "add", add)
    rcnn("predict", demo_run, write_clip("clip.mp4", pictures), "-o", "out", status=130)
    assert {row["frame"] for row in load("out/detections.json")} == {0, 1, 2}
    assert len(frames_of("out/pictures/clip.mp4")) == 3
