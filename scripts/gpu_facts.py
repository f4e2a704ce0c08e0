"""For gpu-check: a line of the precision, its type and this card's likely fast paths, then the machine."""

import importlib.metadata
import platform
import sys

import torch

from rcnn_cli.runtime.device import DTYPES, usual_precision
from rcnn_cli.runtime.fast_paths import gpu_fast_paths
from rcnn_cli.runtime.find_device import nvidia_card

if not torch.cuda.is_available():
    sys.exit(f"{sys.executable} has no PyTorch that sees a CUDA device.")
device = torch.device("cuda:0")
card, precision = torch.cuda.get_device_properties(device), usual_precision(device)
print(precision, DTYPES[precision], *gpu_fast_paths(device, DTYPES[precision]))
print(
    f"{torch.cuda.device_count()} x {card.name}, capability {card.major}.{card.minor}, "
    f"{card.total_memory >> 20:,} MiB, driver {(nvidia_card() or ['unknown'])[-1]}, {precision}"
)
print(f"{platform.platform()}, Python {platform.python_version()}")
names = ("rcnn-cli", "torch", "torchvision", "triton")
versions = {name: found.version for name in names for found in importlib.metadata.distributions(name=name)}
print(*(f"{name} {version}," for name, version in versions.items()), end=" ")
print(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
