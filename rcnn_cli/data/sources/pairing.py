"""Finding the picture that each label file is for, where the format has no rule for it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import takewhile

from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.file_names import path_parts
from rcnn_cli.data.sources import file_tree as tree

# Folders of label maps and previews, whose files are named as the pictures are.
_DERIVED = re.compile(r"Segmentation(Class|Object)\w*|\w*Visualization|masks?", re.IGNORECASE)
Closeness = tuple[int, ...]


def pair_up(
    root: str, labels: Mapping[str, str], pictures: Sequence[str], source: str, findings: Findings
) -> dict[str, str]:
    """Map label files to their pictures. `labels` gives the picture's name as each file states it, or empty text.

    A picture that is named as the label file comes before the stated one, since files get renamed and their contents
    do not. Of several, the one that the stated path leads to is taken, as in LabelMe, or else the nearest in the tree.
    """
    named = defaultdict(list)
    for picture in pictures:
        named[_key(picture)].append(picture)
    by_path = {_plain(picture): picture for picture in pictures}
    nearness = cache(partial(_nearness, root))
    claims: dict[str, tuple[Closeness, str]] = {}
    unclear, contradicted = [], []
    for label, stated in labels.items():
        name = "".join(path_parts(stated)[-1:]) if stated else ""
        meant = by_path.get(_plain(os.path.join(tree.folder_part(label), stated.replace("\\", "/"))))  # noqa: PTH118
        ranked = sorted(
            ((is_namesake, picture == meant, *near, tree.name_part(picture) == name), picture)
            for is_namesake, key in ((True, _key(label)), (False, _key(name)))
            for picture in named.get(key, ())
            if (near := nearness(tree.folder_part(label), tree.folder_part(picture))) or picture == meant
        )
        if not ranked:
            continue
        claims[label] = ranked[-1]
        if len(ranked) > 1 and ranked[-2][0] == ranked[-1][0]:
            unclear.append(" or ".join(tree.name_under(root, picture) for _, picture in ranked[-2:]))
        elif name and _key(name) != _key(ranked[-1][1]) and _key(name) in named:
            contradicted.append(f"{tree.name_under(root, label)} names {name}")
    fix = "Name the right folder with --images, or remove the other picture."
    findings.group("error", source, unclear, "label file", "that could be for either of two pictures", fix)
    fix = "The picture with the file's own name is used."
    findings.group("warning", source, contradicted, "label file", "naming another picture", fix)
    # Folders often number their pictures alike, and a label file whose own is missing must not take another's.
    best = {picture: closeness for closeness, picture in sorted(claims.values())}
    return {label: picture for label, (closeness, picture) in claims.items() if closeness[:-1] == best[picture][:-1]}


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", tree.stem_part(path))


def _nearness(root: str, of_label: str, of_picture: str) -> Closeness:
    """Rank a folder of pictures for a folder of labels. The result is empty if it cannot hold their pictures."""
    ours, theirs = path_parts(of_label), path_parts(of_picture)
    splits = {tree.split_of_folder(root, folder) for folder in (of_label, of_picture)} - {None}
    leading = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs))))
    if len(splits) > 1 or any(map(_DERIVED.fullmatch, theirs[leading : leading + 1])):
        return ()
    is_for_images = not set(tree.IMAGE_FOLDERS).isdisjoint(theirs[leading:])
    return ours == theirs, leading, len(set(ours[leading:]) & set(theirs[leading:])), is_for_images
