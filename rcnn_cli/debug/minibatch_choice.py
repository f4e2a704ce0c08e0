"""Choosing the images of the minibatch that `dump-blobs` shows."""

import numpy as np

from rcnn_cli.config.keys import NO_AUGMENTATION
from rcnn_cli.config.merge import Request, updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import with_learnable_objects
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.file_names import match_names
from rcnn_cli.data.fit_config import fitted_to, with_class_count
from rcnn_cli.data.formats.coco import normalised_id
from rcnn_cli.data.loading.examples import SampleSpec
from rcnn_cli.data.loading.sampler import BatchSpec, TrainingSampler
from rcnn_cli.data.loading.transforms import padded, window_size
from rcnn_cli.data.read import read_training_files
from rcnn_cli.data.splits.assign import training_set
from rcnn_cli.data.splits.split_file import Split
from rcnn_cli.messages import InputError, first_few


def pick(
    config: Config, request: Request, wanted: list[str], iteration: int | None, split: Split | None, is_trained: bool
) -> tuple[Dataset, BatchSpec, Config]:
    """Return the data set, the batch to show, and the config fitted to the data.

    The batch is the `wanted` images with no augmentation, or else the batch of `iteration`, or else the first
    `TRAIN.IMS_PER_BATCH` images that training would see. If `is_trained`, the config is a trained model's, and only its
    class count is set.
    """
    findings = Findings()
    if wanted:
        dataset = with_learnable_objects(read_training_files(config, findings), config, findings)
    else:
        dataset = training_set(config, findings, split)
    findings.report()
    if not len(dataset.images):
        raise InputError(f"{dataset.source} has no images to train on.")
    config = with_class_count(config, request, dataset) if is_trained else fitted_to(dataset, config, request)
    config = updated(config, NO_AUGMENTATION) if wanted else config
    train = config.TRAIN
    if wanted:
        scales = np.resize(train.SCALES, len(wanted)).tolist()
        samples = tuple(
            SampleSpec(_find(dataset, name), scale, train.MAX_SIZE, seed=config.RNG_SEED + place)
            for place, (name, scale) in enumerate(zip(wanted, scales))
        )
    else:
        spec = TrainingSampler(dataset.images.sizes, config)(iteration or 0)
        if iteration is not None:
            return dataset, spec, config
        samples = spec.samples[: train.IMS_PER_BATCH]
    original_sizes = dataset.images.sizes[[sample.image for sample in samples]]
    sides = np.array([sample.short_side for sample in samples])
    width, height = padded(window_size(original_sizes, sides, config).max(0), config.pad_multiple).tolist()
    return dataset, BatchSpec(samples, (width, height)), config


def _find(dataset: Dataset, wanted: str) -> int:
    """Return the index of the image with this id, else this file name, else the only name that ends with `wanted`."""
    names = dataset.images.names.tolist()
    by_id = [row for row, id in enumerate(dataset.images.own_ids()) if normalised_id(id) == normalised_id(wanted)]
    rows = by_id or match_names([wanted], names)[wanted]
    if len(rows) > 1:
        raise InputError(f"--image {wanted} could be any of {first_few(dataset.images.names[rows])}.")
    if not rows:
        raise InputError(
            f"--image {wanted} is no id or file name in {dataset.source}, which has {first_few(names, 3)}."
        )
    return rows[0]
