"""What is assumed of Pillow."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from rcnn_cli.data.images.decode import ImageError, read_image
from tests.scenes import numbered, scene, write_set
from tests.support import small_coco, write_coco

STORED = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
# The EXIF standard says, for each tag, which sides of the upright picture the first row and the first column lie on.
UPRIGHT = {
    1: STORED,
    2: STORED[:, ::-1],
    3: STORED[::-1, ::-1],
    4: STORED[::-1],
    5: STORED.T,
    6: STORED.T[:, ::-1],
    7: STORED.T[::-1, ::-1],
    8: STORED.T[::-1],
}


@pytest.mark.parametrize("options", [{"format": "PNG"}, {"format": "TIFF"}, {"format": "TIFF", "compression": "lzw"}])
def test_every_orientation_is_applied_or_not_as_asked(options):
    for orientation, upright in UPRIGHT.items():
        tags = Image.Exif()
        tags[0x0112] = orientation
        Image.fromarray(STORED).save("picture", exif=tags, **options)
        for is_upright, expected in ((True, upright), (False, STORED)):
            picture = read_image("picture", is_upright)
            assert_array_equal(np.asarray(picture.image)[..., 0], expected)
            assert (picture.size, picture.orientation) == (expected.shape[::-1], orientation)


def test_an_orientation_of_the_wrong_type_is_passed_over():
    entry = struct.pack(">HHL", 0x0112, 5, 1) + b"\0\6\0\0"
    Image.fromarray(STORED).save("picture.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x01" + entry + bytes(24))
    assert read_image("picture.jpg").size == (6, 4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "GIF", "AVIF", "PPM", "JPEG2000"])
def test_a_damaged_file_is_read_or_refused_with_a_reason(kind):
    rng, encoded, reasons = np.random.default_rng(0), io.BytesIO(), []
    Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(encoded, kind)
    for _ in range(60):
        content = np.frombuffer(encoded.getvalue(), np.uint8).copy()
        content[rng.integers(min(600, len(content)), size=6)] = rng.integers(256, size=6)
        Path("picture").write_bytes(content.tobytes())
        try:
            read_image("picture")
        except ImageError as error:
            reasons.append(str(error))
    assert reasons
    assert all(reasons)


@pytest.mark.parametrize("level", [-1, 65536])
def test_pixels_past_16_bits_are_refused_and_not_clipped(level):
    Image.fromarray(np.array([[0, 65535]], np.int32)).save("fits.tif")
    assert np.asarray(read_image("fits.tif", pixel_range=()).image)[0, :, 0].tolist() == [0, 255]
    Image.fromarray(np.array([[0, level]], np.int32)).save("wide.tif")
    with pytest.raises(ImageError, match="range is unknown"):
        read_image("wide.tif", pixel_range=())


def test_a_labelled_file_of_several_pages_gets_a_warning(rcnn):
    write_set("data/all.json", names := numbered(3, pattern="{}.tif"))
    scene(names[1]).save("data/images/1.tif", save_all=True, append_images=[scene("other")])
    [warning] = [line for line in "".join(rcnn("check", "--data", "data")[1:]).splitlines() if "several pages" in line]
    assert "1 image with several pages" in warning


def test_a_nearly_black_picture_gets_a_warning(rcnn):
    coco = small_coco([[[10, 10, 30, 20], [50, 10, 30, 20]]] * 3)
    file = write_coco(Path("data"), coco, pictures={2: np.full((80, 100, 3), 4095 >> 8, np.uint8)})
    assert "1 image nearly black (p2.png)" in json.dumps(rcnn("check", "--data", file, "--json").json["findings"])
