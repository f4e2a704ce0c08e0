"""Turning a path, a URL, or an `hf://` or `torchvision://` name into a local file."""

import hashlib
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from rcnn_cli.files.atomic import atomic_write
from rcnn_cli.files.paths import cache_folder, expand_home
from rcnn_cli.messages import InputError, first_line, log
from rcnn_cli.progress import Progress

# Detectron's files moved in January 2019, and configs from before then name a bucket that is gone.
_OLD_HOME = "https://s3-us-west-2.amazonaws.com/detectron/"
_NEW_HOME = "https://dl.fbaipublicfiles.com/detectron/"


def fetch(source: str) -> Path:
    """The file that `source` names, downloaded into a cache the first time if it is not local."""
    scheme, _, name = source.partition("://")
    if scheme == "torchvision":
        return fetch(_torchvision_url(name))
    if source.startswith(_OLD_HOME):
        return fetch(_NEW_HOME + source.removeprefix(_OLD_HOME))
    download = {"hf": _from_hub, "http": _from_url, "https": _from_url}.get(scheme) if name else None
    if download is None:
        return expand_home(source)
    try:
        return download(source)
    except Exception as error:  # the hub passes on the errors of its HTTP client, which share no base with OSError
        reason = first_line(error) or type(error).__name__
        page = f" (https://huggingface.co/{name})" if scheme == "hf" else ""
        raise InputError(
            f"Cannot download {source}{page}: {reason}\n"
            "Fetch the file some other way, and give its path in place of this address, as in TRAIN.WEIGHTS FILE."
        ) from error


def _torchvision_url(name: str) -> str:
    """Return the URL of torchvision's weights: `resnet50` for the first version, or as in `resnet50.IMAGENET1K_V2`."""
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
    """Fetch `hf://OWNER/MODEL/FILE` from the Hugging Face Hub. FILE defaults to model.safetensors."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    parts = source.removeprefix("hf://").split("/")
    model = "/".join(parts[:2])
    name = "/".join(parts[2:]) or "model.safetensors"
    cached = try_to_load_from_cache(model, name)
    if isinstance(cached, str):
        return Path(cached)
    log.info(f"Downloading {source}, which is done once.")
    return Path(hf_hub_download(model, name))


def _from_url(url: str) -> Path:
    # Many models share a file name, so the folder is named after the whole URL.
    folder = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    path = folder / ("weights" + PurePosixPath(urlsplit(url).path).suffix)
    if not path.exists():
        log.info(f"Downloading {url}, which is done once.")
        # torch.hub's downloader would keep a file whose connection was cut.
        with urlopen(url, timeout=60) as response, atomic_write(path) as partial, partial.open("wb") as file:
            with Progress("downloading", response.length, "byte") as progress:
                while chunk := response.read(1 << 20):
                    progress.advance(file.write(chunk))
            if response.length:
                raise OSError(f"the connection closed with {response.length:,} bytes still to come")
    return path
