"""What many tests need: the shared material, small data sets, and batches made by hand."""

import json
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import strategies as st
from PIL import Image

from rcnn_cli.config.keys import nest
from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.to_device import ToDevice
from rcnn_cli.data.loading.transforms import padded, resize_transform
from rcnn_cli.data.segmentation import MASK_SIDE
from rcnn_cli.ops.fast import stage_fused
from rcnn_cli.ops.kernels import Kernels

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
GOLDEN = SHARED / "reference" / "detectron"
CPU = torch.device("cpu")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the reference material is not here")

# Each kind of model, as overrides of the demo.
NO_PYRAMID = {
    "MODEL.CONV_BODY": "ResNet.add_ResNet18_conv4_body",
    "FPN.FPN_ON": False,
    "RPN.SIZES": (24, 48),
    "FAST_RCNN.ROI_BOX_HEAD": "ResNet.add_ResNet_roi_conv5_head",
    "FAST_RCNN.ROI_XFORM_SAMPLING_RATIO": 0,
}
MASKS = {"MODEL.MASK_ON": True}
KEYPOINTS = {"MODEL.KEYPOINTS_ON": True, "KRCNN.NUM_KEYPOINTS": 3, "KRCNN.NAMES": ("left", "centre", "right")}
KEYPOINTS |= {"KRCNN.FLIP_IDX": (2, 1, 0)}
RECIPE = {"TRAIN.JITTERED_BOXES": 16, "TRAIN.GIOU_WEIGHT": 3.0, "TRAIN.SCORE_BY_IOU": True}
FAMILY = {
    "faster": {},
    "recipe": RECIPE,
    "c4": NO_PYRAMID,
    "dilated": NO_PYRAMID
    | {
        "MODEL.CONV_BODY": "ResNet.add_ResNet18_conv5_body",
        "RESNETS.RES5_DILATION": 2,
        "FAST_RCNN.ROI_BOX_HEAD": "fast_rcnn_heads.add_roi_2mlp_head",
        "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
    },
    "rpn": {"MODEL.FASTER_RCNN": False, "MODEL.RPN_ONLY": True},
    "rpn_c4": NO_PYRAMID | {"MODEL.FASTER_RCNN": False, "MODEL.RPN_ONLY": True},
    "fast": {"MODEL.FASTER_RCNN": False},
    "fast_mask": MASKS | {"MODEL.FASTER_RCNN": False},
    "mask": MASKS,
    "mask_c4": NO_PYRAMID | MASKS | {"MRCNN.ROI_MASK_HEAD": "mask_rcnn_heads.mask_rcnn_fcn_head_v0upshare"},
    "keypoint": KEYPOINTS,
    "retinanet": {
        "MODEL.FASTER_RCNN": False,
        "RETINANET.RETINANET_ON": True,
        "RETINANET.ANCHOR_SCALE": 2.5,
        "RETINANET.NUM_CONVS": 1,
        "FPN.RPN_MIN_LEVEL": 3,
        "FPN.RPN_MAX_LEVEL": 7,
        "FPN.EXTRA_CONV_LEVELS": True,
    },
}


def slow_but(quick, cases):
    """`cases` as parameters, of which only those in `quick` run without `-m slow`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def words(settings):
    return [f"{name}={value}" for name, value in settings.items()]


def demo_config(*layers):
    return build(*read_layers("demo"), {"MODEL.NUM_CLASSES": 4, "TRAIN.IMS_PER_BATCH": 2}, *layers)


def random_boxes(rng, count, width=100, height=100):
    low = rng.uniform(0, 0.7, (count, 2))
    return (np.hstack([low, low + rng.uniform(0.08, 0.3, (count, 2))]) * [width, height, width, height]).astype("f")


def random_example(config, seed, size=(100, 80), objects=3):
    rng = np.random.default_rng(seed)
    to = resize_transform(np.array(size), config.TRAIN.SCALES[0], config.TRAIN.MAX_SIZE, config.conventions.resize)
    boxes = random_boxes(rng, objects, *size)
    example = Example(rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8), False, to, seed)
    example = example._replace(gt_boxes=boxes, gt_labels=rng.integers(1, config.MODEL.NUM_CLASSES, objects))
    if config.MODEL.MASK_ON:
        masks = (rng.random((objects, 4, 4)) < 0.6).repeat(MASK_SIDE // 4, 1).repeat(MASK_SIDE // 4, 2)
        example = example._replace(gt_masks=masks * np.uint8(255), gt_extents=boxes)
    if config.MODEL.KEYPOINTS_ON:
        shares = rng.random((objects, config.KRCNN.NUM_KEYPOINTS, 2))
        points = boxes[:, None, :2] + shares * (boxes[:, 2:] - boxes[:, :2])[:, None]
        example = example._replace(gt_keypoints=np.dstack([points, shares[..., 0] > 0.2]).astype("f"))
    return example._replace(proposals=random_boxes(rng, 40, *size)) if config.stored_proposals else example


def batch_of(config, examples, canvas=None, dtype=torch.float32, device=CPU):
    canvas = canvas or padded(np.max([example.transform.size for example in examples], 0), config.pad_multiple).tolist()
    return ToDevice(config, device, dtype)(collate(examples, tuple(canvas)))


def random_batch(config, images=2, **options):
    return batch_of(config, [random_example(config, seed) for seed in range(images)], **options)


def with_gradients(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, output.detach().cos())]


def stage_both_ways(blocks, x, steps, input_learns=True):
    """A ResNet stage's output and gradients, as one kernel made of `steps` and as its own blocks."""
    for name, buffer in blocks.named_buffers():
        buffer.uniform_(*(0.5, 1.5) if name.endswith("scale") else (-0.3, 0.3))
    leaves = [tensor for tensor in (x.requires_grad_(input_learns), *blocks.parameters()) if tensor.requires_grad]
    for kernel in (partial(stage_fused.stage, steps), None):
        blocks.kernels = Kernels(stage=kernel)
        output = blocks(x)
        yield [output, *torch.autograd.grad(output, leaves, output.detach().cos())]


def write_coco(folder, coco, name="annotations.json", pictures=None):
    """With a picture of noise for each image that is not among `pictures`."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for place, image in enumerate(coco["images"]):
        image["file_name"] = str(Path(image["file_name"]).with_suffix(".png"))
        noise = np.random.default_rng([place, *name.encode()]).integers(256, size=(2, 2, 3), dtype=np.uint8)
        picture = Image.fromarray(noise).resize((image["width"], image["height"]), Image.Resampling.NEAREST)
        if pictures and image["id"] in pictures:
            picture = Image.fromarray(pictures[image["id"]])
        picture.save(folder / "images" / image["file_name"], compress_level=1)
    (folder / name).write_text(json.dumps(coco))
    return folder / name


def small_coco(boxes_by_image, size=(100, 80), prefix="p", names=("cat", "dog")):
    images = [
        {"id": id, "file_name": f"{prefix}{id}.png", "width": size[0], "height": size[1]}
        for id in range(1, len(boxes_by_image) + 1)
    ]
    boxes = [(id, box) for id, some in enumerate(boxes_by_image, 1) for box in some]
    annotations = [
        {"id": number, "image_id": id, "category_id": 1 + number % len(names), "bbox": [float(side) for side in box]}
        for number, (id, box) in enumerate(boxes, 1)
    ]
    categories = [{"id": id, "name": name} for id, name in enumerate(names, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def golden_names(folder, pattern="*"):
    return sorted(f"{folder}/{path.stem}" for path in (GOLDEN / folder).glob(f"{pattern}.npz"))


class Golden:
    def __init__(self, name):
        self.arrays = np.load(GOLDEN / f"{name}.npz", allow_pickle=False)
        self.settings = json.loads(str(self["cfg"]))

    def __getitem__(self, name):
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays

    def tensor(self, name):
        return torch.from_numpy(self[name])

    def boxes(self, name, columns=slice(0, 4)):
        """Detectron's inclusive corners as half-open ones."""
        return self.tensor(name)[..., columns].float() + torch.tensor([0, 0, 1, 1])

    def config(self, *layers):
        return build(self.settings, *layers)

    def arguments(self, folder):
        """`--cfg` and `--data` for this case, with its proposals if it has any."""

        settings, options = dict(self.settings), []
        if "coco" in self:
            coco = json.loads(str(self["coco"]))
            ids = [image["id"] for image in coco["images"]]
            pictures = {id: self[f"image_{id}"][..., ::-1] for id in ids if f"image_{id}" in self}
            options = ["--data", write_coco(folder, coco, pictures=pictures)]
            if f"proposals_{ids[0]}" in self:
                stored = {"ids": ids, "boxes": [self[f"proposals_{id}"] for id in ids]}
                (folder / "proposals.pkl").write_bytes(pickle.dumps(stored, 2))
                settings["TRAIN.PROPOSAL_FILES"] = [str(folder / "proposals.pkl")]
        (folder / "case.yaml").write_text(yaml.safe_dump(nest(settings)))
        return ["--cfg", folder / "case.yaml", *options]


def start(*arguments, **options):
    """The program in a process of its own."""
    command = [sys.executable, "-m", "rcnn_cli", *map(str, arguments)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options)


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


seeds = st.integers(0, 10_000)


def boxes_of(*shape):
    corners = torch.rand(*shape, 2) * 50
    return torch.cat([corners, corners + 1 + torch.rand(*shape, 2) * 30], -1)
