"""Pictures inside a page: reading them at the size that is needed, and writing them into the page's own text."""

import base64
import io
from contextlib import suppress

from PIL import Image

from rcnn_cli.data.dataset import Images
from rcnn_cli.data.images.decode import ImageError, read_image


def picture_of(images: Images, image: int, least_side: float) -> Image.Image | None:
    """Return the picture, reduced if its shorter side stays at `least_side`, or None if it is not at hand."""
    with suppress(ImageError):
        return read_image(images.paths[image], images.upright[image], max(1, round(least_side))).image
    return None


def data_url(picture: Image.Image, most_bytes: int) -> str:
    """Encode `picture` as a JPEG, at a lower quality if that is what it takes to fit in `most_bytes`."""
    for quality in (75, 50, 25, 10):
        picture.save(encoded := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if encoded.tell() <= most_bytes:
            break
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
