"""Paths as users type them."""

import os
from pathlib import Path


def expand_home(given: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`. A file that is really named so, such as `~draft.jpg`, keeps its name."""
    path = Path(given)
    if path.parts and path.parts[0] != "~" and os.path.lexists(path.parts[0]):
        return path
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises if there is no such user)
