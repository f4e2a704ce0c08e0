"""Run Python on the stand-in: `python -m tests.stand_in t4 -m rcnn_cli train --cfg demo SOLVER.MAX_ITER 12`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.stand_in import MACHINES, environment, why_not

if len(sys.argv) < 3 or sys.argv[1] not in MACHINES:
    sys.exit(f"{__doc__}\nThe machines are {', '.join(MACHINES)}.")
if reason := why_not():
    sys.exit(reason)
with tempfile.TemporaryDirectory() as scratch:
    sys.exit(subprocess.call([sys.executable, *sys.argv[2:]], env=environment(MACHINES[sys.argv[1]], Path(scratch))))
