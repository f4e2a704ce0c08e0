"""Our own files: safetensors, with one JSON record in the header. The format is described in docs/weights.md."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from rcnn_cli.config.merge import settings_of
from rcnn_cli.config.schema import Config
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.files.read import require_known_version
from rcnn_cli.messages import InputError
from rcnn_cli.weights.types import Classes, Tensors

FORMAT_VERSION = 1
# Weights get passed around, so they do not say where things lie on their maker's machine. The run's config.yaml does.
LOCAL_KEYS = (
    *(f"{section}.{key}" for section in ("TRAIN", "TEST") for key in ("DATASETS", "WEIGHTS", "PROPOSAL_FILES")),
    *("DATA_ROOT", "IMAGE_DIR", "EXIF", "OUTPUT_DIR", "ROOT_DIR", "DOWNLOAD_CACHE"),
    *("EXPECTED_RESULTS", "EXPECTED_RESULTS_EMAIL"),
)


def on_host(tensors: Tensors) -> Tensors:
    """A copy that training can no longer change."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def describe(config: Config, classes: Classes, own_parts: dict[str, str] | None = None) -> dict[str, Any]:
    """What a file records of its model."""
    settings = {name: value for name, value in settings_of(config).items() if name not in LOCAL_KEYS}
    record = {"config": settings, "classes": classes.names, "category_ids": classes.ids}
    return record | ({"own_parts": own_parts} if own_parts else {})


def write_tensors(path: Path, tensors: Tensors, record: dict[str, Any]) -> None:
    record = {"format_version": FORMAT_VERSION, "checksum": _checksum(tensors), **record}
    write_bytes(path, save(tensors, {"rcnn": json.dumps(record)}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Any safetensors file. The record is empty if it is not one of ours."""
    try:
        content = path.read_bytes()  # `safe_open` takes only paths that are UTF-8, and `load` drops the metadata
        tensors = dict(sorted(load(content).items()))
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        record = json.loads((header.get("__metadata__") or {}).get("rcnn", "{}"))
        if record:
            require_known_version(path, record["format_version"], FORMAT_VERSION)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(f"{path} is cut off or damaged: {error}.") from error
    if record and record.get("checksum") not in (None, _checksum(tensors)):
        raise DamagedFile(f"{path} is damaged: its tensors do not match its checksum.")
    return tensors, record


class DamagedFile(InputError):
    """A caller that has another copy may go on."""


def _checksum(tensors: Tensors) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return total
