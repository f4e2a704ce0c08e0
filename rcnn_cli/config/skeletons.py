"""What is known of a set of keypoints: COCO's person, and which point each one becomes in a mirror."""

import re
from collections.abc import Iterator, Sequence

from rcnn_cli.messages import InputError

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_NAMES = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right")))
COCO_SKELETON = (
    *((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (6, 8), (7, 9), (8, 10)),
    *((5, 11), (6, 12), (11, 12), (11, 13), (12, 14), (13, 15), (14, 16)),
)
_COCO_SIGMAS = (0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in "lr"))
USUAL_SIGMA = 0.067  # the mean of COCO's
_MIDLINE = {
    *("head", "tail", "nose", "snout", "beak", "mouth", "chin", "neck", "back", "front", "rear", "spine", "belly"),
    *("thorax", "abdomen", "body", "pelvis", "top", "bottom", "tip", "base", "root", "centre", "center", "middle"),
}


def oks_sigmas(given: Sequence[float], names: Sequence[str]) -> tuple[float, ...]:
    """How far each point may be off, in units of its object's size: as `given`, or else COCO's for COCO's points."""
    if len(given) not in (0, 1, len(names)):
        raise InputError(f"KRCNN.OKS_SIGMAS needs one number for all keypoints, or one for each of the {len(names)}.")
    if given:
        return tuple(given) * (len(names) if len(given) == 1 else 1)
    is_unnamed = [*names] == [str(place) for place in range(17)]  # as in Ultralytics' copy of COCO
    if is_unnamed or sorted(names) == sorted(COCO_NAMES):
        return _COCO_SIGMAS if is_unnamed else tuple(_COCO_SIGMAS[COCO_NAMES.index(name)] for name in names)
    return (USUAL_SIGMA,) * len(names)


def is_mirroring(flip_idx: Sequence[int], count: int) -> bool:
    """Return True if `flip_idx` gives each of `count` points a twin, whose twin it is in turn."""
    return sorted(flip_idx) == list(range(count)) and all(flip_idx[twin] == at for at, twin in enumerate(flip_idx))


def mirror_twins(names: Sequence[str]) -> tuple[int, ...]:
    """Return the place of each point's twin, going by their names. Return nothing if those leave it in doubt.

    Where some names come in pairs, one with no side lies on the midline. Where none do, it has to say that it does,
    since `p1` and `p2`, or `links` and `rechts`, may well be two sides.
    """
    plain = [" ".join(_words(name)) for name in names]
    twins = [next((plain.index(it) for it in _other_sides(name) if it in plain), at) for at, name in enumerate(plain)]
    alone = [name.split() for at, name in enumerate(plain) if twins[at] == at]
    if len(alone) == len(names):
        is_known = all(words and _MIDLINE.issuperset(words) for words in alone)
    else:
        is_known = not any(word in ("l", "r") or "left" in word or "right" in word for each in alone for word in each)
    return tuple(twins) if is_known and is_mirroring(twins, len(names)) else ()


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def _other_sides(name: str) -> Iterator[str]:
    """Yield `name` as its twin might be spelt: `left eye`, `eye l`, `leye`, and `tl` for top left."""
    other = {"left": "right", "right": "left", "l": "r", "r": "l"}
    for pattern in ("left|right", r"\b[lr]\b", "^[lr]", "[lr]$"):
        if (changed := re.sub(pattern, lambda side: other[side[0]], name)) != name:
            yield changed
