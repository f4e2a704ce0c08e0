"""A model's detections on a whole data set, their scores, and the files of an evaluation."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import for_training
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import TEXT, Dataset
from rcnn_cli.data.formats.coco_results import DETECTIONS, Results, encode_results
from rcnn_cli.data.formats.proposals import write_proposals
from rcnn_cli.data.loading.examples import inference_example, training_example
from rcnn_cli.data.loading.loader import load_batches, worker_count
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.inference.batching import inference_order
from rcnn_cli.inference.runner import ImageDetections, InferenceRunner
from rcnn_cli.messages import log
from rcnn_cli.metrics.summary import Scores, as_proposals, score_detections, score_proposals
from rcnn_cli.model.detector import Detector
from rcnn_cli.progress import Progress
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise
from rcnn_cli.structures import Batch

PROPOSALS = "proposals.npz"
_ALONE = ProcessGroup()
_LOSS_IMAGES = 32


def evaluate(
    model: Detector,
    dataset: Dataset,
    runtime: Runtime,
    process_group: ProcessGroup = _ALONE,
    official: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    threshold: float | None = None,
) -> Scores:
    """The team shares the images out, and every process gets the scores."""
    config = model.config
    started = time.perf_counter()
    shares = process_group.gather(_detect_share(InferenceRunner(model, runtime), dataset, process_group, should_stop))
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
    return score_detections(dataset, results, config.TEST.DETECTIONS_PER_IM, config.MODEL.MASK_ON, official, threshold)


def _detect_share(
    inference: InferenceRunner, dataset: Dataset, process_group: ProcessGroup, should_stop: Callable[[], bool]
) -> dict[int, tuple[Results, float]] | None:
    config, found = inference.config, {}
    everyones = list(inference_order(dataset.images.sizes, config, inference.runtime.pixels_at_once))
    specs = everyones[process_group.rank :: process_group.size]
    workers = min(len(specs), worker_count(config, inference.runtime.device, process_group.local_size))
    batches = load_batches(dataset, specs, inference_example, config, workers)
    total = sum(len(spec.samples) for spec in specs)
    with closing(batches), Progress("evaluating", total, "image") as progress:
        for spec, some in zip(specs, inference(batches)):
            if should_stop():
                return None
            for sample, each in zip(spec.samples, some):
                found[sample.image] = in_file_frame(each, dataset, sample.image, config), each.top_score
            progress.advance(len(some))
    return found


def in_file_frame(found: ImageDetections, dataset: Dataset, image: int, config: Config) -> Results:
    scale = dataset.images.box_scales[image]
    count = len(found.scores)
    boxes = found.boxes / np.tile(scale, 2)
    masks = np.zeros(count, TEXT)
    if config.MODEL.MASK_ON:
        width, height = (dataset.images.sizes[image] / scale).round().astype(int).tolist()
        masks[:] = found._replace(boxes=boxes.astype(np.float32)).rles(width, height, config)
    sides = boxes[:, 2:] - boxes[:, :2]
    return Results(
        np.full(count, image),
        found.labels,
        np.concatenate([boxes[:, :2], sides], 1),
        found.scores.astype(float),
        sides.prod(1),
        masks,
    )


@torch.no_grad()
def validation_loss(model: Detector, dataset: Dataset, runtime: Runtime) -> float | None:
    """The training loss on the same few validation images each time. It has an order of its own, and draws nothing."""
    config = updated(model.config, {"NUM_GPUS": 1, "TRAIN.USE_FLIPPED": False})
    dataset = for_training(dataset, config, Findings())
    if not len(dataset.images):
        return None
    sampler = TrainingSampler(dataset.images.sizes, config)
    to_device = runtime.to_device(config)
    specs = map(sampler, range(-(-min(len(dataset.images), _LOSS_IMAGES) // config.batch_size)))
    batches = map(to_device, load_batches(dataset, specs, training_example, config, 0))

    def total(batch: Batch) -> tuple[torch.Tensor]:
        return (torch.stack(list(model.losses(batch).values())).sum(),)

    try:
        with runtime.active():
            losses = [loss for (loss,) in map(runtime.replayed(total), batches)]
    except RuntimeError as error:
        out_of_memory_or_raise(error)
        return None
    loss = torch.stack(losses).mean()
    return float(loss) if loss.isfinite() else None


def write_detections(folder: Path, scores: Scores) -> Path:
    if "proposals" in scores.figures:
        boxes = as_proposals(scores.dataset, scores.results)
        write_proposals(folder / PROPOSALS, scores.dataset, boxes, scores.results.scores.astype(np.float32))
        return folder / PROPOSALS
    write_bytes(folder / DETECTIONS, encode_results(scores.results, scores.dataset))
    return folder / DETECTIONS
