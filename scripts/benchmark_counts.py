"""Count what one training step asks of a device, in rcnn and in torchvision. This needs no GPU.

rcnn takes its plain path on `meta` tensors, which would raise on any wait for the host. torchvision runs on the CPU.
An operator is at least one kernel launch unless it only makes a view. Bytes are those that operators give out.
"""

import argparse
from collections import Counter

import torch
from benchmark import examples_of, parsed, rcnn_model, theirs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from rcnn_cli.commands.output import print_table
from rcnn_cli.engine.runtime import Runtime
from rcnn_cli.engine.step import Step
from rcnn_cli.engine.team import Team

_SIZED_BY_DATA = ("_local_scalar_dense", "nonzero", "nms", "unique", "equal")


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.name()
        if not func.is_view and "empty" not in name:
            self.of["operators"] += 1
            self.of["bytes"] += sum(each.nbytes for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        if formula := flop_registry.get(func.overloadpacket):
            self.of["flops"] += formula(*args, **kwargs or {}, out_val=result)
        is_masked = name.startswith("aten::index") and any(
            getattr(each, "dtype", None) == torch.bool for each in tree_leaves(args[1:2])
        )
        # rcnn's NMS gives a mask of fixed size, and on a GPU is one kernel.
        self.of["waits"] += is_masked or (name != "rcnn::nms" and any(part in name for part in _SIZED_BY_DATA))
        return result


def counted(step):
    with Counts() as counts:
        step()
    of = counts.of
    return of["operators"], of["waits"], f"{of['bytes'] / 1e9:.1f}", f"{of['flops'] / 1e12:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["faster", "mask", "retinanet"], default="faster")
    options = parsed(parser, device="cpu", size=[1333, 800])
    examples, meta = list(examples_of(options.size, 2)), torch.device("meta")
    model, batch = rcnn_model(options, examples, Runtime(torch.device("cpu")))
    step, batch = Step(model, Runtime(meta), Team()), batch.map(lambda tensor: tensor.to(meta))
    rows = [
        ["rcnn, plain path", *counted(lambda: step._pass(batch))],
        ["torchvision", *counted(theirs(options, "gradient", examples, tuned=False))],
    ]
    print_table(["forward and backward, batch 2", "operators", "waits", "GB written", "TFLOP"], rows)


if __name__ == "__main__":
    main()
