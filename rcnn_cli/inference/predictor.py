"""`Predictor`, which `rcnn_cli.load` gives and `rcnn predict` also goes through: a detector for any images."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rcnn_cli.config.architectures import score_threshold_key
from rcnn_cli.config.keys import flatten
from rcnn_cli.config.merge import Request
from rcnn_cli.cores import usable_cores
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.bit_depth import extent_of, flattened_warning, is_flattened
from rcnn_cli.data.images.decode import DecodedImage, has_pages
from rcnn_cli.data.loading.collate import HostBatch, collate
from rcnn_cli.data.loading.examples import Example, unlabelled_example
from rcnn_cli.data.loading.prefetch import prefetched
from rcnn_cli.inference.batching import batches_by_canvas
from rcnn_cli.inference.onnx_runner import OnnxRunner, start_onnx
from rcnn_cli.inference.per_image import NO_PROPOSALS, Runner, detect_each_image, shrinking_warning, uses_tiles_or_tta
from rcnn_cli.inference.prediction import Prediction
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.inference.sources import Source, copied, decoded, each_source, name_of, path_of
from rcnn_cli.messages import InputError, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.own_parts import OwnParts
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.structures import ImageDetections
from rcnn_cli.weights.load_detector import classes_found_by, model_and_config, model_weights, threshold_of

_MOST_WAITING = 64  # decoded images that wait for others of their size
_MOST_PREVIEWS, _PREVIEW_SIDE = 32, 1600

_Outcomes = Iterator[tuple[int, Prediction | InputError]]
_Failures = deque[tuple[int, InputError]]


def _among(predictions: _Outcomes, failures: _Failures) -> _Outcomes:
    """The `predictions`, each followed by the failures that have come up meanwhile."""
    for prediction in predictions:
        yield prediction
        while failures:
            yield failures.popleft()
    yield from failures


class _Loaded(NamedTuple):
    place: int  # among the sources
    path: Path | None
    example: Example


class _Previews(dict[int, Array]):
    """The latest images that came from no file, for a notebook to show. Holding them all would leak."""

    keys_given = count()

    def add(self, pixels: Array) -> int:
        self[key := next(self.keys_given)] = pixels
        for old in list(self)[:-_MOST_PREVIEWS]:
            self.pop(old, None)
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a pickled prediction takes no images along


class Predictor:
    def __init__(self, source: str | None, request: Request, hardware: Hardware, own: OwnParts) -> None:
        weights = model_weights(source, request)
        model, self.config = model_and_config(weights, request, own)
        if self.config.stored_proposals:
            raise InputError(
                f"{weights.source} is a Fast R-CNN, which needs stored proposals. Use `rcnn eval`, "
                "with TEST.PROPOSAL_FILES."
            )
        self.classes, self.category_ids, _ = classes_found_by(self.config, weights)
        self.keypoint_names = self.config.KRCNN.NAMES if self.config.MODEL.KEYPOINTS_ON else ()
        self.threshold = threshold_of(weights)
        self._runner: Runner = (
            InferenceRunner(model, start_runtime(hardware))
            if model
            else start_onnx(weights.graph, self.config, hardware)
        )
        key = score_threshold_key(self.config)
        is_overridden = model is not None and key in request.cli_overrides  # an override stands
        self.least_score = 0.0 if is_overridden else flatten(self.config)[key]
        self._lowered: dict[float, InferenceRunner] = {}
        self._previews = _Previews()
        self._has_warned_of_levels = self._has_warned_of_size = self._has_warned_of_threshold = False

    @property
    def model(self) -> Detector:
        """The module that runs, for forward hooks."""
        if isinstance(self._runner, OnnxRunner):
            raise AttributeError("An ONNX file has no PyTorch module.")
        return self._runner.model

    def predict(self, pictures: Source | Iterable[Source], threshold: float | None = None) -> list[Prediction]:
        """A prediction for each path, PIL image, RGB array or tensor, without the scores under `threshold`.

        A folder stands for the images under it.
        """
        predictions = {}
        for place, outcome in self.outcomes(each_source(pictures, self.config.PIXEL_RANGE), threshold):
            if isinstance(outcome, InputError):
                raise outcome
            predictions[place] = outcome
        return [predictions[place] for place in sorted(predictions)]

    def stream(
        self, frames: Source | Iterable[Source], threshold: float | None = None, batch_size: int = 1
    ) -> Iterator[Prediction]:
        """As `predict`, but lazily: it takes `batch_size` frames, gives their predictions, and only then takes more."""
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        failures: list[Exception] = []

        def until_failure() -> Iterator[Source]:
            try:
                yield from each_source(frames, self.config.PIXEL_RANGE)
            except Exception as error:  # the frames that were taken before it still get their predictions
                failures.append(error)

        remaining = until_failure()
        while predictions := self.predict(islice(remaining, batch_size), threshold):
            yield from predictions
        if failures:
            raise failures[0]

    def outcomes(self, sources: Iterable[Source], threshold: float | None) -> _Outcomes:
        """Each source's place, with its prediction or why it has none. In no fixed order, and in bounded memory."""
        runner = self._runner_down_to(threshold)
        failures = _Failures()  # those that are met while reading ahead
        if isinstance(runner, OnnxRunner) or uses_tiles_or_tta(self.config):
            predictions = self._image_by_image(sources, runner, threshold, failures)
        else:
            predictions = self._in_batches(sources, runner, threshold, failures)
        return _among(predictions, failures)

    def _in_batches(
        self, sources: Iterable[Source], runner: InferenceRunner, threshold: float | None, failures: _Failures
    ) -> _Outcomes:
        sent: deque[list[_Loaded]] = deque()

        def readable() -> Iterator[tuple[_Loaded, Array]]:
            threads = 1 if runner.runtime.device.type == "cpu" else min(8, usable_cores())
            for place, loaded in enumerate(prefetched(self._load, enumerate(map(copied, sources)), threads)):
                if isinstance(loaded, InputError):
                    failures.append((place, loaded))
                else:
                    yield loaded, loaded.example.transform.size

        def batches() -> Iterator[HostBatch]:
            for canvas, some in batches_by_canvas(
                readable(), self.config, runner.runtime.pixels_at_once, _MOST_WAITING
            ):
                sent.append(some)
                yield collate([loaded.example for loaded in some], canvas)

        for detections in runner(batches()):
            for loaded, found in zip(sent.popleft(), detections):
                size = loaded.example.transform.original_size.tolist()
                yield loaded.place, self._prediction(found, threshold, size, loaded.path or loaded.example.pixels)

    def _image_by_image(
        self, sources: Iterable[Source], runner: Runner, threshold: float | None, failures: _Failures
    ) -> _Outcomes:
        sent: deque[tuple[int, list[int], Path | Array]] = deque()

        def readable() -> Iterator[tuple[Image.Image, Array]]:
            for place, source in enumerate(sources if self.config.is_tiled else map(copied, sources)):
                try:
                    if isinstance(source, InputError):
                        raise source
                    image = self._decoded(source).image
                except InputError as error:
                    failures.append((place, error))
                    continue
                shown = path_of(source) or np.array(image.reduce(-(-max(image.size) // _PREVIEW_SIDE)))
                sent.append((place, list(image.size), shown))
                yield image, NO_PROPOSALS
                del image  # before the next is decoded

        for found in detect_each_image(runner, readable()):
            place, size, shown = sent.popleft()
            yield place, self._prediction(found, threshold, size, shown)

    def _runner_down_to(self, threshold: float | None) -> Runner:
        """The usual runner, or one whose model also keeps the scores between `threshold` and its own."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a score from 0 to 1, not {threshold}.")
        if threshold is None or threshold >= self.least_score:
            return self._runner
        if isinstance(self._runner, OnnxRunner):
            if not self._has_warned_of_threshold:
                log.warning(f"The ONNX file gives no score under {self.least_score:g}, which was built into it.")
            self._has_warned_of_threshold = True
            return self._runner
        lowered = self._lowered.get(threshold) or InferenceRunner(self.model, self._runner.runtime, threshold)
        self._lowered = {threshold: lowered}  # each holds a copy of the model
        return lowered

    def _load(self, numbered: tuple[int, Source | InputError]) -> _Loaded | InputError:
        place, source = numbered
        if isinstance(source, InputError):
            return source
        try:
            image = self._decoded(source)
        except InputError as error:
            return error
        return _Loaded(place, path_of(source), unlabelled_example(image.image, self.config))

    def _prediction(
        self, found: ImageDetections, threshold: float | None, size: list[int], shown: Path | Array
    ) -> Prediction:
        """`shown` is the image's file or, if it has none, its pixels."""
        found, (width, height) = found.select(found.scores >= (threshold or 0)), size
        path, preview = (shown, -1) if isinstance(shown, Path) else (None, self._previews.add(shown))
        return Prediction(
            boxes=found.boxes,
            scores=found.scores,
            labels=found.labels,
            names=[self.classes[label - 1] for label in found.labels],
            size=(width, height),
            path=path,
            _found=found,
            _config=self.config,
            _preview=partial(self._previews.get, preview),
        )

    def _decoded(self, source: Source) -> DecodedImage:
        image = decoded(source, self.config.PIXEL_RANGE)
        self._warn_of_loss(source, image)
        return image

    def _warn_of_loss(self, source: Source, image: DecodedImage) -> None:
        """Say what the network will not see of an image: its other pages, its detail or its contrast."""
        if not self._has_warned_of_size and (
            said := shrinking_warning(name_of(source), np.array(image.size), self.config)
        ):
            self._has_warned_of_size = True
            log.warning(said)
        if (path := path_of(source)) and has_pages(path):
            log.warning(f"Only the first page of {source} is read. `PIL.ImageSequence.Iterator` gives them all.")
        if image.levels is not None and not self._has_warned_of_levels:
            extent = extent_of(image.levels)
            if is_flattened(extent, self.config.PIXEL_RANGE):
                self._has_warned_of_levels = True
                log.warning(flattened_warning(name_of(source), extent, self.config.PIXEL_RANGE))
