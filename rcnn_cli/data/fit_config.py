"""Config keys that depend on the training data: the number of classes, the pixel range, sizes and limits."""

from rcnn_cli.config.limits import raised_limits
from rcnn_cli.config.merge import Request, updated
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.boxes import warn_of_detection_limit
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.pixel_range import warn_of_levels, with_pixel_range
from rcnn_cli.data.dataset import Dataset
from rcnn_cli.data.fit_recipe import with_fitted_recipe
from rcnn_cli.data.splits.assign import Data
from rcnn_cli.messages import InputError, counted, log


def fitted_to(train: Dataset, config: Config, request: Request) -> Config:
    config = with_pixel_range(with_class_count(config, request, train), train)
    return _with_limits(with_fitted_recipe(config, train), request, train)


def warn_of_misfit(data: Data, config: Config, findings: Findings) -> None:
    """Warn of images that the fitted `config` still does not suit: too many objects, or another pixel range."""
    for dataset in (data.train, data.val):
        warn_of_detection_limit(dataset, config.TEST.DETECTIONS_PER_IM, findings)
        warn_of_levels(config, dataset, findings)


def with_class_count(config: Config, request: Request, train: Dataset) -> Config:
    count = len(train.classes) + 1
    given = config.MODEL.NUM_CLASSES
    if given not in (-1, count):
        fact = (
            f"MODEL.NUM_CLASSES is {given}, but the data has {counted(count - 1, 'class')} and the background, "
            f"which make {count}"
        )
        if "MODEL.NUM_CLASSES" in request.cli_overrides:
            raise InputError(f"{fact}. Leave it out: the data decides.")
        log.info(f"{fact}. Using that.")
    return updated(config, {"MODEL.NUM_CLASSES": count})


def _with_limits(config: Config, request: Request, train: Dataset) -> Config:
    """Raise the per-image limits to suit `train`, except those that the user set.

    `FIT_LIMITS` is then switched off, so that repeating the run from its saved config uses the same limits.
    """
    if not config.FIT_LIMITS:
        return config
    counts = train.with_objects(~train.objects.is_crowd).object_counts().tolist()
    outright = request.given_after("FIT_LIMITS")
    raised = {name: value for name, value in raised_limits(config, counts).items() if name not in outright}
    if raised:
        listed = ", ".join(f"{name} {value}" for name, value in raised.items())
        log.info(f"To suit images of up to {counted(max(counts), 'object')}, using {listed}.")
    return updated(config, raised | {"FIT_LIMITS": False})
