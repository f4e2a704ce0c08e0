"""The keypoint head's keys that the training data decides."""

from rcnn_cli.config.keys import Settings, flatten
from rcnn_cli.config.merge import updated
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import MIRRORING
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.messages import counted, first_few, log


def with_skeleton(config: Config, train: Dataset) -> Config:
    """Mirroring is turned off unless each point's twin is known, or a left eye would be taught as a right one."""
    if not config.MODEL.KEYPOINTS_ON:
        return config
    options, (names, flip_idx, lines) = config.KRCNN, train.skeleton
    chosen: Settings = {"KRCNN.NUM_KEYPOINTS": len(names), "KRCNN.NAMES": names}
    if options.NAMES in ((), names):  # otherwise what the config says is of other points
        flip_idx, lines = options.FLIP_IDX or flip_idx, options.SKELETON or lines
    elif len(options.OKS_SIGMAS) > 1:
        chosen["KRCNN.OKS_SIGMAS"] = ()
    swapped = [f"{names[place]} with {names[twin]}" for place, twin in enumerate(flip_idx) if place < twin < len(names)]
    message = f"Learning {counted(len(names), 'keypoint')}: {first_few(names)}."
    log.info(message + (f" A mirror swaps {first_few(swapped, 3)}." if swapped else ""))
    if not flip_idx and (on := [name for name in MIRRORING if flatten(config)[name]]):
        log.info(
            f"The keypoints' names do not show which are left and right, so {' and '.join(on)} is turned off. "
            "To mirror the images, give the place of each point's twin, from 0, in KRCNN.FLIP_IDX."
        )
        chosen |= dict.fromkeys(on, False)
    return updated(config, chosen | {"KRCNN.FLIP_IDX": flip_idx, "KRCNN.SKELETON": lines})
