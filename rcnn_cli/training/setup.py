"""Everything that happens before the first step. Whatever can be known to fail, fails here."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rcnn_cli.config.architectures import OWN_BODY, body_of
from rcnn_cli.config.keys import NO_AUGMENTATION, Settings
from rcnn_cli.config.merge import Request, build, settings_of, to_yaml
from rcnn_cli.config.parse import RUN_CONFIG
from rcnn_cli.config.schema import Config
from rcnn_cli.config.validate import require_model, warn_of_unread_anchors
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.fit_config import warn_of_misfit
from rcnn_cli.data.loading.augment import augmented_example
from rcnn_cli.data.loading.examples import Load, training_example
from rcnn_cli.data.loading.own_augment import Augment, own_example
from rcnn_cli.data.loading.sampler import visits_of
from rcnn_cli.data.sources.locate import absolute_data_paths, require_data
from rcnn_cli.data.splits.assign import Data, read_data
from rcnn_cli.data.splits.of_run import has_split, split_of_run
from rcnn_cli.data.splits.split_file import SPLIT
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.messages import InputError, counted, log
from rcnn_cli.model.backbone.interface import AdaptedBackbone
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.own_parts import NO_OWN_PARTS, OwnParts
from rcnn_cli.training import resume
from rcnn_cli.training.run_folder import Record, RunFolder, Snapshot
from rcnn_cli.weights import resolve_config
from rcnn_cli.weights.load import load_for_training, with_class_names_from
from rcnn_cli.weights.load_detector import starting_weights
from rcnn_cli.weights.read import BEST
from rcnn_cli.weights.types import Weights


class OwnCode(NamedTuple):
    """What a user passes to `train` from Python."""

    parts: OwnParts = NO_OWN_PARTS
    augment: Augment | None = None

    def names(self) -> dict[str, str]:
        """What a run records of it, so as to notice when it is resumed with other code. They are never imported."""
        name = getattr(self.augment, "__name__", type(self.augment).__name__)
        return self.parts.names() | ({"augment": name} if self.augment else {})

    @property
    def load_example(self) -> Load:
        plain = training_example if self.augment is None else partial(own_example, self.augment)
        return partial(augmented_example, plain)


class Job(NamedTuple):
    """All that a training process needs."""

    config: Config
    data: Data
    folder: Path
    start: Snapshot
    own: OwnCode


def prepare(request: Request, folder: RunFolder, own: OwnCode) -> Job | Record:
    """The job to run, or the stored result if there is nothing left to do."""
    about = folder.about()
    request = request if about is None else resume.with_stored_recipe(request, about)
    request = request.over_recipe(_unsuited_in_recipe(request.build(), own))
    asked = request.build()
    require_model(asked)
    warn_of_unread_anchors(asked)
    if asked.TENSORBOARD and not importlib.util.find_spec("tensorboard"):
        raise InputError("TENSORBOARD needs a package that is not installed: pip install tensorboard")
    if own.augment is not None and not callable(own.augment):
        raise InputError("`augment` must be a function of a sample and a random generator.")
    if own.augment and asked.stored_proposals:
        raise InputError("`augment` cannot be used with stored proposals, which would not move with the image.")
    if about is None:
        resume.mention_unfinished(asked, folder)
        require_data(asked)  # a wrong path should not have to wait for a download
        weights = starting_weights(asked)
        job = _new_job(request, weights, folder, own)
        about = resume.identity(asked, job.data, weights, own.names())
        about |= {"own_layout": resume.layout_of(job.start.tensors)} if own.parts.names() else {}
    else:
        resume.require_same_code(about, own.names(), folder)
        config, data = resume.resumed(request, about, folder)
        if "own_layout" in about:
            resume.require_same_layers(about, build_detector(config, own.parts), folder)
        if resume.is_finished(config, about, folder):
            return dict(about["result"], weights=str(folder.path / BEST))
        folder.keep_config_unless(to_yaml(build(about["config"])))
        start = resume.last_state(folder, config, about.pop("result", None))
        job = Job(config, data, folder.path, start or _first_state(config, data, starting_weights(config), own), own)
        log.info(f"Resuming from iteration {job.start.done:,}.")
    log.info(_plan(job))
    folder.write_about(about | {"config": settings_of(job.config)})
    if has_split(about) and not (folder.path / SPLIT).exists():
        job.data.split().write(folder.path)
    write_bytes(folder.path / RUN_CONFIG, to_yaml(job.config).encode())
    return job


def _unsuited_in_recipe(asked: Config, own: OwnCode) -> Settings:
    """A body that the user chose starts from its own weights, and their `augment` takes the place of the recipe's.

    The recipe's would not move the `extras` that such a function may add.
    """
    settings = dict(NO_AUGMENTATION) if own.augment else {}
    if asked.MODEL.CONV_BODY != OWN_BODY and asked.TRAIN.WEIGHTS.startswith("hf://timm/"):
        body = body_of(asked)
        settings["TRAIN.WEIGHTS"] = f"hf://timm/{body.timm_name or f'resnet{body.depth}.a1_in1k'}"
    return settings


def _plan(job: Job) -> str:
    train, val = job.data.train, job.data.val
    length = job.config.SOLVER.MAX_ITER
    epochs = length * job.config.batch_size / len(visits_of(train.images.sizes, job.config))
    return (
        f"Learning {counted(len(train.classes), 'class')} from {counted(len(train.images), 'image')}, and validating "
        f"on {len(val.images):,}: {counted(length, 'iteration')} of {counted(job.config.batch_size, 'image')} "
        f"({epochs:,.1f} epochs), into {job.folder}."
    )


def _new_job(request: Request, weights: Weights | None, folder: RunFolder, own: OwnCode) -> Job:
    config = resolve_config.with_weights(request, weights)
    findings = Findings()
    data = read_data(config, findings, earlier=split_of_run(config.TRAIN.WEIGHTS, settings=absolute_data_paths(config)))
    findings.report()
    config = resolve_config.with_data(config, request, data.train)
    misfits = Findings()
    warn_of_misfit(data, config, misfits)
    misfits.report()
    return Job(config, data, folder.path, _first_state(config, data, weights, own), own)


def _first_state(config: Config, data: Data, weights: Weights | None, own: OwnCode) -> Snapshot:
    model = build_detector(config, own.parts)
    if weights is None:
        _require_learnable_body(model)
    else:
        load_for_training(model, with_class_names_from(weights, data.train), data.train.classes)
    return Snapshot({f"model.{name}": tensor for name, tensor in model.state_dict().items()}, {}, {})


def _require_learnable_body(model: Detector) -> None:
    """With no starting weights, a frozen norm has no statistics, and a frozen stage stays random."""
    config = model.config
    if config.MODEL.CONV_BODY == OWN_BODY:
        assert isinstance(model.body, AdaptedBackbone)
        if (norms := model.body.batch_norms()) and all((norm.get_buffer("running_var") == 1).all() for norm in norms):
            log.warning("The backbone's batch norms were never trained, and stay frozen. GroupNorm would learn faster.")
        return
    if body_of(config).timm_name:
        raise InputError(
            f"TRAIN.WEIGHTS is empty. Give TRAIN.WEIGHTS hf://{config.MODEL.CONV_BODY}, or the path of that file. "
            "Only a ResNet can learn from nothing: see --cfg finetune_resnet."
        )
    functions = (config.RESNETS.STEM_FUNC, config.RESNETS.TRANS_FUNC, config.RESNETS.SHORTCUT_FUNC)
    if not all("_gn_" in name for name in functions):
        raise InputError(
            "TRAIN.WEIGHTS is empty, and a body whose norms are frozen cannot learn from nothing. Either give ImageNet "
            "weights (TRAIN.WEIGHTS hf://timm/resnet50.a1_in1k, or resnet18), or use GroupNorm: RESNETS.STEM_FUNC "
            "basic_gn_stem RESNETS.TRANS_FUNC bottleneck_gn_transformation RESNETS.SHORTCUT_FUNC basic_gn_shortcut "
            "TRAIN.FREEZE_AT 0"
        )
    if config.TRAIN.FREEZE_AT or config.TRAIN.FREEZE_CONV_BODY:
        log.warning("TRAIN.WEIGHTS is empty, so the frozen stages keep their random weights. Set TRAIN.FREEZE_AT 0.")
