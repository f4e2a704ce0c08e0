"""Time a training step and inference, in rcnn and in torchvision, with the same weights, pictures and boxes.

The pictures are already on the device, and each contender has a process of its own. On a CPU they take turns, so that a
machine whose speed drifts treats them alike. The peers are:

  stock     torchvision as it comes
  tuned     with channels last, fused SGD and the chosen precision, and on a GPU cudnn.benchmark
  compiled  that, with its backbone and heads under torch.compile, and for inference their weights frozen
  onnx      for inference on a CPU, its own ONNX export in ONNX Runtime
"""

import argparse
import io
import multiprocessing
import platform
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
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


def peer(options, work, kind):
    """torchvision's step or inference, as a function of pictures and targets that are on the device."""
    device, model, tuned = torch.device(options.device), their_model(options.model, options.size), kind != "stock"
    model.to(device, memory_format=torch.channels_last if tuned else torch.preserve_format).train(work != "infer")
    mixed = torch.autocast(device.type, DTYPES[options.precision], enabled=tuned and options.precision != "fp32")
    torch.backends.cudnn.benchmark = tuned
    if tuned:
        model.backbone.register_forward_pre_hook(
            lambda _, given: given[0].contiguous(memory_format=torch.channels_last)
        )
    if kind == "compiled":
        torch._inductor.config.freezing = work == "infer"
        heads = [model.head] if options.model == "retinanet" else [model.rpn.head, model.roi_heads.box_head]
        for part in (model.backbone, *heads):
            part.compile()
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


def in_onnx_runtime(options, picture):
    import onnxruntime

    graph, settings = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(their_model(options.model, options.size).eval(), ([picture],), graph, dynamo=False)
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), settings)
    return lambda: len(session.run(None, {session.get_inputs()[0].name: picture.numpy()})[0])


def theirs(options, work, examples, kind):
    device = options.device
    pictures = [torch.from_numpy(example.pixels).to(device).permute(2, 0, 1).contiguous() / 255 for example in examples]
    if kind == "onnx":
        return in_onnx_runtime(options, *pictures)
    targets = [
        {name: torch.from_numpy(getattr(each, f"gt_{name}")).to(device) for name in ("boxes", "labels")}
        for each in examples
    ]
    for target in targets if options.model == "mask" else ():
        target["masks"] = torch.ones(OBJECTS, *options.size[::-1], dtype=torch.uint8, device=device)
    return partial(peer(options, work, kind), pictures, targets)


class Contender:
    """Lives in a process of its own, whose methods `race` calls."""

    run = None

    @classmethod
    def prepare(cls, options, name, work, batch):
        """Return the seconds that set-up and warm-up took, peak GPU memory, and detections an image."""
        started, examples = time.perf_counter(), list(examples_of(options.size, batch))
        cls.run = ours(options, work, examples) if name == "rcnn" else theirs(options, work, examples, name)
        found = [cls.run() for _ in range(2 if options.device == "cpu" else 4)][-1]
        memory = torch.cuda.max_memory_allocated() / 2**30 if options.device.startswith("cuda") else None
        return time.perf_counter() - started, memory, None if found is None else int(found) / batch

    @classmethod
    def seconds(cls, on_gpu):
        count, wait = (5, torch.accelerator.synchronize) if on_gpu else (1, lambda: None)
        wait()
        start = time.perf_counter()
        for _ in range(count):
            cls.run()
        wait()
        return (time.perf_counter() - start) / count


def race(options, names, work, batch):
    """For each of `names`, its images a second in every round, and what `Contender.prepare` returns."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        facts = {
            name: pool.submit(Contender.prepare, options, name, work, batch).result() for name, pool in pools.items()
        }
        rates = {name: [] for name in names}
        for _ in range(options.rounds):
            for name, pool in pools.items():
                rates[name].append(batch / pool.submit(Contender.seconds, options.device != "cpu").result())
    return {name: (np.array(rates[name]), facts[name]) for name in names}


def with_spread(values):
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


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
    parser.set_defaults(**defaults)
    options = parser.parse_args()
    device = choose_device(options.device)
    on_gpu, options.device = device.type != "cpu", str(device)
    options.size = options.size or ([1333, 800] if on_gpu else [640, 480])
    options.precision = options.precision or usual_precision(device)
    hardware = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"{options.model} R-50-FPN at {options.size} in {options.precision}; {hardware}; torch {torch.__version__}")
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["faster", "mask", "retinanet"], default="faster")
    parser.add_argument("--peers", nargs="+", choices=["stock", "tuned", "compiled", "onnx"], help="all but stock")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each; the median and range are shown")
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
        peers = options.peers or ["tuned", "compiled", "onnx"]
        can_export = work == "infer" and not on_gpu and options.precision == "fp32"
        names, results = ["rcnn", *(name for name in peers if name != "onnx" or can_export)], {}
        for together in [[name] for name in names] if on_gpu else [names]:  # a card may not hold them all
            results |= race(options, together, work, batch)
        our_rates = results["rcnn"][0]
        rows = [
            [
                name,
                with_spread(rates),
                with_spread(our_rates / rates),
                *("-" if x is None else f"{x:.1f}" for x in facts),
            ]
            for name, (rates, facts) in results.items()
        ]
        print_table([f"{work}, batch {batch}", "images/s", "rcnn is", "warm-up s", "GiB", "detections"], rows)
        ratio = min(np.median(our_rates / results[name][0]) for name in names[1:])
        summary.append(f"{work} {batch}: {np.median(our_rates):.1f}/s, {ratio:.2f}x")
    print("; ".join(summary))


if __name__ == "__main__":
    main()
