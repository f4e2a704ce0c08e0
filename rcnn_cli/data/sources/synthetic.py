"""The demo's data: discs, squares and triangles on a noisy ground, with boxes, outlines and keypoints."""

import io
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from rcnn_cli.files.atomic import write_bytes, write_json
from rcnn_cli.files.paths import cache_folder

SHAPES = {"shapes_train": 400, "shapes_val": 48}
_CORNERS = {"disc": 24, "square": 4, "triangle": 3}
_SKELETON = {"keypoints": ["left", "centre", "right"], "skeleton": [[1, 2], [2, 3]]}
_WIDTH, _HEIGHT = 160, 128


def shapes_file(name: str) -> Path:
    """The annotation file of one of `SHAPES`, generated into the cache the first time."""
    path = cache_folder() / "shapes-2" / f"{name}.json"
    if not path.exists():
        write_shapes(path, SHAPES[name])
    return path


def write_shapes(path: Path, count: int) -> None:
    """Write `count` scenes, which depend only on the file's name, into an `images` folder beside it."""
    rng = random.Random(path.stem)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, count + 1):
        image, objects = _scene(rng)
        name = f"{path.stem}_{number:03}.jpg"
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=90)
        write_bytes(path.parent / "images" / name, encoded.getvalue())
        images.append({"id": number, "file_name": name, "width": _WIDTH, "height": _HEIGHT})
        for drawn in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": number, **drawn})
    categories = [{"id": label, "name": name} | _SKELETON for label, name in enumerate(_CORNERS, 1)]
    write_json(path, {"images": images, "annotations": annotations, "categories": categories})


def _scene(rng: random.Random) -> tuple[Image.Image, list[dict[str, Any]]]:
    noise = np.random.default_rng(rng.getrandbits(32)).integers(10, 90, (4, 5, 3), np.uint8)
    image = Image.fromarray(noise).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    circles: list[tuple[float, float, float]] = []
    objects = []
    for _ in range(6):
        radius = rng.uniform(12, 30)
        x = rng.uniform(radius, _WIDTH - radius)
        y = rng.uniform(radius, _HEIGHT - radius)
        if any(math.hypot(x - other_x, y - other_y) < radius + reach for other_x, other_y, reach in circles):
            continue
        circles.append((x, y, radius))
        label = rng.randrange(len(_CORNERS))
        corners = list(_CORNERS.values())[label]
        angles = 2 * np.pi * (np.arange(corners) + 0.5) / corners + rng.uniform(-0.2, 0.2)
        outline = np.stack([x + radius * np.sin(angles), y + radius * np.cos(angles)], 1).round(1)
        colour = tuple(rng.randrange(110, 256) for _ in range(3))
        ImageDraw.Draw(image).polygon(outline.ravel().tolist(), colour)
        box = [*outline.min(0).tolist(), *np.ptp(outline, axis=0).round(1).tolist()]
        area = round(corners * radius**2 * math.sin(2 * math.pi / corners) / 2, 1)
        points = [number for step in (-0.4, 0, 0.4) for number in (round(x + step * radius, 1), round(y, 1), 2)]
        polygons = [outline.ravel().tolist()]
        objects.append(
            {"category_id": label + 1, "bbox": box, "area": area, "segmentation": polygons, "keypoints": points}
        )
    return image, objects
