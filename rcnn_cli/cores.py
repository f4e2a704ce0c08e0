"""How many cores there are to work with."""

import os


def usable_cores() -> int:
    """Those that this process may run on, which in a container or a batch job can be few of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
