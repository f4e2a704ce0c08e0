"""`Prediction`: what a detector found in one image, as users of Python get it."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.formats.coco_results import SURE_POINT, Results
from rcnn_cli.inference.results import Patch, as_results, mask_patches
from rcnn_cli.inference.sources import Source, decoded
from rcnn_cli.messages import InputError
from rcnn_cli.report.drawing import Drawing, Labelled, class_colour
from rcnn_cli.structures import ImageDetections

_LEAST_DRAWN_SIDE = 900


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first. Indexing it, as in `found[found.scores > 0.8]`, gives some of them."""

    boxes: Array  # [N, 4] as x1, y1, x2, y2, in the pixels of the image as it is displayed
    scores: Array
    labels: Array  # from 1
    names: list[str]
    size: tuple[int, int]  # the image's width and height
    path: Path | None  # of the image, if it came from a file
    _found: ImageDetections = field(repr=False)
    _config: Config = field(repr=False)
    _preview: Callable[[], Array | None] = field(repr=False)  # of an image that came from no file, while it is kept

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> Self:
        """By booleans, indices or a slice. A single index gives a prediction of one detection."""
        which = (
            which.numpy(force=True) if isinstance(which, Tensor) else which
        )  # or one boolean would pass for an index
        rows = np.atleast_1d(np.arange(len(self))[which])
        found = self._found.select(rows)
        names = [self.names[row] for row in rows]
        return replace(self, boxes=found.boxes, scores=found.scores, labels=found.labels, names=names, _found=found)

    @cached_property
    def masks(self) -> Array | None:
        """Booleans [N, height, width], or None if the model has no mask head."""
        if "masks" not in self._found.extras:
            return None
        masks = np.zeros((len(self), *self.size[::-1]), bool)
        for mask, patch in zip(masks, self.mask_patches()):
            left, top, right, bottom = patch.box
            mask[top:bottom, left:right] = patch.pixels
        return masks

    def mask_patches(self) -> Iterator[Patch]:
        """Each mask as the `left` and `top` of its `pixels`, which on a large picture are far fewer than `masks`."""
        return mask_patches(self._found, *self.size, self._config)

    @property
    def keypoints(self) -> Array | None:
        """[N, points, 3] as x, y and a confidence from 0 to 1, or None if the model has no keypoint head."""
        return self._found.extras["keypoints"] if self._config.MODEL.KEYPOINTS_ON else None

    @property
    def extras(self) -> dict[str, Array]:
        """What a user's own heads say of each detection, by name."""
        ours = ("masks", *["keypoints"] * self._config.MODEL.KEYPOINTS_ON)
        return {name: rows for name, rows in self._found.extras.items() if name not in ours}

    @property
    def highest_score(self) -> float:
        """The best score before any threshold, which tells how far an empty result was from finding anything."""
        return self._found.top_score

    def as_results(self) -> Results:
        return as_results(self._found, 0, np.array(self.size), np.ones(2), self._config)

    def rles(self) -> list[dict[str, Any]]:
        """The masks as COCO's run lengths; none if the model has no mask head."""
        return self.as_results().rles(np.array([self.size])) if "masks" in self._found.extras else []

    def drawn_on(self, image: Source) -> Image.Image:
        """An upright copy of the image, from 640 to 1,600 pixels long, that shows the detections."""
        drawing = Drawing(decoded(image, self._config.PIXEL_RANGE, _LEAST_DRAWN_SIDE).image, self.size)
        zoomed = self._found._replace(boxes=self.boxes * np.float32(drawing.zoom))
        for patch, label in zip(mask_patches(zoomed, *drawing.image.size, self._config), self.labels.tolist()):
            if patch.pixels.size:
                drawing.mask(patch.pixels, class_colour(label), [side / drawing.zoom for side in patch.box])
        for points in () if self.keypoints is None else self.keypoints:
            drawing.skeleton(points[:, :2], points[:, 2] >= SURE_POINT, self._config.KRCNN.SKELETON)
        drawing.labelled_boxes(list(map(Labelled, self.boxes.tolist(), self.labels, self.names, self.scores.tolist())))
        return drawing.image

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows. With None, as when the image is gone, it shows the numbers."""
        pixels = self._preview()
        if (source := self.path if pixels is None else Image.fromarray(pixels.astype(np.uint8))) is None:
            return None
        try:
            drawn = self.drawn_on(source)
        except InputError:
            return None
        drawn.save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()
