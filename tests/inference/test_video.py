import signal
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rcnn_cli
from rcnn_cli.inference.detections_file import DetectionsFile
from rcnn_cli.inference.video import Video, VideoWriter
from tests.scenes import load

av = pytest.importorskip("av")
GREYS = np.array([[0, 80], [160, 240]], np.uint8)
QUARTERS = np.dstack([GREYS.repeat(16, 0).repeat(32, 1)] * 3)  # 64x32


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


def encode(path, frames, codec="libx264", format="yuv420p", ticks=None, matrix=None, aspect=1, **options):
    """`frames` are arrays, of RGB or of 16-bit grey, and a tick is a tenth of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, options=options)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], format
        context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_matrix(matrix)
        for pixels, tick in zip(frames, ticks or range(len(frames))):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24" if pixels.ndim == 3 else format)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def read(path, pixel_range=()):
    video = Video(path, pixel_range)
    return list(video.frames()), video.is_damaged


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


@pytest.mark.parametrize(
    ("a", "b", "c", "d", "shown"),
    [
        (-1, 0, 0, 1, GREYS[:, ::-1]),
        (1, 0, 0, -1, GREYS[::-1]),
        (0, 1, 1, 0, GREYS.T),
        (0, -1, -1, 0, GREYS.T[::-1, ::-1]),
        (0, 1, -1, 0, GREYS.T[:, ::-1]),
    ],
)
def test_a_frame_is_stretched_mirrored_and_turned_as_a_player_shows_it(a, b, c, d, shown):
    """The matrix takes the pixel x, y to ax + cy, bx + dy."""
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    [frame], _ = read(encode("clip.mp4", [QUARTERS], matrix=matrix, aspect=1.5))
    assert frame.image.size == ((96, 32) if a else (32, 96))
    np.testing.assert_allclose(frame.image.image.convert("L").resize((2, 2), Image.Resampling.BOX), shown, atol=5)


def test_times_go_forward_through_b_frames_dropped_frames_and_joined_files():
    joined = encode("joined.ts", [QUARTERS] * 3, ticks=[0, 1, 2])
    joined.write_bytes(joined.read_bytes() * 2)
    dropped = encode("dropped.avi", [QUARTERS] * 3, "mpeg4", ticks=[0, 10, 20])
    for path, ticks in ((encode("b.avi", [QUARTERS] * 8), range(8)), (joined, range(6)), (dropped, [0, 10, 20])):
        frames, is_damaged = read(path)
        assert ([frame.time for frame in frames], is_damaged) == ([tick / 10 for tick in ticks], False)


def test_a_cut_is_noticed_with_no_count_of_frames_and_a_hole_is_passed_over():
    noise = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    content = (path := encode("cut.mkv", noise)).read_bytes()
    assert not read(path)[1]
    path.write_bytes(content[: len(content) // 2])
    assert read(path)[1]
    with av.open(path := encode("hole.mp4", noise, g="1")) as container:
        packet = bytes(list(container.demux())[10])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    frames, is_damaged = read(path)
    assert ([frame.time for frame in frames], is_damaged) == ([tick / 10 for tick in range(30) if tick != 10], True)


@pytest.mark.parametrize(
    ("format", "pixel_range", "grey"),
    [("gray16le", (700, 1720), 80), ("gray10le", (700, 1720), 80), ("gray10le", (), 254)],
)
def test_deep_grey_is_read_by_the_models_range_or_else_its_own_bits(format, pixel_range, grey):
    [frame], _ = read(encode("deep.mkv", [np.full((16, 16), 1020, np.uint16)], "ffv1", format), pixel_range)
    np.testing.assert_allclose(frame.image.image, grey, atol=1)


def test_a_drawn_video_names_the_matrix_of_its_colours():
    with closing(VideoWriter(Path("drawn.mp4"), Fraction(10))) as writer:
        writer.add(Image.new("RGB", (16, 16), (30, 200, 30)), 0)
    with av.open("drawn.mp4") as container:
        [frame] = container.decode(video=0)
    assert frame.colorspace == 6  # BT.601, whose luma is 16 + 219 / 255 * (0.299 R + 0.587 G + 0.114 B)
    assert frame.to_ndarray()[0, 0] == pytest.approx(127.5, abs=2)
