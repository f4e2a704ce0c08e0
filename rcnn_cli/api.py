"""`train`, `evaluate`, `compare` and `load`. Python users call these, and so do the commands.

Each argument is the command line's option of that name. What they import takes seconds, so they import it when called.
"""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rcnn_cli.files.outputs import results_folder
from rcnn_cli.files.paths import expand_home
from rcnn_cli.messages import InputError, RunError, log, log_shown

if TYPE_CHECKING:
    from torch import nn

    from rcnn_cli.config.merge import Request
    from rcnn_cli.data.loading.own_augment import Augment
    from rcnn_cli.inference.predictor import Predictor
    from rcnn_cli.metrics.summary import Scores
    from rcnn_cli.model.detector import Detector
    from rcnn_cli.runtime.device import Hardware

StrPath = str | os.PathLike[str]
Places = StrPath | Sequence[StrPath] | None
Overrides = Mapping[str, object] | None

# The words of the command that is running, which has the process to itself. None in a call from someone's program.
COMMAND: ContextVar[Sequence[str] | None] = ContextVar("command", default=None)


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    weights: Path  # the best
    folder: Path
    metrics: dict[str, Any] = field(repr=False)  # of those weights, as `evaluate` gives them
    summary: dict[str, Any] = field(repr=False)  # all that `rcnn train --json` prints

    def __fspath__(self) -> str:
        """So that `load(run)` and `evaluate(run)` work."""
        return str(self.folder)


class Evaluation(dict[str, Any]):
    """The dictionary that `rcnn eval --json` prints. Its `folder` holds the report."""

    folder: Path
    _scores: "Scores"


class UnmetExpectations(RunError):
    """The scores are not those of the config's `EXPECTED_RESULTS`."""

    evaluation: Evaluation


def train(
    data: Places = None,
    cfg: StrPath = "finetune",
    output: StrPath | None = None,
    overrides: Overrides = None,
    *,
    val: Places = None,
    images: StrPath | None = None,
    exif: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    plain: bool = False,
    processes: int | None = None,
    backbone: "nn.Module | Callable[[], nn.Module] | None" = None,
    detector: "type[Detector] | None" = None,
    augment: "Augment | None" = None,
) -> Run | None:
    """Check the data, train, and keep the best and the last weights. The same call with the same `output` resumes.

    docs/extending.md describes the last three arguments. The result is None only under torchrun, on ranks above 0.
    """
    from rcnn_cli.data.sources.locate import data_settings

    request = request_of(cfg, overrides, data_settings(_paths(data), _paths(val), _path(images), exif))
    config = request.build()
    if processes is not None and processes < 1:
        raise InputError(f"processes must be at least 1, not {processes}.")

    from rcnn_cli.data.splits.of_run import own_code_of_run
    from rcnn_cli.model.own_parts import own_parts, with_own_backbone
    from rcnn_cli.training import launch, setup
    from rcnn_cli.training.diagnostics import Divergence
    from rcnn_cli.training.run_folder import RunFolder

    started: list[Path] = []
    with _long_call(), ExitStack() as stack:
        own = setup.OwnCode(own_parts(backbone, detector, config.RNG_SEED), augment)
        for role, name in own_code_of_run(os.fspath(cfg)).items():
            if role not in own.names():
                log.warning(f"The run of {cfg} was also given {role}={name} from Python, and this one is not.")

        def prepare() -> setup.Job | dict[str, Any]:
            folder = RunFolder(stack.enter_context(results_folder(_path(output), config.OUTPUT_DIR, "train")))
            stack.enter_context(folder.locked())
            job = setup.prepare(with_own_backbone(request, own.parts), folder, own)
            started.append(folder.path)
            return job

        try:
            result = launch.train(prepare, _hardware(device, precision, plain), processes)
        except (KeyboardInterrupt, RunError, OSError) as error:
            if started and not isinstance(error, Divergence):
                error.add_note(_how_to_resume(started[0], was_given=output is not None))
            raise
    if result is None:
        return None
    return Run(Path(result["weights"]), Path(result["weights"]).parent, result["metrics"], result)


def evaluate(
    model: StrPath | None = None,
    data: Places = None,
    split: Literal["train", "val", "test"] = "val",
    *,
    detections: StrPath | None = None,
    threshold: float | None = None,
    official: bool = False,
    cfg: StrPath | None = None,
    overrides: Overrides = None,
    images: StrPath | None = None,
    exif: str | None = None,
    output: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    plain: bool = False,
    backbone: "nn.Module | Callable[[], nn.Module] | None" = None,
    detector: "type[Detector] | None" = None,
) -> Evaluation:
    """Score a model, or a file of `detections`, on annotated data. With no `data`, a run is scored on its own."""
    from rcnn_cli.data.sources.locate import data_settings
    from rcnn_cli.data.splits.of_run import run_of
    from rcnn_cli.evaluation.options import ScoringOptions

    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is a score from 0 to 1, and {threshold} is not.")
    if split not in ("train", "val", "test"):
        raise InputError(f"The split must be train, val or test, not {split}.")
    source = None if model is None else os.fspath(model)
    if detections and source:
        if not (run := run_of(source)):
            raise InputError(f"{source} is not a run, so it has no split for --detections. Give one or the other.")
        cfg = cfg or run
    request = request_of(cfg, overrides, data_settings(None, None, _path(images), exif))
    config = request.build()
    named = [os.fspath(each) for each in (source, cfg) if each]
    options = ScoringOptions(
        _paths(data),
        next(filter(run_of, named), source),
        split,
        official,
        None if threshold is None else float(threshold),
    )
    unmet = list[str]()
    if detections:
        from rcnn_cli.evaluation.score_file import WRITTEN_FOR_A_FILE, score_file

        with log_shown(), results_folder(_path(output), config.OUTPUT_DIR, "eval", WRITTEN_FOR_A_FILE) as folder:
            scores = score_file(expand_home(os.fspath(detections)), request, options, folder)
    else:
        from rcnn_cli.evaluation.score_model import WRITTEN, score_model
        from rcnn_cli.model.own_parts import own_parts

        with _long_call(), results_folder(_path(output), config.OUTPUT_DIR, "eval", WRITTEN) as folder:
            parts, hardware = own_parts(backbone, detector, config.RNG_SEED), _hardware(device, precision, plain)
            scores, unmet = score_model(source, request, options, hardware, folder, parts)
    evaluation = Evaluation(scores.figures)
    evaluation.folder, evaluation._scores = folder, scores
    if unmet:
        error = UnmetExpectations("\n".join(unmet))
        error.evaluation = evaluation
        raise error
    return evaluation


def compare(
    a: StrPath,
    b: StrPath,
    data: Places = None,
    split: Literal["train", "val", "test"] = "val",
    *,
    output: StrPath | None = None,
    **options: Any,
) -> Evaluation:
    """Score two models, or COCO results files, on the same data, and say whether they differ by more than chance.

    `options` are those of `evaluate`, and apply to both.
    """
    from rcnn_cli.data.formats.coco_results import DETECTIONS
    from rcnn_cli.data.splits.of_run import run_of
    from rcnn_cli.evaluation.comparison import WRITTEN, write_comparison

    sources = {"a": os.fspath(a), "b": os.fspath(b)}
    files = {side for side, source in sources.items() if source.lower().endswith(".json")}
    run = next((source for side, source in sources.items() if side not in files and run_of(source)), None)
    output_dir = request_of(options.get("cfg"), options.get("overrides")).build().OUTPUT_DIR
    with results_folder(_path(output), output_dir, "compare", WRITTEN) as folder:
        written = [(folder / side / DETECTIONS).resolve() for side in sources if side not in files]
        if lost := [sources[side] for side in files if expand_home(sources[side]).resolve() in written]:
            raise InputError(f"Comparing into {folder} would overwrite {lost[0]}. Give another folder with -o.")

        def scored(side: str, source: str) -> Evaluation:
            """A results file or an export is scored on the data and the split of the run that it is compared with."""
            if side in files:
                return evaluate(run, data, split, detections=source, output=folder / side, **options)
            is_stray = source.lower().endswith(".onnx") and not run_of(source)
            of_run: dict[str, Any] = {"cfg": options.get("cfg") or run_of(run)} if is_stray else {}
            return evaluate(source, data, split, output=folder / side, **options | of_run)

        first, second = (scored(side, source) for side, source in sources.items())
        comparison = Evaluation(write_comparison(folder, first._scores, second._scores))
    comparison.folder = folder
    return comparison


def load(
    model: StrPath,
    device: str = "auto",
    *,
    precision: str = "auto",
    plain: bool = False,
    cfg: StrPath | None = None,
    overrides: Overrides = None,
    backbone: "nn.Module | Callable[[], nn.Module] | None" = None,
    detector: "type[Detector] | None" = None,
) -> "Predictor":
    """A detector from a run's folder, any weights, or an ONNX file of ours."""
    from rcnn_cli.inference.predictor import Predictor
    from rcnn_cli.model.own_parts import own_parts
    from rcnn_cli.runtime.process_state import default_modes

    request = request_of(cfg, overrides)
    with default_modes():
        parts = own_parts(backbone, detector, seed=0)
        return Predictor(os.fspath(model), request, _hardware(device, precision, plain), parts)


def request_of(cfg: StrPath | None, overrides: Overrides, of_options: Mapping[str, object] | None = None) -> "Request":
    from rcnn_cli.config.keys import checked
    from rcnn_cli.config.merge import Request
    from rcnn_cli.config.parse import read_layers

    given = {name: checked(name, value, "In `overrides`") for name, value in (overrides or {}).items()}
    return Request(() if cfg is None else tuple(read_layers(os.fspath(cfg))), {**(of_options or {}), **given})


def _path(place: StrPath | None) -> Path | None:
    return None if place is None else Path(place)


def _paths(places: Places) -> list[Path]:
    if places is None:
        return []
    listed = [places] if isinstance(places, str | os.PathLike) else list(places)
    if not listed or "" in listed:  # as from a glob that found nothing, which must not mean the config's own data
        raise InputError(f"{places!r} names no data.")
    return list(map(Path, listed))


def _hardware(device: str, precision: str, plain: bool) -> "Hardware":
    from rcnn_cli.runtime.device import Hardware

    return Hardware(str(device), precision, plain, owns_process=COMMAND.get() is not None)


@contextmanager
def _long_call() -> Iterator[None]:
    """Progress is shown, and the caller's `no_grad`, autocast or default device is set aside."""
    import torch

    from rcnn_cli.runtime.process_state import default_modes

    with log_shown(), default_modes(), torch.enable_grad():
        yield


def _how_to_resume(folder: Path, was_given: bool) -> str:
    if (command := COMMAND.get()) is None:
        return f"To resume, make the same call with output={str(folder)!r}."
    return f"To resume:\n  {shlex.join(['rcnn', *command, *([] if was_given else ['-o', str(folder)])])}"
