"""Grouping images into batches for inference."""

from collections.abc import Iterator

from rcnn_cli.config.schema import Config
from rcnn_cli.data.dataset import Array
from rcnn_cli.data.loading.examples import SampleSpec
from rcnn_cli.data.loading.sampler import BatchSpec
from rcnn_cli.data.loading.transforms import padded, resize_transform


def inference_order(original_sizes: Array, config: Config, most_pixels: int) -> Iterator[BatchSpec]:
    """Batches of one exact canvas each: padding changes what the network sees, so no image gets more than its own."""
    test = config.TEST
    canvases = padded(
        resize_transform(original_sizes, test.SCALE, test.MAX_SIZE, config.conventions.resize).size, config.pad_multiple
    )
    alike: dict[tuple[int, int], list[SampleSpec]] = {}
    for image, (width, height) in enumerate(canvases.tolist()):
        alike.setdefault((width, height), []).append(SampleSpec(image, test.SCALE, test.MAX_SIZE))
    for canvas, samples in alike.items():
        step = images_at_once(canvas, most_pixels, config)
        yield from (BatchSpec(tuple(samples[start : start + step]), canvas) for start in range(0, len(samples), step))


def images_at_once(canvas: tuple[int, int], most_pixels: int, config: Config) -> int:
    most_images = 16 if config.FPN.FPN_ON else 2  # without a pyramid, one image's pooled RoIs are 200 million numbers
    return max(1, min(most_images, most_pixels // (canvas[0] * canvas[1])))
