"""The GPU's code on the stand-in for CUDA, as each of the machines that people have. No value is checked, and no time.

The tests marked `stand_in` run only inside the processes that this starts. To run some by hand:
`python -m tests.stand_in t4 -m pytest -k retinanet`.
"""

import re
import subprocess
import sys

import pytest

from tests import stand_in
from tests.support import ROOT

pytestmark = pytest.mark.skipif(bool(stand_in.why_not()), reason=str(stand_in.why_not()))


def run_on(machine, scratch, *arguments):
    environment = stand_in.environment(machine, scratch)
    ran = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-8000:] + ran.stderr[-2000:]
    return ran.stdout


# Every kind of model runs on the first, and the graphs' own tests on the second. `-m slow` has every machine in full.
QUICK = {"h100": "", "8gb": "test_cuda_graphs"}
CASES = [
    *QUICK.items(),
    *(pytest.param(name, "", marks=pytest.mark.slow) for name in stand_in.MACHINES if QUICK.get(name) != ""),
]


@pytest.mark.parametrize(("name", "chosen"), CASES)
def test_every_command_runs_on(name, chosen, tmp_path):
    files = ["tests/e2e/test_cuda_commands.py", *(["tests/runtime/test_cuda_graphs.py"] if name == "8gb" else [])]
    options = ["-q", "-k", chosen, "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    run_on(stand_in.MACHINES[name], tmp_path, "-m", "pytest", *options, *files)


@pytest.mark.slow
def test_gpu_check_ends_with_a_block_for_a_bug_report(tmp_path):
    environment = stand_in.environment(stand_in.MACHINES["t4"], tmp_path) | {"OUT": tmp_path, "PYTHON": sys.executable}
    said = subprocess.check_output([ROOT / "scripts" / "gpu-check", "step"], env=environment, text=True)
    assert re.search(
        r"```\n1 x .*capability 7.5, 15,000 MiB.*fp16\n.*\n.*torch .*\nstep: ok.*\n +passed step\n```$", said
    )


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_kernels_compile_for_other_cards(capability, dtype, tmp_path):
    trials = ["-m", "rcnn_cli.runtime.self_test_child", "cuda:0", dtype, "", "triton", "products"]
    assert "passed products" in run_on(stand_in.Machine(capability), tmp_path, *trials)
