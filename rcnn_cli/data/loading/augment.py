"""The augmentation that the config's AUGMENT section asks for. Every draw comes from the sample's own seed.

An image is zoomed, perhaps turned over, and cut to a *window*. In a mosaic, four images share that window. The result
is an example in its own right: its boxes are in the window's pixels, and it needs no more resizing.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from rcnn_cli.config.fields import MOST_PIXELS
from rcnn_cli.config.schema import AugmentConfig, Config
from rcnn_cli.data.dataset import Array, Dataset
from rcnn_cli.data.loading.examples import ROW_FIELDS, Example, Load, SampleSpec
from rcnn_cli.data.loading.regions import AROUND_AN_OBJECT, crop_start, draw_region, inside
from rcnn_cli.data.loading.transforms import Transform, padding_colour, tile_zoom, window_size

_LARGEST_OBJECT = 0.8  # of the window; a tile with a larger one is shown from further away
_MOST_HUE_SHIFT = 0.05  # of the colour wheel, at an AUGMENT.COLOUR of 1


class _Piece(NamedTuple):
    """An image with boxes in its own pixels. `example` has the rest: labels, masks and a user's extras."""

    image: Image.Image
    example: Example


def augmented_example(load: Load, dataset: Dataset, sample: SampleSpec, config: Config) -> Example:
    """What `load` gives, augmented."""
    options = config.AUGMENT
    if options == AugmentConfig() and not config.is_tiled:
        return load(dataset, sample, config)
    rng = np.random.default_rng([sample.seed, 5])
    window = window_size(dataset.images.sizes[sample.image], sample.short_side, config)
    cells = _mosaic_cells(window, rng) if rng.random() < options.MOSAIC else [np.array([0, 0, *window])]
    others = [
        sample._replace(image=int(rng.integers(len(dataset.images))), seed=int(rng.integers(1 << 31)))
        for _ in cells[1:]
    ]
    pieces = []
    for each, cell in zip([sample, *others], cells):
        zoom = float(np.exp(rng.uniform(*np.log(options.ZOOM))))
        each = _of_region(dataset, each, zoom, cell, window, config, rng) if config.is_tiled else _zoomed(each, zoom)
        piece = _cropped(_turned(_resized(load(dataset, each, config)), config, rng), cell, rng)
        pieces.append(piece._replace(image=_recoloured(piece.image, options.COLOUR, rng)))
    return _joined(pieces, cells, config)._replace(seed=sample.seed)


def _mosaic_cells(window: Array, rng: np.random.Generator) -> list[Array]:
    """Four boxes that tile the window, and meet near its middle."""
    (x, y), (width, height) = np.ceil(window * rng.uniform(0.3, 0.7, 2)).astype(int), window
    cells = np.array([[0, 0, x, y], [x, 0, width, y], [0, y, x, height], [x, y, width, height]])
    return [cell for cell in rng.permutation(cells) if (cell[2:] > cell[:2]).all()]


def _of_region(
    dataset: Dataset,
    sample: SampleSpec,
    zoom: float,
    cell: Array,
    window: Array,
    config: Config,
    rng: np.random.Generator,
) -> SampleSpec:
    """For a picture that is too large to be resized whole, the crop comes first."""
    size = cell[2:] - cell[:2]
    size = np.full(2, size.max()) if config.AUGMENT.QUARTER_TURNS else size
    zoom *= float(tile_zoom(sample.short_side, sample.max_side, config))
    region, zoom = draw_region(dataset, sample.image, size, zoom, _LARGEST_OBJECT * window.max(), rng)
    short_side = max(1, round(zoom * min(region[2] - region[0], region[3] - region[1])))
    return sample._replace(region=region, short_side=short_side, max_side=MOST_PIXELS)


def _zoomed(sample: SampleSpec, zoom: float) -> SampleSpec:
    short_side, max_side = np.clip([zoom * sample.short_side, zoom * sample.max_side], 1, MOST_PIXELS).round()
    return sample._replace(short_side=int(short_side), max_side=int(max_side))


def _resized(example: Example) -> _Piece:
    image = Image.fromarray(example.pixels.round().astype(np.uint8, copy=False))
    if not example.is_resized:
        image = image.resize(example.transform.size.tolist(), Image.Resampling.BILINEAR)
    return _Piece(image, _moved(example, [0, 1, 2, 3], np.tile(example.transform.scale, 2), 0))


def _moved(example: Example, order: list[int], factors: Array | int, shift: Array | int) -> Example:
    """With the coordinates of all its boxes and points reordered, multiplied and shifted."""
    names = ("gt_boxes", "gt_extents", "proposals")
    moved = {name: (getattr(example, name)[:, order] * factors + shift).astype(np.float32) for name in names}
    points = example.gt_keypoints.copy()
    xy = points[..., [axis % 2 for axis in order[:2]]]
    points[..., :2] = xy * np.broadcast_to(factors, 4)[:2] + np.broadcast_to(shift, 4)[:2]
    return example._replace(**moved, gt_keypoints=points)


def _turned(piece: _Piece, config: Config, rng: np.random.Generator) -> _Piece:
    """After the sampler's mirroring, a vertical flip and then a swap of the axes give all eight poses."""
    image, example = piece
    options = config.AUGMENT
    swaps, flips = (rng.random(2) < 0.5) & [options.QUARTER_TURNS, options.VERTICAL_FLIPS or options.QUARTER_TURNS]
    if swaps != flips and config.MODEL.KEYPOINTS_ON:  # each is a mirroring, and the two together a turn
        example = example._replace(gt_keypoints=example.gt_keypoints[:, config.KRCNN.FLIP_IDX])
    if flips:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        example = _moved(example, [0, 3, 2, 1], np.array([1, -1, 1, -1]), np.array([0, 1, 0, 1]) * image.height)
        example = example._replace(gt_masks=example.gt_masks[:, ::-1])
    if swaps:
        image = image.transpose(Image.Transpose.TRANSPOSE)
        example = _moved(example, [1, 0, 3, 2], 1, 0)._replace(gt_masks=example.gt_masks.swapaxes(1, 2))
    return _Piece(image, example)


def _cropped(piece: _Piece, cell: Array, rng: np.random.Generator) -> _Piece:
    """As much of the image as fits `cell`, with boxes in the pixels of the window that the cell is in."""
    image, example = piece
    size = np.minimum(cell[2:] - cell[:2], image.size)
    is_aimed = len(example.gt_boxes) and rng.random() < AROUND_AN_OBJECT
    box = example.gt_boxes[rng.integers(len(example.gt_boxes))] if is_aimed else None
    start = crop_start(size, np.array(image.size), box, rng)
    example = _moved(example, [0, 1, 2, 3], 1, np.tile(cell[:2] - start, 2))
    return _Piece(image.crop((*start.tolist(), *(start + size).tolist())), _cut(example, cell[:2], cell[:2] + size))


def _cut(example: Example, low: Array, high: Array) -> Example:
    """Only what lies between the corners `low` and `high`."""
    region = np.append(low, high).astype(np.float32)
    (boxes, kept), (proposals, is_proposed) = inside(example.gt_boxes, region), inside(example.proposals, region)
    extras = {name: rows[kept] for name, rows in example.extras.items()}
    example = example._replace(
        gt_boxes=boxes[kept], gt_labels=example.gt_labels[kept], extras=extras, proposals=proposals[is_proposed]
    )
    if len(points := example.gt_keypoints):
        shows = ((points[..., :2] >= low) & (points[..., :2] <= high)).all(2, keepdims=True)
        example = example._replace(gt_keypoints=(points * shows)[kept])
    if not len(example.gt_masks):
        return example
    masks, extents = example.gt_masks[kept], example.gt_extents[kept]
    steps = (np.arange(masks.shape[1]) + 0.5) / masks.shape[1]
    centres = extents[:, :2, None] + (extents[:, 2:] - extents[:, :2])[..., None] * steps  # [N, xy, S]
    shows = (centres >= low[:, None]) & (centres <= high[:, None])
    return example._replace(gt_masks=masks * (shows[:, 1, :, None] & shows[:, 0, None, :]), gt_extents=extents)


def _recoloured(image: Image.Image, strength: float, rng: np.random.Generator) -> Image.Image:
    if not strength:
        return image
    hue, *changes = rng.uniform(-strength, strength, 4)
    for enhancer, change in zip((ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), changes):
        image = enhancer(image).enhance(2**change)
    # A turn of the colour cube about its grey diagonal, by Rodrigues' formula.
    angle, axis = 2 * np.pi * _MOST_HUE_SHIFT * hue, np.full(3, 3**-0.5)
    turn = np.cos(angle) * np.eye(3) + np.sin(angle) * np.cross(np.eye(3), axis) + (1 - np.cos(angle)) / 3
    return image.convert("RGB", tuple(np.pad(turn, ((0, 0), (0, 1))).ravel()))


def _joined(pieces: list[_Piece], cells: list[Array], config: Config) -> Example:
    size = np.max([cell[:2] + piece.image.size for piece, cell in zip(pieces, cells)], 0)
    whole = Image.new("RGB", size.tolist(), padding_colour(config))
    for piece, cell in zip(pieces, cells):
        whole.paste(piece.image, cell[:2].tolist())
    examples = [piece.example for piece in pieces]
    rows = {name: np.concatenate([getattr(each, name) for each in examples]) for name in ROW_FIELDS}
    extras = {name: np.concatenate([each.extras[name] for each in examples]) for name in examples[0].extras}
    return Example(np.array(whole), True, Transform(size, size, np.ones(2)), extras=extras, **rows)  # type: ignore[arg-type]
