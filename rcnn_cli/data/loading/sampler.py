"""Which images make up each batch, and on what canvas.

A training batch depends only on the config, the data and the iteration, so any step can be made again.
"""

from typing import NamedTuple

import numpy as np

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.examples import SampleSpec
from rcnn_cli.data.loading.transforms import padded, window_size

MAX_CANVASES = 12  # each one costs a GPU a captured graph or a few


class BatchSpec(NamedTuple):
    samples: tuple[SampleSpec, ...]
    canvas: tuple[int, int]

    def rows(self, start: int, stop: int) -> "BatchSpec":
        return BatchSpec(self.samples[start:stop], self.canvas)


class _Epoch(NamedTuple):
    """The batches of one pass over the images. Each array is [batches, batch size]."""

    number: int
    images: Array
    flipped: Array
    scales: Array  # places in TRAIN.SCALES


class TrainingSampler:
    """Each epoch shows every image once, and of each pair of epochs, one shows it mirrored.

    An epoch's last batch is filled with images of the next epoch. Detectron drops it, which can be a whole small set.
    """

    def __init__(self, original_sizes: Array, config: Config) -> None:
        self.config = config
        self.is_tall = original_sizes[:, 0] < original_sizes[:, 1]
        self.visits = visits_of(original_sizes, config)
        sizes = window_size(original_sizes[:, None], np.array(config.TRAIN.SCALES), config)  # [I, scales, 2]
        self.canvases = choose_canvases(padded(sizes, max(32, config.pad_multiple)).reshape(-1, 2)).reshape(sizes.shape)
        self.epoch = self._epoch(0)

    def __call__(self, iteration: int) -> BatchSpec:
        number = iteration * self.config.batch_size // len(self.visits)
        if number != self.epoch.number:
            self.epoch = self._epoch(number)
        batch = iteration - self._first_iteration(number)
        images, flipped, scales = (column[batch] for column in self.epoch[1:])
        seeds = np.random.default_rng([self.config.RNG_SEED, 1, iteration]).integers(1 << 31, size=len(images))
        train = self.config.TRAIN
        samples = zip(images.tolist(), scales.tolist(), flipped.tolist(), seeds.tolist())
        width, height = self.canvases[images, scales].max(0).tolist()
        return BatchSpec(
            tuple(
                SampleSpec(image, train.SCALES[scale], train.MAX_SIZE, flip, seed)
                for image, scale, flip, seed in samples
            ),
            (width, height),
        )

    def _first_iteration(self, epoch: int) -> int:
        return -(-epoch * len(self.visits) // self.config.batch_size)

    def _epoch(self, number: int) -> _Epoch:
        config = self.config
        start, stop = (self._first_iteration(epoch) * config.batch_size for epoch in (number, number + 1))
        images, flipped = self._samples(start, stop)
        rng = np.random.default_rng([config.RNG_SEED, 0, number])
        scales = rng.integers(len(config.TRAIN.SCALES), size=len(images))
        places = np.arange(len(images))
        if config.TRAIN.ASPECT_GROUPING:
            # Tall images, then wide ones, each with like canvases together and the two meeting at the squarest.
            width, height = self.canvases[images, scales].T
            places = np.lexsort((width, width / height, ~self.is_tall[images]))
        batches = rng.permutation(places.reshape(-1, config.batch_size))
        return _Epoch(number, images[batches], flipped[batches], scales[batches])

    def _samples(self, start: int, stop: int) -> tuple[Array, Array]:
        """A slice of the endless row of shuffled epochs: the images, and whether each is flipped."""
        count, seed = len(self.visits), self.config.RNG_SEED
        images, flipped = [], []
        for epoch in range(start // count, -(-stop // count)):
            order = np.random.default_rng([seed, 2, epoch]).permutation(count)
            images.append(self.visits[order])
            flipped_turn = np.random.default_rng([seed, 3, epoch // 2]).integers(2, size=count)
            flipped.append((flipped_turn[order] == epoch % 2) & self.config.TRAIN.USE_FLIPPED)
        kept = slice(start % count, start % count + stop - start)
        return np.concatenate(images)[kept], np.concatenate(flipped)[kept]


def visits_of(original_sizes: Array, config: Config) -> Array:
    """The images of an epoch. With tiles, each comes as often as covers half of it, since crops seek out objects."""
    counts = np.ceil(original_sizes.prod(1) / (2 * config.TILE**2)).astype(int) if config.is_tiled else 1
    return np.repeat(np.arange(len(original_sizes)), counts)


def choose_canvases(sizes: Array) -> Array:
    """A canvas for each of `sizes` [N, 2], out of a few that are chosen greedily to waste the fewest pixels."""
    distinct, which, counts = np.unique(sizes @ [1 << 20, 1], return_inverse=True, return_counts=True)
    distinct = np.stack(np.divmod(distinct, 1 << 20), 1)
    is_tall = distinct[:, 0] < distinct[:, 1]
    chosen = np.where(is_tall[:, None], distinct[is_tall].max(0, initial=0), distinct[~is_tall].max(0, initial=0))
    offers = distinct[np.argsort(-counts, kind="stable")[:512]]
    holds = (offers[:, None] >= distinct).all(2)
    for _ in range(MAX_CANVASES - 2):
        savings = (chosen.prod(1) - offers.prod(1)[:, None]).clip(min=0) * holds
        best = (savings @ counts).argmax()
        chosen[savings[best] > 0] = offers[best]
    canvases: Array = chosen[which]
    return canvases
