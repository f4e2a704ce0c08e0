"""Checks of the images that an annotation file lists: that they exist and decode, their sizes, and EXIF rotation."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from rcnn_cli.config.schema import Config, Exif
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.checks.image_cache import Probe, probe_all
from rcnn_cli.data.dataset import THUMBNAIL, Array, Dataset, Images
from rcnn_cli.data.images.decode import MAX_PIXELS, is_quarter_turn
from rcnn_cli.data.sources.folder_layouts import Source
from rcnn_cli.data.sources.image_folders import find_images
from rcnn_cli.data.sources.locate import Role
from rcnn_cli.data.sources.parts import parse_part
from rcnn_cli.messages import InputError

_CHOOSE = (
    "The numbers cannot show how the boxes were drawn. Choose with --exif displayed (on the upright picture), "
    "--exif stored (on the pixels as stored) or --exif stretched (upright, then scaled to the stated size), "
    "and look at the pictures of `rcnn check`."
)


def image_paths(dataset: Dataset, source: Source) -> tuple[Path, list[bytes]]:
    """Return where the images were looked for, and the path of each, which is empty for a missing one."""
    whole, part = parse_part(source.annotations)
    if part:  # they were found with their label files
        return source.image_folder or (whole if whole.is_dir() else whole.parent), dataset.images.paths.tolist()
    return find_images(source, dataset.images.names.tolist())


def check_images(dataset: Dataset, source: Source, config: Config, role: Role, findings: Findings) -> Dataset:
    """Return `dataset` with its images' paths and sizes filled in, and without the images that cannot be used."""
    names, name = dataset.images.names, dataset.source
    if len(names) and (names == "").all():
        raise InputError(f"{name}: its images have no `file_name`, so their pictures cannot be found.")
    folder, found = image_paths(dataset, source)
    paths = np.array(found, bytes)
    missing = names[paths == b""]
    if not any(found):
        findings.group(
            "error", name, missing, "image", "missing", f"Looked in {folder}; name another folder with --images."
        )
    elif config.SKIP_MISSING_IMAGES:
        findings.group("warning", name, missing, "image", "missing", "Left out, with their annotations.")
    else:
        fix = f"Put them with the others in {folder}, or add SKIP_MISSING_IMAGES True to go on without them."
        findings.group("error", name, missing, "image", "missing", fix)
    dataset = replace(dataset, images=replace(dataset.images, paths=paths)).with_images(paths != b"")

    probes = probe_all(dataset.images.paths.tolist(), name)
    pairs = list(zip(dataset.images.names.tolist(), probes))
    huge = [file for file, probe in pairs if probe.is_too_large]
    findings.group("error", name, huge, "image", f"of over {MAX_PIXELS:,} pixels", "Cut them into tiles.")
    damaged = [f"{file}: {probe.fault}" for file, probe in pairs if probe.fault and not probe.is_too_large]
    if role == "TRAIN":
        findings.group("warning", name, damaged, "image", "damaged", "Left out of training.")
    else:
        findings.group("error", name, damaged, "image", "damaged", "A score needs every image: replace or unlist them.")
    deep = [file for file, probe in pairs if probe.is_deep]
    findings.group("note", name, deep, "image", "with 16-bit or deeper pixels", "PIXEL_RANGE is what becomes 0..255.")
    paged = [file for file, probe in pairs if probe.has_pages]
    fix = "Only the first is read. If others are labelled, save each page as a file."
    findings.group("warning", name, paged, "image", "with several pages or frames", fix)
    dark = [file for file, probe in pairs if probe.brightest < 20]
    fix = "If they were cut down from 16 bits, give the originals."
    findings.group("warning", name, dark, "image", "nearly black", fix)
    dataset = dataset.with_images(np.array([not probe.fault for probe in probes], bool))
    return _resolve_orientation(dataset, [probe for probe in probes if not probe.fault], config.EXIF, findings)


def with_images_at_hand(dataset: Dataset, source: Source, exif: Exif, decode: bool) -> Dataset:
    """Fill in the paths of the images that exist, and report nothing. For commands that can work without images.

    With `decode`, also compute the checksums and thumbnails that splitting needs, and drop damaged images as training
    does.
    """
    with suppress(InputError):
        paths = np.array(image_paths(dataset, source)[1], bytes)
        images = replace(dataset.images, paths=paths, upright=np.full(len(paths), exif != "stored"))
        dataset = replace(dataset, images=images)
        if decode and len(paths) and (paths != b"").all():
            probes = probe_all(paths.tolist(), dataset.source)
            dataset = dataset.with_images(np.array([not probe.fault for probe in probes]))
            dataset = replace(
                dataset,
                images=_with_checksums_and_thumbnails(dataset.images, [each for each in probes if not each.fault]),
            )
    return dataset


def _with_checksums_and_thumbnails(images: Images, probes: list[Probe]) -> Images:
    return replace(
        images,
        digests=np.array([probe.digest for probe in probes], np.uint64),
        contents=np.array([probe.content for probe in probes], np.uint64),
        thumbnails=np.frombuffer(b"".join(probe.thumbnail for probe in probes), np.uint8).reshape(-1, *THUMBNAIL),
    )


def _resolve_orientation(dataset: Dataset, probes: list[Probe], exif: Exif, findings: Findings) -> Dataset:
    """Decide whether to apply EXIF rotation, and how the annotation file's coordinates map to each image's pixels.

    Images of another size than the file states are reported and dropped.
    """
    images, name = dataset.images, dataset.source
    stored = np.array([probe.size for probe in probes], np.int64).reshape(-1, 2)
    turned = np.array([is_quarter_turn(probe.orientation) for probe in probes], bool) & (stored[:, 0] != stored[:, 1])
    sizes = np.where(turned[:, None] & (exif != "stored"), stored[:, ::-1], stored)
    stated = np.where(images.sizes.all(1, keepdims=True), images.sizes, sizes)
    as_read, as_stored = (stated == sizes).all(1), (stated == stored).all(1)
    in_doubt = as_stored & ~as_read
    wrong = ~as_stored & ~as_read

    mismatches = [
        "{} is {}x{}, not {}x{}".format(images.names[image], *sizes[image], *stated[image])
        for image in np.flatnonzero(wrong)
    ]
    fix = "Their boxes may not fit them. Use the pictures that were labelled, or correct the sizes and the boxes."
    findings.group("error", name, mismatches, "image", "of another size than stated", fix)
    dataset = replace(dataset, images=replace(images, sizes=sizes))
    fits_upright, fits_stored = _boxes_fit(dataset, sizes), _boxes_fit(dataset, stored)
    # Where the file states no size, the sign is that the boxes fit only the unrotated image.
    in_doubt |= turned & ~images.sizes.all(1) & fits_stored & ~fits_upright
    if exif == "auto" and in_doubt.any():
        proof = (turned & (images.sizes == sizes).all(1)) | (in_doubt & fits_upright & ~fits_stored)
        what = "turned by an EXIF tag, yet listed with a size or boxes that suit the pixels as stored"
        if proof.any() and not (in_doubt & fits_stored & ~fits_upright).any():
            findings.group(
                "note",
                name,
                images.names[in_doubt],
                "image",
                what,
                "The file shows that its boxes are on the upright pictures.",
            )
        else:
            findings.group("error", name, images.names[in_doubt], "image", what, _CHOOSE)
    images = replace(
        _with_checksums_and_thumbnails(dataset.images, probes),
        upright=np.full(len(images), exif != "stored"),
        box_scales=sizes / stated if exif == "stretched" else images.box_scales,
    )
    return replace(dataset, images=images).with_images(~wrong)


def _boxes_fit(dataset: Dataset, sizes: Array) -> Array:
    """Return, for each image, whether all of its boxes lie within `sizes` [I, 2], with a margin for labelling error."""
    objects = dataset.objects
    ends = objects.boxes_xywh[:, :2] + objects.boxes_xywh[:, 2:]
    overflows = (ends > sizes[objects.images] * 1.02 + 1).any(1)
    fit: Array = np.bincount(objects.images[overflows], minlength=len(sizes)) == 0
    return fit
