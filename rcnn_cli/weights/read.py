"""From whatever the user names to `Weights`. Nothing in a file is ever run."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rcnn_cli.config.merge import build, settings_of
from rcnn_cli.config.parse import RUN, RUN_CONFIG, read_layers
from rcnn_cli.files.downloads import fetch
from rcnn_cli.files.safe_pickle import read_pickle
from rcnn_cli.files.torch_files import read_torch
from rcnn_cli.messages import InputError, first_few, log
from rcnn_cli.weights.checkpoint import LOCAL_KEYS, read_tensors
from rcnn_cli.weights.convert.importers import imported
from rcnn_cli.weights.convert.timm import from_timm, timm_name_of
from rcnn_cli.weights.convert.unwrap import unwrapped
from rcnn_cli.weights.onnx_file import read_onnx
from rcnn_cli.weights.types import OUTPUT_KEYS, PREPROCESSING_KEYS, Classes, Tensors, Weights

BEST = "model_best.safetensors"
FINAL = "model_final.safetensors"
SNAPSHOTS = "snapshots/state_*.safetensors"
AVERAGE = "average."  # how the names of a snapshot's averaged weights start
_ONNX_MAGIC = b"\x08"  # the tag of its first field, which no pickle starts with
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_weights(source: str, epsilon: float = -1, timm_name: str = "") -> Weights:
    """With a `timm_name`, a file that is not ours is first tried as that network's classifier."""
    path = fetch(source)
    path = _inside(path) if path.is_dir() else path
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot read the weights {source}: {error.strerror}.") from error
    content: object
    if start[8:9] == b"{":  # where a safetensors file's header opens
        content, record = read_tensors(path)
        if record:
            return _ours(source, path, content, record)
    elif path.suffix.lower() == ".onnx" or start.startswith(_ONNX_MAGIC):
        graph, record = read_onnx(path)
        return _ours(source, path, {}, record)._replace(graph=graph)
    else:
        content = read_torch(path) if start.startswith(b"PK") or _OLD_TORCH_MAGIC in start else read_pickle(path)
    tensors = unwrapped(content, source)
    if named := timm_name_of(source):
        return from_timm(source, named, tensors)
    as_resnet = partial(imported, source, path, tensors, content if isinstance(content, dict) else {}, epsilon)
    if not timm_name:
        return as_resnet()
    try:
        return from_timm(source, timm_name, tensors)
    except InputError:
        with suppress(InputError):
            return as_resnet()
        raise


def _inside(folder: Path) -> Path:
    for name in (BEST, FINAL, "model.safetensors", "model_final.pkl", "model_final.pth"):
        if (folder / name).is_file():
            return folder / name
    if snapshots := sorted(folder.glob(SNAPSHOTS)):
        log.info(f"{folder} has no {BEST} yet, so this takes its last snapshot, {snapshots[-1].name}.")
        return snapshots[-1]
    if runs := sorted(record.parent for record in folder.glob(f"*/{RUN}")):
        raise InputError(f"{folder} is not a run's folder, but holds some: {first_few(runs)}. Give one of those.")
    raise InputError(f"The folder {folder} has no {BEST}, and no snapshot.")


def _ours(source: str, path: Path, tensors: Tensors, record: dict[str, Any]) -> Weights:
    if not {"config", "classes", "category_ids"} <= record.keys():
        raise InputError(f"{source} is only a state to resume from. Resume its run, which then saves weights.")
    folder = path.parent
    if "line" in record:  # a snapshot, which also holds the solver's state
        tensors = {
            name.removeprefix(prefix): tensor
            for prefix in ("model.", AVERAGE)
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
        folder = folder.parent
    layers = [record["config"]]
    beside = folder / RUN_CONFIG
    if beside.is_file() and (folder / RUN).is_file():
        of_run = settings_of(build(*read_layers(str(beside))))
        layers.append({name: of_run[name] for name in LOCAL_KEYS})
    implied_settings = {name: record["config"][name] for name in PREPROCESSING_KEYS + OUTPUT_KEYS}
    classes = Classes(tuple(record["classes"]), tuple(record["category_ids"]), record.get("classes_are_known", True))
    return Weights(
        source,
        "rcnn",
        tensors,
        implied_settings,
        tuple(layers),
        classes,
        record.get("threshold"),
        record.get("own_parts", {}),
    )
