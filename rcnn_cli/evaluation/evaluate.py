"""A model's detections on a whole data set, their scores, and the files of an evaluation."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from rcnn_cli.config.keys import NO_AUGMENTATION
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import for_training, scoring_limit
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.formats.coco_results import DETECTIONS, Results, encode_results
from rcnn_cli.data.formats.proposals import write_proposals
from rcnn_cli.data.loading.examples import Load, SampleSpec, decode, inference_example, inference_proposals
from rcnn_cli.data.loading.loader import load_batches, worker_count
from rcnn_cli.data.loading.sampler import BatchSpec, TrainingSampler
from rcnn_cli.data.loading.transforms import resize_transform
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.inference.batching import batches_by_canvas
from rcnn_cli.inference.onnx_runner import OnnxRunner
from rcnn_cli.inference.per_image import NO_PROPOSALS, Runner, detect_each_image, uses_tiles_or_tta
from rcnn_cli.inference.results import as_results
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import log
from rcnn_cli.metrics.summary import Scores, as_proposals, score_detections, score_proposals
from rcnn_cli.model.detector import Detector
from rcnn_cli.progress import Progress
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise
from rcnn_cli.structures import Batch, ImageDetections

PROPOSALS = "proposals.npz"
_ALONE = ProcessGroup()
_LOSS_IMAGES = 32


def evaluate(
    runner: Runner,
    dataset: Dataset,
    process_group: ProcessGroup = _ALONE,
    official: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    threshold: float | None = None,
) -> Scores:
    """The processes share the images out, and every process gets the scores."""
    config = runner.config
    started = time.perf_counter()
    shares = process_group.gather(_detect_share(runner, dataset, process_group, should_stop))
    if None in shares:
        raise KeyboardInterrupt
    by_image = {image: found for share in shares for image, found in (share or {}).items()}
    results = Results.joined([by_image[image][0] for image in range(len(dataset.images))])
    top_score = float(np.nan_to_num([top for _, top in by_image.values()]).max())
    rate = len(dataset.images) / (time.perf_counter() - started)
    if not len(results):
        log.warning(
            f"There are no detections: the highest score of any box was {top_score:.3g}, which is under the threshold."
        )
    scores = score_results(dataset, results, config, official, threshold)
    return scores._replace(figures={**scores.figures, "images_per_second": rate, "highest_score": top_score})


def score_results(
    dataset: Dataset, results: Results, config: Config, official: bool, threshold: float | None
) -> Scores:
    if config.MODEL.RPN_ONLY:
        return score_proposals(dataset, results, config.conventions.offset)
    limit, sigmas = scoring_limit(dataset, config), config.KRCNN.OKS_SIGMAS
    return score_detections(dataset, results, limit, config.MODEL.MASK_ON, official, threshold, sigmas)


def _detect_share(
    runner: Runner, dataset: Dataset, process_group: ProcessGroup, should_stop: Callable[[], bool]
) -> dict[int, tuple[Results, float]] | None:
    config, images, found = runner.config, dataset.images, {}
    if isinstance(runner, OnnxRunner) or uses_tiles_or_tta(config):
        share = range(process_group.rank, len(images), process_group.size)
        total, detections = len(share), _image_by_image(runner, dataset, share)
    else:
        specs = _batch_specs(images.sizes, config, runner.runtime.pixels_at_once)[
            process_group.rank :: process_group.size
        ]
        total, detections = sum(len(spec.samples) for spec in specs), _in_batches(runner, dataset, specs, process_group)
    with closing(detections), Progress("evaluating", total, "image") as progress:
        for image, each in detections:
            if should_stop():
                return None
            found[image] = (
                as_results(each, image, images.sizes[image], images.box_scales[image], config),
                each.top_score,
            )
            progress.advance()
    return found


def _in_batches(
    runner: InferenceRunner, dataset: Dataset, specs: list[BatchSpec], process_group: ProcessGroup
) -> Generator[tuple[int, ImageDetections], None, None]:
    workers = min(len(specs), worker_count(runner.config, runner.runtime.device, process_group.local_size))
    with closing(load_batches(dataset, specs, inference_example, runner.config, workers)) as batches:
        for spec, some in zip(specs, runner(batches)):
            yield from zip((sample.image for sample in spec.samples), some)


def _image_by_image(
    runner: Runner, dataset: Dataset, images: range
) -> Generator[tuple[int, ImageDetections], None, None]:
    config = runner.config

    def read(image: int) -> tuple[Image.Image, Array]:
        proposals = inference_proposals(dataset, image, config) if config.stored_proposals else NO_PROPOSALS
        return decode(dataset, image, config).image, proposals

    yield from zip(images, detect_each_image(runner, map(read, images)))


def _batch_specs(original_sizes: Array, config: Config, most_pixels: int) -> list[BatchSpec]:
    test = config.TEST
    sizes = resize_transform(original_sizes, test.SCALE, test.MAX_SIZE, config.conventions.resize).size
    samples = ((SampleSpec(image, test.SCALE, test.MAX_SIZE), size) for image, size in enumerate(sizes))
    return [BatchSpec(tuple(some), canvas) for canvas, some in batches_by_canvas(samples, config, most_pixels)]


@torch.no_grad()
def validation_loss(model: Detector, dataset: Dataset, runtime: Runtime, load: Load) -> float | None:
    """The training loss on the same few validation images each time. It changes nothing that training depends on."""
    config = updated(model.config, {"NUM_GPUS": 1, "TRAIN.USE_FLIPPED": False, **NO_AUGMENTATION})
    dataset = for_training(dataset, config, Findings())
    if not len(dataset.images):
        return None
    sampler = TrainingSampler(dataset.images.sizes, config)
    to_device = runtime.to_device(config)
    specs = map(sampler, range(-(-min(len(dataset.images), _LOSS_IMAGES) // config.batch_size)))
    batches = map(to_device, load_batches(dataset, specs, load, config, 0))

    def total(batch: Batch) -> tuple[torch.Tensor]:
        return (torch.stack(list(model.losses(batch).values())).sum(),)

    modes = {layer: layer.training for layer in model.modules()}  # a user may keep some layers in eval mode
    try:
        model.eval()  # or a user's batch norm would learn from these images
        with runtime.active():
            losses = [loss for (loss,) in map(runtime.replayed(total, model), batches)]
    except RuntimeError as error:
        out_of_memory_or_raise(error)
        return None
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    loss = torch.stack(losses).mean()
    return float(loss) if loss.isfinite() else None


def write_detections(folder: Path, scores: Scores) -> Path:
    if "proposals" in scores.figures:
        boxes = as_proposals(scores.dataset, scores.results)
        write_proposals(folder / PROPOSALS, scores.dataset, boxes, scores.results.scores.astype(np.float32))
        return folder / PROPOSALS
    write_bytes(folder / DETECTIONS, encode_results(scores.results, scores.dataset))
    return folder / DETECTIONS
