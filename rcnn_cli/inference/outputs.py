"""What `rcnn predict` does: detect in images and videos, and write the detections, the drawings and the pre-labels."""

import math
import operator
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rcnn_cli.cores import usable_cores
from rcnn_cli.data.convert.write import Format
from rcnn_cli.data.formats.coco_results import DETECTIONS
from rcnn_cli.data.images.decode import HUGE
from rcnn_cli.inference.detections_file import DetectionsFile, detections_file
from rcnn_cli.inference.inputs import MARK, Page, sources_of
from rcnn_cli.inference.prediction import Prediction
from rcnn_cli.inference.predictor import Predictor
from rcnn_cli.inference.prelabels import DATASET, PreLabels
from rcnn_cli.inference.sources import Source
from rcnn_cli.inference.video import Frame, Video, VideoWriter, is_video
from rcnn_cli.messages import InputError, counted, first_few, log
from rcnn_cli.progress import Progress
from rcnn_cli.report.drawing import save_image

PICTURES = "pictures"


class PredictJob(NamedTuple):
    pages: list[Page]  # a video is one
    drawings: list[str]  # where each is drawn in `folder`; empty for no drawings
    folder: Path
    threshold: float
    every: int  # of a video's frames
    format: Format | None  # of the pre-labels


def drawing_paths(pages: list[Page], results: Path) -> list[str]:
    """Where in `results` each page is drawn: under a name like its own, but safe on any system and unlike the rest."""
    drawn = results / PICTURES
    is_foreign = drawn.is_dir() and any(drawn.iterdir()) and not (drawn / MARK).exists()
    if is_foreign or drawn.resolve() in {folder.resolve() for folder in {page.path.parent for page in pages}}:
        raise InputError(f"The pictures would be written over the files in {drawn}. Give another folder with -o.")
    stems = [
        re.sub(r"[^\w-]+", "_", path.stem)[:50] + ("" if frame is None else f".frame{frame}") for path, frame in pages
    ]
    counts = Counter(stem.casefold() for stem in stems)
    unique = [stem if counts[stem.casefold()] == 1 else f"{stem}.{place}" for place, stem in enumerate(stems, 1)]
    return [f"{PICTURES}/{stem}.{'mp4' if is_video(page.path) else 'jpg'}" for stem, page in zip(unique, pages)]


def predict_files(predictor: Predictor, job: PredictJob) -> dict[str, Any]:
    """Do `job`, and return its summary."""
    started, folder = time.perf_counter(), job.folder
    with TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        prelabels = job.format and PreLabels(job.format, predictor, Path(scratch))
        with detections_file(folder / DETECTIONS, predictor) as detections:
            work = _Work(predictor, job, detections, prelabels)
            work.detect_in_images()
            for place in (place for place, page in enumerate(job.pages) if is_video(page.path)):
                work.detect_in_video(place)
            if not detections.images:
                raise InputError(f"No image could be read: {first_few(list(work.damaged))}.")
        review = {"dataset": str(folder / DATASET), "least_sure": prelabels.write(folder)} if prelabels else {}
    _warn_of_stale_pictures(folder, work.drawn)
    _warn_of_limit(predictor, detections.full_images)
    return {
        "file": str(folder / DETECTIONS),
        "images": detections.images,
        "threshold": job.threshold,
        "detections": detections.by_class.total(),
        "by_class": dict(detections.by_class.most_common()),
        "highest_score": detections.highest_score,
        "damaged": list(work.damaged),
        "images_per_second": detections.images / (time.perf_counter() - started),
        **review,
    }


class _Work:
    def __init__(
        self, predictor: Predictor, job: PredictJob, detections: DetectionsFile, prelabels: PreLabels | None
    ) -> None:
        self.predictor, self.job, self.detections, self.prelabels = predictor, job, detections, prelabels
        self.damaged: dict[str, None] = {}
        self.drawn: set[Path] = set()
        self.last_id = len(job.pages)  # a video's frames are numbered after all the files

    def detect_in_images(self) -> None:
        """They are batched by size, so are done in no fixed order. Their detections are written in the files'."""
        job, done = self.job, dict[int, Prediction]()
        places = [place for place, page in enumerate(job.pages) if not is_video(page.path)]
        sources = sources_of([job.pages[place] for place in places], self.predictor.config.PIXEL_RANGE)
        try:
            with _in_threads(min(8, max(1, usable_cores() - 1))) as later:
                for index, source, found in self._predictions(sources, len(places), "image"):
                    place = places[index]
                    done[place] = self._kept(found, job.pages[place], source)
                    if job.drawings:
                        (later if math.prod(found.size) < HUGE else operator.call)(
                            _draw, done[place], source, self._drawing(place)
                        )
        finally:
            for place in sorted(done):
                self.detections.add(done[place], _place(place + 1, job.pages[place]))
        self.damaged |= {str(job.pages[place].path): None for place in places if place not in done}

    def detect_in_video(self, place: int) -> None:
        job, path = self.job, self.job.pages[place].path
        try:
            video = Video(path, self.predictor.config.PIXEL_RANGE)
        except InputError as error:
            log.warning(str(error))
            self.damaged[str(path)] = None
            return
        with ExitStack() as stack:
            frames = stack.enter_context(closing(video.frames(job.every)))
            if job.drawings:
                writer = stack.enter_context(closing(VideoWriter(self._drawing(place), video.rate / job.every)))
            later = stack.enter_context(_in_threads(1))
            total = video.stated_length and -(-video.stated_length // job.every)
            for frame, source, found in self._predictions(((each, each.image) for each in frames), total, "frame"):
                found = self._kept(found, page := Page(path, frame.number), source)
                self.last_id += 1
                self.detections.add(found, _place(self.last_id, page) | {"time": frame.time})
                if job.drawings:
                    later(_draw_frame, found, frame, writer)
        self.damaged |= {str(path): None} if video.is_damaged else {}

    def _predictions[T](
        self, tagged: Iterable[tuple[T, Source]], total: int | None, unit: str
    ) -> Iterator[tuple[T, Source, Prediction]]:
        """For each source that can be read: its tag, itself and what was found, down to the model's own threshold."""
        sent: dict[int, tuple[T, Source]] = {}  # by its number among those that the detector was given

        def sources() -> Iterator[Source]:
            for number, (tag, source) in enumerate(tagged):
                sent[number] = tag, source
                yield source

        with Progress("detecting", total, unit) as progress:
            for number, outcome in self.predictor.outcomes(
                sources(), min(self.job.threshold, self.predictor.least_score)
            ):
                progress.advance()
                tag, source = sent.pop(number)
                if isinstance(outcome, InputError):
                    log.warning(str(outcome))
                else:
                    yield tag, source, outcome

    def _kept(self, found: Prediction, page: Page, source: Source) -> Prediction:
        if self.prelabels:
            self.prelabels.add(page, source, found, self.job.threshold)
        return found[found.scores >= self.job.threshold]

    def _drawing(self, place: int) -> Path:
        self.drawn.add(target := self.job.folder / self.job.drawings[place])
        target.parent.mkdir(exist_ok=True)
        target.with_name(MARK).touch()
        return target


@contextmanager
def _in_threads(count: int) -> Iterator[Callable[..., None]]:
    """Yield a function that has a call made in the background, and waits if too many are under way."""
    waiting: deque[Future[None]] = deque()

    def later(work: Callable[..., None], *arguments: object) -> None:
        waiting.append(pool.submit(work, *arguments))
        while len(waiting) > 4 * count:
            waiting.popleft().result()

    with ThreadPoolExecutor(count) as pool:
        yield later
        for future in waiting:
            future.result()


def _place(image_id: int, page: Page) -> dict[str, Any]:
    return {"image_id": image_id, "file_name": str(page.path)} | ({} if page.frame is None else {"frame": page.frame})


def _draw(found: Prediction, source: Source, target: Path) -> None:
    try:
        save_image(target, found.drawn_on(source))
    except InputError as error:  # it has changed since it was read
        log.warning(f"{error} It is not drawn.")


def _draw_frame(found: Prediction, frame: Frame, writer: VideoWriter) -> None:
    writer.add(found.drawn_on(frame.image), frame.time)


def _warn_of_stale_pictures(folder: Path, drawn: set[Path]) -> None:
    earlier = (path for suffix in ("jpg", "mp4") for path in (folder / PICTURES).glob(f"*.{suffix}"))
    if stale := [path.name for path in earlier if path not in drawn]:
        log.warning(f"{folder / PICTURES} also holds {counted(len(stale), 'picture')} from before: {first_few(stale)}.")


def _warn_of_limit(predictor: Predictor, full: int) -> None:
    config = predictor.config
    if full and not (config.MODEL.RPN_ONLY or config.is_tiled):
        limit = config.TEST.DETECTIONS_PER_IM
        log.warning(
            f"{counted(full, 'image')} reached the limit of {counted(limit, 'detection')}, and may hold more objects. "
            f"To find them, add TEST.DETECTIONS_PER_IM {4 * limit}."
        )
