"""What Python must pretend on the stand-in. Every process runs this as it starts, children included."""

import os
import sys

if os.environ["STAND_IN_TRITON"] == "0":
    sys.modules["triton"] = None  # which makes it a module that is not installed

if os.environ["STAND_IN_CARDS"] != "1":
    import torch.distributed

    torch.distributed.is_nccl_available = lambda: False  # so gloo carries the gradient, as it does on Windows
