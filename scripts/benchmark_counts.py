"""Count what rcnn asks of a GPU: launches, bytes, waits, graphs and memory. It runs on the tests' stand-in for CUDA.

Bytes are those of the tensors that each operator reads and writes. A look-up counts only what it gives out. A Triton
kernel counts each tensor whole, though RoIAlign reads only parts of the maps, so that column is an upper bound.
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from benchmark import examples_of, rcnn_model, their_model, theirs
from generated_data import write_photographs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rcnn_cli import load
from rcnn_cli.commands.main import main as rcnn
from rcnn_cli.commands.output import print_table
from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.loading.collate import collate
from rcnn_cli.data.loading.transforms import resize_transform
from rcnn_cli.model.build import build_detector
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.nms import nms
from rcnn_cli.runtime.device import Hardware, Runtime, start_runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.step import Step
from tests import stand_in

_SIZED_BY_DATA = re.compile("_local_scalar_dense|nonzero|nms|unique|equal")
_LOOKS_UP = re.compile("index|gather|embedding|new_|zeros_like|full_like")


def _tensors(*things):
    return [each for each in tree_leaves(things) if isinstance(each, torch.Tensor)]


def _size(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # one that is broadcast is read once


class Counts(TorchDispatchMode):
    """Bytes by kind of operator, and the operators that make the host wait."""

    def __init__(self):
        super().__init__()
        self.bytes, self.waits, self.last_kernel, self.touched = Counter(), 0, None, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            touched = _tensors(result) if _LOOKS_UP.match(name) else _tensors(args, result)
            self.bytes["products" if re.search("conv|mm", name) else "other"] += sum(map(_size, touched))
        is_masked = name.startswith("index") and any(each.dtype == torch.bool for each in _tensors(args[1:2]))
        self.waits += is_masked or bool(_SIZED_BY_DATA.search(name))
        return result

    def add_kernel(self, kernel, arguments):
        """Launches in a row, one for each level, share their tensors."""
        if kernel is not self.last_kernel:
            self.last_kernel, self.touched = kernel, set()
        is_product = "product" in kernel.__name__
        new = [each for each in _tensors(arguments) if is_product or each.data_ptr() not in self.touched]
        self.touched |= {each.data_ptr() for each in new}
        self.bytes["products" if is_product else "triton"] += sum(map(_size, new))


def traffic(work):
    from triton import JITFunction

    counts, launch = Counts(), JITFunction.run

    def counted_launch(kernel, *arguments, **options):
        counts.add_kernel(kernel, arguments)
        return launch(kernel, *arguments, **options)

    with mock.patch.object(JITFunction, "run", counted_launch), counts:
        work()
    return [f"{counts.bytes[kind] / 1e9:.1f}" for kind in ("other", "triton", "products")]


def count_step(name, objects):
    """On 640x384 pictures that are enlarged to 1333x800, or on a recipe's crops. Feeding counts only as launches."""
    config, runtime = build(*read_layers(name), {"MODEL.NUM_CLASSES": 81}), start_runtime(Hardware("cuda"))
    if crop := config.FIT.CROP:
        host_batch = collate(list(examples_of((crop, crop), config.batch_size, int(objects))), (crop, crop))
    else:
        to = resize_transform(np.array([640, 384]), 800, 1333, config.conventions.resize)
        examples = examples_of((640, 384), config.batch_size, int(objects))
        host_batch = collate([each._replace(is_resized=False, transform=to) for each in examples], (1344, 800))
    to_device, step = runtime.to_device(config), Step(build_detector(config, initialise=False), runtime, ProcessGroup())
    start = stand_in.counts()
    step(to_device(host_batch), 0)
    captured = stand_in.counts()
    step.outcome(step(to_device(host_batch), 1))
    replayed = stand_in.counts() - captured
    step.forward_and_backward, batch = step._forward_backward, to_device(host_batch)
    inside = (captured - start)["captured"] - 1  # the pool's own graph has one kernel
    return [inside, replayed["launches"], replayed["waits"], *traffic(lambda: step(batch, 2)), step.buffer.nbytes >> 20]


def count_training(data, weights, scratch):
    replays, call = [], Step.__call__

    def counted_call(*arguments):
        before = stand_in.counts()["replays"]
        later = call(*arguments)
        replays.append(stand_in.counts()["replays"] > before)
        return later

    sys.argv[1:] = ["train", "--data", data, "-o", f"{scratch}/run", "SOLVER.MAX_ITER=60", f"TRAIN.WEIGHTS={weights}"]
    with mock.patch.object(Step, "__call__", counted_call), contextlib.redirect_stdout(io.StringIO()):
        try:
            rcnn()
        except SystemExit as ending:
            if ending.code:
                raise
    live, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    return [f"{sum(replays)} of {len(replays)}", f"{live:.2f}", f"{reserved:.2f}", f"{reserved / live:.2f}"]


def count_prediction(folder, weights):
    paths, detector = sorted(Path(folder).glob("*.jpg"))[:200], load(weights, "cuda")
    detect, replayed = detector._runner.detect, []

    def counted_detect(batch):
        before = stand_in.counts()["replays"]
        found = detect(batch)
        replayed.extend([stand_in.counts()["replays"] > before] * len(batch.pixels))
        return found

    detector._runner.detect = counted_detect
    detector.predict(paths)
    return [f"{sum(replayed)} of {len(replayed)}", stand_in.counts()["plan_searches"]]


def plain_waits():
    """These depend on the values, so both models really run, on the CPU."""
    options = argparse.Namespace(model="faster", size=[640, 480], device="cpu", precision="fp32")
    examples = list(examples_of(options.size, 2))
    model, batch = rcnn_model(options, examples, Runtime(torch.device("cpu")))
    model.with_kernels(
        Kernels(nms=nms._init_fn)
    )  # the function inside the custom operator, whose own operators then show
    for name, work in (
        ("rcnn --plain", lambda: sum(model.losses(batch).values()).backward()),
        ("torchvision", theirs(options, "gradient", examples, "stock")),
    ):
        with Counts() as counts:
            work()
        yield [name, counts.waits]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "waits", "training", "predict"], help="%(default)s")
    parser.add_argument("--data", help="the data set to train on; or it generates one")
    parser.add_argument("--photographs", help="a folder of JPEG files to detect in; or it generates some")
    options = parser.parse_args()
    if reason := stand_in.why_not():
        sys.exit(f"Nothing is counted: {reason}.")
    with tempfile.TemporaryDirectory() as name:
        report(options, Path(name))


def report(options, scratch):
    def on(machine, count, *arguments):
        command = [sys.executable, __file__, count.__name__, *map(str, arguments)]
        ran = subprocess.run(
            command, env=stand_in.environment(stand_in.MACHINES[machine], scratch), capture_output=True, text=True
        )
        return json.loads(ran.stdout) if ran.returncode == 0 else sys.exit(ran.stderr)

    def generated():
        return write_photographs(scratch / "data", 200, np.random.default_rng(0))

    if "step" in options.parts:
        steps = [("h100", "e2e_faster_rcnn_R-50-FPN_1x", 7), ("h100", "e2e_mask_rcnn_R-50-FPN_1x", 7)]
        steps += [("h100", "retinanet_R-50-FPN_1x", 7), ("h100", "finetune_resnet", 40), ("t4", "finetune_resnet", 40)]
        steps += [("h100", "finetune", 40), ("h100", "finetune_fast", 40)]
        print_table(
            ["a training step", "in graph", "outside", "waits", "GB other", "Triton", "products", "MiB all-reduced"],
            [[f"{name}, {machine}", *on(machine, count_step, name, objects)] for machine, name, objects in steps],
        )
    if "waits" in options.parts:
        print_table(["forward and backward, batch 2", "waits"], list(plain_waits()))
    if "training" in options.parts:
        torch.save(timm.create_model("convnext_tiny.fb_in22k").state_dict(), scratch / "body.pth")
        given = options.data or generated(), scratch / "body.pth"
        print_table(
            ["finetune, with evaluations", "steps replayed", "GiB live", "reserved", "ratio"],
            [[machine, *on(machine, count_training, *given, scratch / machine)] for machine in ("8gb", "h100")],
        )
    if "predict" in options.parts:
        torch.save(their_model("faster", (1333, 800)).state_dict(), scratch / "model.pth")
        folder = options.photographs or generated() / "images"
        print_table(
            ["predict", "images replayed", "searches for a cuDNN plan"],
            [["h100", *on("h100", count_prediction, folder, scratch / "model.pth")]],
        )


if __name__ == "__main__":
    if stand_in.is_loaded():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
