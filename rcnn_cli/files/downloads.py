"""Turning a path, a URL, or an `hf://` or `torchvision://` name into a local file."""

import hashlib
import http.client
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from tqdm import tqdm

from rcnn_cli.files.writing import cache_folder, whole
from rcnn_cli.messages import InputError


def fetch(source: str) -> Path:
    """The file that `source` names, downloaded into a cache the first time if it is not local."""
    scheme, _, name = source.partition("://")
    if scheme == "torchvision":
        return fetch(_torchvision_url(name))
    download = {"hf": _from_hub, "http": _from_url, "https": _from_url}.get(scheme) if name else None
    if download is None:
        return Path(source).expanduser()
    try:
        return download(source)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = str(error).strip().partition("\n")[0]
        page = f" (https://huggingface.co/{name})" if scheme == "hf" else ""
        raise InputError(
            f"Cannot download {source}{page}: {reason}\nFetch the file some other way and give its path in place of "
            "this."
        ) from error


def _torchvision_url(name: str) -> str:
    """`resnet50`, or with another version than the first, `resnet50.IMAGENET1K_V2`."""
    from torchvision.models import get_model_weights

    model, _, version = name.partition(".")
    try:
        versions = get_model_weights(model)
        return str((versions[version] if version else next(iter(versions))).url)
    except (ValueError, KeyError) as error:
        raise InputError(
            f"torchvision has no weights called {name}. Try resnet50 or fasterrcnn_resnet50_fpn."
        ) from error


def _from_hub(source: str) -> Path:
    """`hf://OWNER/MODEL`, or `hf://OWNER/MODEL/FILE` for another file than model.safetensors."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    parts = source.removeprefix("hf://").split("/")
    model, name = "/".join(parts[:2]), "/".join(parts[2:]) or "model.safetensors"
    cached = try_to_load_from_cache(model, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(model, name))


def _from_url(url: str) -> Path:
    # Many models share a file name, so the folder is named after the whole URL.
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    path = folder / ("weights" + PurePosixPath(urlsplit(url).path).suffix)
    if not path.exists():
        # torch.hub's downloader would keep a file whose connection was cut.
        with urlopen(url, timeout=60) as response, whole(path) as partial, partial.open("wb") as file:
            with tqdm(desc="download", total=response.length, unit="B", unit_scale=True) as bar:
                while chunk := response.read(1 << 20):
                    bar.update(file.write(chunk))
            if response.length:
                raise OSError(f"the connection closed with {response.length:,} bytes still to come")
    return path
