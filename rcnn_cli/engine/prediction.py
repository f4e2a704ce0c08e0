"""Detecting objects in any pictures: the Python interface, which `rcnn predict` also goes through."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from rcnn_cli.config.building import Request, updated
from rcnn_cli.config.keys import flatten
from rcnn_cli.config.schema import Config
from rcnn_cli.data.batches import Packed, pack
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.examples import Example, Slot, example_of, least_side
from rcnn_cli.data.order import images_at_once
from rcnn_cli.data.pictures import PictureError, as_picture, read_picture
from rcnn_cli.data.resize import padded
from rcnn_cli.engine.inference import Found, Inference
from rcnn_cli.engine.resolve import for_inference
from rcnn_cli.engine.runtime import Hardware, start_runtime
from rcnn_cli.explain.drawing import Drawing, class_colour
from rcnn_cli.messages import InputError
from rcnn_cli.model.building import build_detector
from rcnn_cli.model.detector import Detector
from rcnn_cli.weights.loading import load_whole
from rcnn_cli.weights.reading import read_weights
from rcnn_cli.weights.record import Classes, Weights

Source = str | os.PathLike[str] | Image.Image | Array
_THRESHOLDS = ("TEST.SCORE_THRESH", "RETINANET.INFERENCE_TH")
_MOST_WAITING = 64  # decoded pictures that wait for others of their size


@dataclass(frozen=True)
class Prediction:
    """One picture's detections, best first."""

    boxes: Array  # [N, 4] as x1, y1, x2, y2, in the pixels of the picture as it is displayed
    scores: Array
    labels: Array  # from 1
    names: list[str]
    size: tuple[int, int]  # the picture's width and height
    _found: Found = field(repr=False)
    _config: Config = field(repr=False)

    @cached_property
    def masks(self) -> Array | None:
        """Booleans [N, height, width], or None if the model has no mask head."""
        if not self._config.MODEL.MASK_ON:
            return None
        return np.array(list(self._found.masks(*self.size, self._config)), bool).reshape(-1, *self.size[::-1])

    def rles(self) -> list[dict[str, Any]]:
        """The masks as COCO's run lengths; none if the model has no mask head."""
        counts = self._found.rles(*self.size, self._config) if self._config.MODEL.MASK_ON else []
        return [{"size": list(self.size[::-1]), "counts": each} for each in counts]

    def drawn_on(self, image: Image.Image) -> Image.Image:
        """A copy of the picture, from 640 to 1,600 pixels long, that shows the detections."""
        drawing = Drawing(image.convert("RGB"), self.size)
        if self._config.MODEL.MASK_ON:
            zoomed = self._found._replace(boxes=self.boxes * np.float32(drawing.zoom))
            for mask, label in zip(zoomed.masks(*drawing.image.size, self._config), self.labels.tolist()):
                drawing.mask(mask, class_colour(label))
        for box, label, name, score in reversed(
            list(zip(self.boxes.tolist(), self.labels.tolist(), self.names, self.scores.tolist()))
        ):
            drawing.labelled_box(box, label, name, score)
        return drawing.image

    def __len__(self) -> int:
        return len(self.scores)


def model_weights(source: str | None, request: Request) -> Weights:
    asked = request.build()
    if not (source := source or asked.TEST.WEIGHTS):
        raise InputError("There is no model. Give a run's folder or a weights file, or set TEST.WEIGHTS.")
    return read_weights(source, asked.RESNETS.NORM_EPSILON)


def loaded_model(weights: Weights, request: Request, lowest_score: float = 1.0) -> Detector:
    """Its own threshold is brought down to `lowest_score`, unless the command line sets it."""
    config = for_inference(request, weights)
    lowered = {name: min(lowest_score, flatten(config)[name]) for name in _THRESHOLDS if name not in request.typed}
    model = build_detector(updated(config, lowered), initialise=False)
    load_whole(model, weights)
    return model


def classes_found_by(model: Detector, weights: Weights) -> Classes:
    return Classes(("object",), (1,)) if model.config.MODEL.RPN_ONLY else weights.classes


class Predictor:
    def __init__(self, source: str | None, request: Request, hardware: Hardware, lowest_score: float = 1.0) -> None:
        weights = model_weights(source, request)
        model = loaded_model(weights, request, lowest_score)
        if model.config.stored_proposals:
            raise InputError(
                f"{weights.source} is a Fast R-CNN, which needs stored proposals. Use `rcnn eval`, "
                "with TEST.PROPOSAL_FILES."
            )
        self.config, (self.classes, self.category_ids, _) = model.config, classes_found_by(model, weights)
        self._inference = Inference(model, start_runtime(hardware))

    def predict(self, pictures: Source | Iterable[Source], threshold: float = 0.0) -> list[Prediction]:
        """A prediction for each path, PIL image or uint8 RGB array [H, W, 3], without the scores under `threshold`."""
        is_one = isinstance(pictures, str | os.PathLike | Image.Image) or (
            isinstance(pictures, np.ndarray) and pictures.ndim < 4
        )
        sources: Any = [pictures] if is_one else pictures
        predictions = {}
        for place, outcome in self.stream(sources, threshold):
            if isinstance(outcome, InputError):
                raise outcome
            predictions[place] = outcome
        return [predictions[place] for place in sorted(predictions)]

    def stream(self, sources: Iterable[Source], threshold: float) -> Iterator[tuple[int, Prediction | InputError]]:
        """Each source's place and outcome, in no fixed order and in bounded memory."""
        sent: deque[list[tuple[int, Example]]] = deque()
        failures: deque[tuple[int, InputError]] = deque()

        def batches() -> Iterator[Packed]:
            for canvas, members in self._batches(sources, failures):
                sent.append(members)
                yield pack([example for _, example in members], canvas)

        for some in self._inference(batches()):
            for (place, example), every in zip(sent.popleft(), some):
                found, (width, height) = every.above(threshold), example.fit.own_size.tolist()
                names = [self.classes[label - 1] for label in found.labels]
                yield (
                    place,
                    Prediction(found.boxes, found.scores, found.labels, names, (width, height), found, self.config),
                )
            while failures:
                yield failures.popleft()
        yield from failures

    def _batches(
        self, sources: Iterable[Source], failures: deque[tuple[int, InputError]]
    ) -> Iterator[tuple[tuple[int, int], list[tuple[int, Example]]]]:
        alike: dict[tuple[int, int], list[tuple[int, Example]]] = {}
        for place, loading in enumerate(self._loading(sources)):
            try:
                example = loading.result()
            except InputError as error:
                failures.append((place, error))
                continue
            width, height = padded(example.fit.size, self.config.pad_multiple).tolist()
            alike.setdefault((width, height), []).append((place, example))
            if len(alike[width, height]) == images_at_once(
                (width, height), self._inference.runtime.pixels_at_once, self.config
            ):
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
                # A camera's loop may refill one array, and a `with` block close its image, before a thread gets there.
                ahead.append(
                    pool.submit(
                        self._example, source.copy() if isinstance(source, np.ndarray | Image.Image) else source
                    )
                )
                if len(ahead) > 2 * threads:
                    yield ahead.popleft()
            yield from ahead

    def _example(self, source: Source) -> Example:
        test = self.config.TEST
        try:
            if isinstance(source, str | os.PathLike):
                picture = read_picture(os.fspath(source), least_side=least_side(test.SCALE, self.config))
            else:
                picture = as_picture(source if isinstance(source, Image.Image) else _as_image(source))
        except PictureError as error:
            raise InputError(
                f"Cannot read {source if isinstance(source, str | os.PathLike) else 'a picture'}: {error}."
            ) from error
        return example_of(picture, Slot(0, test.SCALE, test.MAX_SIZE), self.config)


def _as_image(array: Array) -> Image.Image:
    array = np.asarray(array)
    if (
        array.dtype != np.uint8
        or not array.size
        or array.ndim not in (2, 3)
        or array.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise PictureError(
            f"an array must be uint8 [height, width, 3], in RGB order, and this is {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
