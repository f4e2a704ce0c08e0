"""Reading a file that `rcnn export` wrote, as far as a command needs to know it."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from rcnn_cli.files.read import require_known_version
from rcnn_cli.messages import InputError
from rcnn_cli.weights.checkpoint import FORMAT_VERSION


def require_onnx(purpose: str) -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"{purpose} needs the `onnx` extra: pip install {' '.join(missing)}")


def read_onnx(path: Path) -> tuple[bytes, dict[str, Any]]:
    """Return the file's content, and the record of its model, which is as in our weights."""
    require_onnx("Running an ONNX file")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        content = path.read_bytes()
        metadata = {entry.key: entry.value for entry in onnx.load_model_from_string(content).metadata_props}
        record = json.loads(metadata.get("rcnn", "{}"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (DecodeError, ValueError) as error:
        raise InputError(f"{path} is cut off or damaged, or is no ONNX file.") from error
    if not isinstance(record, dict) or "format_version" not in record:
        raise InputError(f"{path} has no record of its model. Make it again from the weights, with `rcnn export`.")
    require_known_version(path, record["format_version"], FORMAT_VERSION)
    return content, record
