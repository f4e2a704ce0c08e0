"""Detecting objects in any images: the Python interface, which `rcnn predict` also goes through."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from rcnn_cli.config.keys import flatten
from rcnn_cli.config.merge import Request
from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.arrays import from_array
from rcnn_cli.data.images.bit_depth import PixelRange, extent_of, flattened_warning, is_flattened
from rcnn_cli.data.images.decode import DecodedImage, ImageError, as_decoded, decoding, has_pages, read_image
from rcnn_cli.data.loading.collate import HostBatch, collate
from rcnn_cli.data.loading.examples import Example, SampleSpec, example_of
from rcnn_cli.data.loading.transforms import padded
from rcnn_cli.inference.batching import images_at_once
from rcnn_cli.inference.runner import ImageDetections, InferenceRunner
from rcnn_cli.messages import InputError, log
from rcnn_cli.report.drawing import Drawing, class_colour
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.runtime.process_state import default_modes
from rcnn_cli.weights.load_detector import classes_found_by, loaded_model, model_weights, threshold_of

Source = str | os.PathLike[str] | Image.Image | Array | Tensor | DecodedImage
_Canvas = tuple[int, int]
_Members = list[tuple[int, Example]]  # of a batch, each with its place among the sources
_Failures = deque[tuple[int, InputError]]
_LEAST_DRAWN_SIDE = 900
_MOST_WAITING = 64  # decoded images that wait for others of their size


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first."""

    boxes: Array  # [N, 4] as x1, y1, x2, y2, in the pixels of the image as it is displayed
    scores: Array
    labels: Array  # from 1
    names: list[str]
    size: tuple[int, int]  # the image's width and height
    _found: ImageDetections = field(repr=False)
    _config: Config = field(repr=False)

    @cached_property
    def masks(self) -> Array | None:
        """Booleans [N, height, width], or None if the model has no mask head."""
        if not self._config.MODEL.MASK_ON:
            return None
        return np.array(list(self._found.masks(*self.size, self._config)), bool).reshape(-1, *self.size[::-1])

    @property
    def highest_score(self) -> float:
        """Before any threshold: the thing to know when nothing is found."""
        return self._found.top_score

    def rles(self) -> list[dict[str, Any]]:
        """The masks as COCO's run lengths; none if the model has no mask head."""
        counts = self._found.rles(*self.size, self._config) if self._config.MODEL.MASK_ON else []
        return [{"size": list(self.size[::-1]), "counts": each} for each in counts]

    def drawn_on(self, image: Source) -> Image.Image:
        """An upright copy of the image, from 640 to 1,600 pixels long, that shows the detections."""
        drawing = Drawing(_decoded(image, self._config.PIXEL_RANGE, _LEAST_DRAWN_SIDE).image, self.size)
        if self._config.MODEL.MASK_ON:
            zoomed = self._found._replace(boxes=self.boxes * np.float32(drawing.zoom))
            for mask, label in zip(zoomed.masks(*drawing.image.size, self._config), self.labels.tolist()):
                drawing.mask(mask, class_colour(label))
        rows = list(zip(self.boxes.tolist(), self.labels.tolist(), self.names, self.scores.tolist()))
        for box, label, name, score in reversed(rows):  # the best ends on top
            drawing.labelled_box(box, label, name, score)
        return drawing.image

    def __len__(self) -> int:
        return len(self.scores)


class Predictor:
    @default_modes()
    def __init__(self, source: str | None, request: Request, hardware: Hardware) -> None:
        weights = model_weights(source, request)
        model = loaded_model(weights, request)
        if model.config.stored_proposals:
            raise InputError(
                f"{weights.source} is a Fast R-CNN, which needs stored proposals. Use `rcnn eval`, "
                "with TEST.PROPOSAL_FILES."
            )
        self.config = model.config
        self.classes, self.category_ids, _ = classes_found_by(model, weights)
        self.threshold = threshold_of(weights)
        self._has_warned_of_levels = False
        self._inference = InferenceRunner(model, start_runtime(hardware))
        key = "RETINANET.INFERENCE_TH" if self.config.RETINANET.RETINANET_ON else "TEST.SCORE_THRESH"
        self._own_threshold = (
            0.0 if key in request.cli_overrides else flatten(self.config)[key]
        )  # one typed outright stands
        self._lowered: dict[float, InferenceRunner] = {}

    def _inference_down_to(self, threshold: float | None) -> InferenceRunner:
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a score from 0 to 1, not {threshold}.")
        if threshold is None or threshold >= self._own_threshold:
            return self._inference
        usual = self._inference
        lowered = self._lowered.get(threshold) or InferenceRunner(usual.model, usual.runtime, threshold)
        self._lowered = {threshold: lowered}  # each holds a copy of the model
        return lowered

    def predict(self, pictures: Source | Iterable[Source], threshold: float | None = None) -> list[Prediction]:
        """A prediction for each path, PIL image, RGB array or tensor, without the scores under `threshold`."""
        is_one = isinstance(pictures, str | os.PathLike | Image.Image) or (
            isinstance(pictures, np.ndarray | Tensor) and pictures.ndim < 4
        )
        sources: Any = [pictures] if is_one else pictures
        predictions = {}
        for place, outcome in self.stream(sources, threshold):
            if isinstance(outcome, InputError):
                raise outcome
            predictions[place] = outcome
        return [predictions[place] for place in sorted(predictions)]

    def stream(
        self, sources: Iterable[Source], threshold: float | None
    ) -> Iterator[tuple[int, Prediction | InputError]]:
        """Each source's place and outcome, in no fixed order and in bounded memory."""
        sent: deque[_Members] = deque()
        failures: _Failures = deque()

        def batches() -> Iterator[HostBatch]:
            for canvas, members in self._batches(sources, failures):
                sent.append(members)
                yield collate([example for _, example in members], canvas)

        for some in self._inference_down_to(threshold)(batches()):
            for (place, example), every in zip(sent.popleft(), some):
                yield place, self._prediction(every.above(threshold or 0), example)
            while failures:
                yield failures.popleft()
        yield from failures

    def _prediction(self, found: ImageDetections, example: Example) -> Prediction:
        width, height = example.transform.original_size.tolist()
        names = [self.classes[label - 1] for label in found.labels]
        return Prediction(found.boxes, found.scores, found.labels, names, (width, height), found, self.config)

    def _batches(self, sources: Iterable[Source], failures: _Failures) -> Iterator[tuple[_Canvas, _Members]]:
        alike: dict[_Canvas, _Members] = {}
        most_pixels = self._inference.runtime.pixels_at_once
        for place, loading in enumerate(self._loading(sources)):
            try:
                example = loading.result()
            except InputError as error:
                failures.append((place, error))
                continue
            width, height = padded(example.transform.size, self.config.pad_multiple).tolist()
            alike.setdefault((width, height), []).append((place, example))
            if len(alike[width, height]) == images_at_once((width, height), most_pixels, self.config):
                yield (width, height), alike.pop((width, height))
            elif sum(map(len, alike.values())) > _MOST_WAITING:
                fullest = max(alike, key=lambda canvas: len(alike[canvas]))
                yield fullest, alike.pop(fullest)
        yield from alike.items()

    def _loading(self, sources: Iterable[Source]) -> Iterator[Future[Example]]:
        threads = 1 if self._inference.runtime.device.type == "cpu" else min(8, os.cpu_count() or 1)
        with ThreadPoolExecutor(threads) as pool:
            ahead: deque[Future[Example]] = deque()
            for source in sources:
                try:
                    ahead.append(pool.submit(self._example, _kept(source)))
                except InputError as error:
                    ahead.append(Future())
                    ahead[-1].set_exception(error)
                if len(ahead) > 2 * threads:
                    yield ahead.popleft()
            yield from ahead

    def _example(self, source: Source) -> Example:
        test = self.config.TEST
        picture = _decoded(source, self.config.PIXEL_RANGE)
        self._warn_of_loss(source, picture)
        return example_of(picture, SampleSpec(0, test.SCALE, test.MAX_SIZE), self.config)

    def _warn_of_loss(self, source: Source, picture: DecodedImage) -> None:
        """Say what the network will not see of an image: its other pages, or its contrast."""
        if isinstance(source, str | os.PathLike) and has_pages(os.fspath(source)):
            log.warning(f"Only the first page of {source} is read. `PIL.ImageSequence.Iterator` gives them all.")
        if picture.levels is not None and not self._has_warned_of_levels:
            extent = extent_of(picture.levels)
            if is_flattened(extent, self.config.PIXEL_RANGE):
                self._has_warned_of_levels = True
                log.warning(flattened_warning(_name(source), extent, self.config.PIXEL_RANGE))


def _name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "a picture"


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        with decoding():
            yield
    except ImageError as error:
        raise InputError(f"Cannot read {_name(source)}: {error}.") from error


def _decoded(source: Source, pixel_range: PixelRange, least_side: int | None = None) -> DecodedImage:
    with _reading(source):
        if isinstance(source, str | os.PathLike):
            return read_image(os.fspath(source), least_side=least_side, pixel_range=pixel_range)
        if isinstance(source, Image.Image):
            return as_decoded(source, pixel_range=pixel_range)
        return source if isinstance(source, DecodedImage) else from_array(source, pixel_range)


def _kept(source: Source) -> Source:
    """A camera's loop may refill one array, and a `with` block close its image, before a thread gets there."""
    with _reading(source):
        if isinstance(source, Tensor):
            return source.detach().clone()
        return source.copy() if isinstance(source, np.ndarray | Image.Image) else source
