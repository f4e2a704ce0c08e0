"""Grouping images into batches for inference."""

from collections.abc import Iterator

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.examples import Slot
from rcnn_cli.data.loading.sampler import Plan
from rcnn_cli.data.loading.transforms import fit, padded


def inference_order(own_sizes: Array, config: Config, most_pixels: int) -> Iterator[Plan]:
    """Batches of one exact canvas each: padding changes what the network sees, so no image gets more than its own."""
    test = config.TEST
    canvases = padded(fit(own_sizes, test.SCALE, test.MAX_SIZE, config.conventions.resize).size, config.pad_multiple)
    alike: dict[tuple[int, int], list[Slot]] = {}
    for image, (width, height) in enumerate(canvases.tolist()):
        alike.setdefault((width, height), []).append(Slot(image, test.SCALE, test.MAX_SIZE))
    for canvas, slots in alike.items():
        step = images_at_once(canvas, most_pixels, config)
        yield from (Plan(tuple(slots[start : start + step]), canvas) for start in range(0, len(slots), step))


def images_at_once(canvas: tuple[int, int], most_pixels: int, config: Config) -> int:
    most_images = 16 if config.FPN.FPN_ON else 2  # without a pyramid, one image's pooled RoIs are 200 million numbers
    return max(1, min(most_images, most_pixels // (canvas[0] * canvas[1])))
