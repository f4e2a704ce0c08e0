"""Time a training step and inference, in rcnn and in torchvision, with the same weights, pictures and boxes.

The pictures are already on the device, and each contender has a process of its own. "stock" is torchvision as it comes.
"tuned" adds channels last, fused SGD and the chosen precision, and on a GPU cudnn.benchmark and a compiled backbone.
"""

import argparse
import platform
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmark_files import alone
from torchvision.models import detection, resnet50
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from rcnn_cli.commands.output import print_table
from rcnn_cli.config.merge import Request
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.examples import Example
from rcnn_cli.data.loading.transforms import padded, resize_transform
from rcnn_cli.data.segmentation import MASK_SIDE
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.runtime.device import DTYPES, Hardware, start_runtime, usual_precision
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.find_device import choose_device
from rcnn_cli.training.step import Step
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights

OBJECTS, CLASSES, RATE = 7, 81, 1e-7  # COCO's mean and its classes; a rate that leaves the weights as they are


def their_model(kind, size):
    """Random weights, with the class layer made confident enough that NMS has work to do."""
    torch.manual_seed(0)
    body = resnet50(norm_layer=FrozenBatchNorm2d)
    for name, buffer in body.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.3)
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)} if kind == "retinanet" else {}
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 3, **levels)
    origin = {"faster": detection.FasterRCNN, "mask": detection.MaskRCNN, "retinanet": detection.RetinaNet}[kind]
    model = origin(
        backbone, CLASSES, min_size=min(size), max_size=max(size), **({"detections_per_img": 100} if levels else {})
    )
    scores = model.head.classification_head.cls_logits if levels else model.roi_heads.box_predictor.cls_score
    with torch.no_grad():
        scores.weight *= 30
        scores.bias += 1.5 if levels else 0
    return model


def examples_of(size, count, objects=OBJECTS):
    rng, to = np.random.default_rng(0), resize_transform(np.array(size), min(size), max(size), "floored")
    for seed in range(count):
        low = rng.uniform(0, 0.6, (objects, 2))
        boxes = (np.hstack([low, low + rng.uniform(0.05, 0.4, (objects, 2))]) * np.tile(size, 2)).astype("f")
        pixels, labels = (
            rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8),
            rng.integers(1, CLASSES - 1, objects),
        )
        masks = np.full((objects, MASK_SIDE, MASK_SIDE), 255, np.uint8)
        yield Example(pixels, True, to, seed, gt_boxes=boxes, gt_labels=labels, gt_masks=masks, gt_extents=boxes)


def rcnn_model(options, examples, runtime):
    """Their model as ours, and the examples as its batch."""
    group = min(2, len(examples))
    settings = {"TRAIN.IMS_PER_BATCH": group, "NUM_GPUS": len(examples) // group, "SOLVER.BASE_LR": RATE}
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(their_model(options.model, options.size).state_dict(), Path(scratch, "model.pth"))
        model = loaded_model(read_weights(f"{scratch}/model.pth"), Request((), settings))
    host_batch = collate(examples, tuple(padded(np.array(options.size), 32).tolist()))
    return model, runtime.to_device(model.config)(host_batch)


def ours(options, work, examples):
    runtime = start_runtime(Hardware(options.device, options.precision))
    model, batch = rcnn_model(options, examples, runtime)
    if work == "train":
        step = Step(model, runtime, ProcessGroup())
        return lambda: step(batch, 0) and None
    inference = InferenceRunner(model, runtime)
    detect = inference.detect

    def infer():
        with runtime.active(), torch.no_grad():
            return detect(batch).valid.sum()

    return infer


def peer(options, work, tuned):
    """torchvision's step or inference, as a function of pictures and targets that are on the device."""
    device, model = torch.device(options.device), their_model(options.model, options.size)
    model.to(device, memory_format=torch.channels_last if tuned else torch.preserve_format).train(work != "infer")
    mixed = torch.autocast(device.type, DTYPES[options.precision], enabled=tuned and options.precision != "fp32")
    torch.backends.cudnn.benchmark = tuned
    if tuned:
        model.backbone.register_forward_pre_hook(
            lambda _, given: given[0].contiguous(memory_format=torch.channels_last)
        )
    if tuned and options.compile:
        model.backbone.compile()
    solver = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], RATE, 0.9, fused=tuned)

    def gradient(pictures, targets):
        with mixed:
            loss = sum(model(pictures, targets).values())
        solver.zero_grad()
        loss.backward()

    def train(pictures, targets):
        gradient(pictures, targets)
        solver.step()

    def infer(pictures, _):
        with torch.no_grad(), mixed:
            return sum(len(found["boxes"]) for found in model(pictures))

    return {"gradient": gradient, "train": train, "infer": infer}[work]


def theirs(options, work, examples, tuned):
    device = options.device
    pictures = [torch.from_numpy(example.pixels).to(device).permute(2, 0, 1).contiguous() / 255 for example in examples]
    targets = [
        {name: torch.from_numpy(getattr(each, f"gt_{name}")).to(device) for name in ("boxes", "labels")}
        for each in examples
    ]
    for target in targets if options.model == "mask" else ():
        target["masks"] = torch.ones(OBJECTS, *options.size[::-1], dtype=torch.uint8, device=device)
    return partial(peer(options, work, tuned), pictures, targets)


def measure(options, contender, work, batch):
    """Images a second, the seconds that set-up and warm-up took, peak GPU memory, and detections an image."""
    started, examples, on_gpu = time.perf_counter(), list(examples_of(options.size, batch)), options.device != "cpu"
    run = (
        ours(options, work, examples) if contender == "rcnn" else theirs(options, work, examples, contender == "tuned")
    )

    def timed(count):
        start = time.perf_counter()
        outputs = [run() for _ in range(count)]
        if on_gpu:
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / count, outputs[-1]

    _, found = timed(4 if on_gpu else 2)
    warm_up = time.perf_counter() - started
    seconds = statistics.median(timed(5 if on_gpu else 1)[0] for _ in range(3))
    memory = torch.cuda.max_memory_allocated() / 2**30 if options.device.startswith("cuda") else None
    return batch / seconds, warm_up, memory, None if found is None else int(found) / batch


def profile(options, batch):
    """Where the time of our training step goes, by operator."""
    run = ours(options, "train", list(examples_of(options.size, batch)))
    for _ in range(3):
        run()
    with torch.profiler.profile() as profiler:
        run()
    clock = "self_cpu_time_total" if options.device == "cpu" else "self_device_time_total"
    times = Counter({event.key[:70]: getattr(event, clock) for event in profiler.key_averages()})
    print_table(
        ["operator", "share"], [[name, f"{spent / times.total():.0%}"] for name, spent in times.most_common(12)]
    )


def parsed(parser, **defaults):
    """With the options that every comparison of models takes. It prints them, and the hardware."""
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=list(DTYPES), help="of rcnn and the tuned peer; as `rcnn` chooses")
    parser.add_argument("--size", type=int, nargs=2, help="width and height; 1333 800 on a GPU, 640 480 on a CPU")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="the tuned backbone; on by default on a GPU"
    )
    parser.set_defaults(**defaults)
    options = parser.parse_args()
    device = choose_device(options.device)
    on_gpu, options.device = device.type != "cpu", str(device)
    options.size = options.size or ([1333, 800] if on_gpu else [640, 480])
    options.precision = options.precision or usual_precision(device)
    options.compile = on_gpu if options.compile is None else options.compile
    hardware = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(
        f"{options.model} R-50-FPN at {options.size} in {options.precision}; {hardware}; torch {torch.__version__}; "
        f"compiled peer: {options.compile}"
    )
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["faster", "mask", "retinanet"], default="faster")
    parser.add_argument("--peers", nargs="+", choices=["stock", "tuned"], default=["stock", "tuned"])
    parser.add_argument("--profile", action="store_true", help="list where our training step's time goes, and end")
    options = parsed(parser)
    on_gpu = options.device != "cpu"
    if options.profile:
        profile(options, 16 if on_gpu else 2)
        return
    summary = []
    for work, batch in (
        [("train", 16), ("train", 2), ("infer", 16), ("infer", 1)] if on_gpu else [("train", 2), ("infer", 1)]
    ):
        results = {name: alone(measure, options, name, work, batch) for name in ["rcnn", *options.peers]}
        rows = [
            [
                name,
                *("-" if figure is None else f"{figure:.2f}" for figure in figures),
                f"{results['rcnn'][0] / figures[0]:.2f}x",
            ]
            for name, figures in results.items()
        ]
        print_table([f"{work}, batch {batch}", "images/s", "warm-up s", "GiB", "detections", "rcnn is"], rows)
        speed, best = results["rcnn"][0], max(results[name][0] for name in options.peers)
        summary.append(f"{work} {batch}: {speed:.1f}/s, {speed / best:.2f}x")
    print("; ".join(summary))


if __name__ == "__main__":
    main()
