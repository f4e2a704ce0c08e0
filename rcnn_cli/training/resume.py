"""Resuming a run: checking that a command matches the one that started it, and finding the state to continue from."""

import hashlib
import json
import shlex
from contextlib import suppress

from rcnn_cli.config.keys import checked, flatten
from rcnn_cli.config.merge import Request, build, fit_schedule, updated, without_superseded
from rcnn_cli.config.parse import RUN, RUN_CONFIG
from rcnn_cli.config.schema import Config
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.loading.sampler import visits_of
from rcnn_cli.data.sources.locate import absolute_data_paths
from rcnn_cli.data.splits.assign import Data, read_data, read_unsplit_run
from rcnn_cli.data.splits.of_run import fingerprints, has_split
from rcnn_cli.data.splits.split_file import SPLIT, read_split
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, counted, first_few, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.training.run_folder import Record, RunFolder, Snapshot
from rcnn_cli.weights.checkpoint import LOCAL_KEYS
from rcnn_cli.weights.inherit_config import OPTIONAL_HEADS
from rcnn_cli.weights.load_detector import starting_weights
from rcnn_cli.weights.types import Tensors, Weights

# What may differ when a run is resumed. Data is compared by its content, so it may have moved.
_FREE = (
    *(name for name in LOCAL_KEYS if name != "TRAIN.WEIGHTS"),
    *("SOLVER.MAX_ITER", "SOLVER.EPOCHS", "SOLVER.MIN_ITER", "SOLVER.PATIENCE", "TEST.EVAL_PERIOD", "TEST.EVAL_COUNT"),
    *("TRAIN.SNAPSHOT_ITERS", "TRAIN.SNAPSHOT_MINUTES", "TRAIN.BF16_ON_CPU", "DATA_LOADER.NUM_THREADS", "TENSORBOARD"),
)
_FREE_WITH_LENGTH = ("SOLVER.STEPS", "SOLVER.WARM_UP_ITERS")


def identity(asked: Config, data: Data, weights: Weights | None, own_code: dict[str, str]) -> Record:
    """Return the record of a new run's settings, data and weights, which a resuming command is compared with."""
    about: Record = {"asked": flatten(asked), "split": SPLIT} | ({"weights": _checksum(weights)} if weights else {})
    return about | {"data": fingerprints(data, about)} | ({"own_code": own_code} if own_code else {})


def require_same_code(about: Record, own_code: dict[str, str], folder: RunFolder) -> None:
    """Raise `InputError` if the objects passed in from Python differ from the run's. Only their names are compared."""
    before = about.get("own_code", {})
    if changed := [role for role in before | own_code if before.get(role) != own_code.get(role)]:
        listed = first_few([f"{role} was {before.get(role)} and is {own_code.get(role)}" for role in changed])
        raise InputError(
            f"{folder.path} holds another run: {listed}.\nTo resume it, pass the same to `rcnn_cli.train`. "
            "Or give another folder."
        )


def layout_of(tensors: Tensors) -> str:
    """Return a checksum of the names and shapes of a model's tensors."""
    shapes = sorted((name.removeprefix("model."), list(tensor.shape)) for name, tensor in tensors.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def require_same_layers(about: Record, model: Detector, folder: RunFolder) -> None:
    """Refuse parts from Python that have the run's names but other layers, as any two `nn.Sequential` may."""
    if layout_of(model.state_dict()) != about["own_layout"]:
        raise InputError(
            f"{folder.path} holds another run: its backbone or detector had other layers. Give another folder."
        )


def mention_unfinished(asked: Config, folder: RunFolder) -> None:
    """Warn if a sibling folder holds an unfinished run of the same config, and say how to resume it.

    Detectron resumes from `OUTPUT_DIR` by itself. Here each command without `-o` gets a new folder in it.
    """
    settings = json.loads(json.dumps(flatten(asked)))
    for earlier in sorted(folder.path.parent.glob(f"train-*/{RUN}"), reverse=True):
        with suppress(InputError):
            about = RunFolder(earlier.parent).about() or {}
            if about.get("asked") == settings and "result" not in about:
                where = shlex.quote(str(earlier.parent))
                log.warning(f"This starts afresh. To resume the unfinished run of the same config, give -o {where}")
                return


def _checksum(weights: Weights) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.tensors.items()):
        digest.update(tensor.detach().float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _changed_weights(config: Config, about: Record) -> list[str]:
    """Return a list with one message if the starting weights have changed, and an empty list otherwise.

    Weights that are gone, or would have to be downloaded, are not checked, since the snapshot has all the state.
    """
    source = config.TRAIN.WEIGHTS
    if "weights" not in about or not expand_home(source).exists():
        return []
    if (weights := starting_weights(config)) and _checksum(weights) == about["weights"]:
        return []
    return [f"TRAIN.WEIGHTS {source} no longer holds the weights that it started from"]


def with_stored_recipe(request: Request, about: Record) -> Request:
    """For a run whose record has no `AUGMENT.CROP`, put its stored settings in the place of the shipped recipe.

    To such a run, `finetune` and `finetune_small` meant a ResNet. What the user gives on top is still compared.
    """
    if "AUGMENT.CROP" in about["asked"] or not (depth := request.recipe_depth()):
        return request
    first = without_superseded({name: checked(name, value, RUN) for name, value in about["asked"].items()})
    return request._replace(files=(first, *request.files[depth:]))


def resumed(request: Request, about: Record, folder: RunFolder) -> tuple[Config, Data]:
    """Return the run's stored config with the allowed changes applied, and its data.

    Any other change raises `InputError`, as early as it can be detected.
    """
    stored, asked = build(about["config"]), request.build()
    changes = _changes(request, stored, about, folder)
    _refuse([change for name, change in changes.items() if name not in _FREE_WITH_LENGTH], folder)
    _refuse(_changed_weights(stored, about), folder)

    moved = updated(stored, {name: value for name, value in flatten(asked).items() if name in LOCAL_KEYS})
    findings = Findings()
    if has_split(about):  # if split.json is lost, the split is recomputed, and the checksums verify it
        data = read_data(moved, findings, read_split(folder.path) if (folder.path / SPLIT).exists() else None)
    else:
        data = read_unsplit_run(moved, findings)
    findings.report()
    prints = fingerprints(data, about)
    differing = {name: was for name, was in about["data"].items() if was != prints[name]}
    if changed := [f"the {name} data was {was} and is {prints[name]}" for name, was in differing.items()]:
        raise InputError(
            f"{folder.path} holds a run on other data: {first_few(changed)}.\nTo train on the data as it is now, give "
            f"another folder with -o. Add TRAIN.WEIGHTS {shlex.quote(str(folder.path))} to start from what it learnt."
        )

    asked = request.build({"MODEL.CONVENTIONS": stored.MODEL.CONVENTIONS})  # which the weights may have decided
    fitted = flatten(fit_schedule(asked, len(visits_of(data.train.images.sizes, stored)))) | absolute_data_paths(asked)
    free = _FREE + (_FREE_WITH_LENGTH if fitted["SOLVER.MAX_ITER"] != stored.SOLVER.MAX_ITER else ())
    _refuse([change for name, change in changes.items() if name not in free], folder)
    return updated(stored, {name: fitted[name] for name in free}), data


def _changes(request: Request, stored: Config, about: Record, folder: RunFolder) -> dict[str, str]:
    """Describe each key whose value is neither the one first requested nor the one that the data and weights set."""
    first = {name: checked(name, value, str(folder.path)) for name, value in about["asked"].items()}
    made = flatten(stored)
    unread = tuple(section for section, key in OPTIONAL_HEADS.items() if not made[key])  # these can change nothing
    # A run whose record has no `FIT_LIMITS` keeps its stored limits and `MAX_SIZE`.
    free = {*_FREE} if "FIT_LIMITS" in first else {*_FREE, "FIT_LIMITS", *request.implied()}
    return {
        name: f"{name} was {first.get(name, made[name])!r} and is {value!r}"
        for name, value in flatten(request.build()).items()
        if value not in (first.get(name), made[name]) and name not in free and not name.startswith(unread)
    }


def _refuse(changes: list[str], folder: RunFolder) -> None:
    if changes:
        raise InputError(
            f"{folder.path} holds another run: {first_few(changes, 8)}.\nTo resume it, give its own settings "
            f"(--cfg {shlex.quote(str(folder.path / RUN_CONFIG))}). Or give another folder with -o."
        )


def is_finished(config: Config, about: Record, folder: RunFolder) -> bool:
    if not (result := about.get("result")):
        return False
    done = counted(result["iterations"], "iteration")
    if result["iterations"] >= config.SOLVER.MAX_ITER:
        log.info(f"The run in {folder.path} has already finished, after {done}.")
        return True
    if result["stopped_early"] and 0 < config.SOLVER.PATIENCE <= about["config"]["SOLVER.PATIENCE"]:
        log.info(f"The run in {folder.path} has already stopped early, after {done}. SOLVER.PATIENCE 0 lets it go on.")
        return True
    return False


def last_state(folder: RunFolder, config: Config, result: Record | None) -> Snapshot | None:
    """Return the snapshot to resume from, or None if the run never saved one.

    A run with a `result` had finished and is being extended, so its final files are copied first.
    """
    start = folder.latest_snapshot()
    if start and start.done > config.SOLVER.MAX_ITER:
        raise InputError(
            f"{folder.path} is already at iteration {start.done:,}, past SOLVER.MAX_ITER. Give at least that."
        )
    if result:
        if start is None:
            raise InputError(
                f"{folder.path} has no snapshot to go on from. Train into another folder, "
                f"with TRAIN.WEIGHTS {folder.path}."
            )
        folder.keep_final(result["iterations"])
    return start
