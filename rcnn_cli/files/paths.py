"""Paths as users type them, and the cache's folder."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def expand_home(given: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`. A file that is really named so, such as `~draft.jpg`, keeps its name."""
    path = Path(given)
    if path.parts and path.parts[0] != "~" and os.path.lexists(path.parts[0]):
        return path
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises if there is no such user)


def cache_folder() -> Path:
    """Return the folder for downloads and cached check results. Everything in it can be made again."""
    return Path(os.environ.get("RCNN_CACHE") or user_cache_path("rcnn"))
