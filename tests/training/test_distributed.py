"""Training in several processes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from rcnn_cli.training.run_folder import RunFolder
from tests.runs import children_of, interrupted, is_running, lines_in, wait_for
from tests.scenes import TRAIN
from tests.support import small_coco, start, write_coco

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")
GROUPS = ["NUM_GPUS=3", "TRAIN.IMS_PER_BATCH=1"]


def assert_near(run, expected):
    assert_close(*(load_file(Path(each, "model_final.safetensors")) for each in (run, expected)), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def alone(rcnn, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    rcnn(*quick, *GROUPS, "-o", folder)
    return folder


def test_two_processes_take_over_from_one_and_count_each_image_once(rcnn, quick, alone, monkeypatch):
    interrupted(rcnn, [*quick, *GROUPS], 1, monkeypatch)
    result = rcnn(*quick, *GROUPS, "-o", "run", "--processes", 2, "--json").json
    assert_near("run", alone)
    assert (result["resumed_from"], result["metrics"]["images"]) == (1, 6)
    assert result["metrics"]["bbox"]["lost"] == rcnn("eval", "run", "--json").json["bbox"]["lost"]


@pytest.mark.slow
def test_under_torchrun_on_two_machines_with_more_processes_than_groups(rcnn, quick):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    machines = [
        subprocess.Popen(
            [*launcher, f"--node-rank={rank}", "-m", "rcnn_cli", *map(str, quick), "-o", "run"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    assert ["Best weights" in machine.communicate(timeout=200)[0] for machine in machines] == [True, False]
    assert [machine.returncode for machine in machines] == [0, 0]
    rcnn(*quick, "-o", "one")
    assert_near("run", "one")


@pytest.mark.slow
def test_a_process_that_dies_ends_them_all_and_one_with_only_background_holds_up_none(tmp_path):
    coco = small_coco([[[10, 10, 40, 40]], *[[]] * 7])
    data = ["--data", write_coco(tmp_path, coco), "--val", "annotations.json"]
    with start(*TRAIN, *GROUPS, *data, "SOLVER.MAX_ITER=5000", "--processes", 2, "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 8, process)
        children = children_of(process.pid)
        os.kill(children[1], signal.SIGKILL)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Training process 1 died" in said, "Traceback" in said) == (1, True, False), said
    assert not any(map(is_running, children))


@pytest.mark.slow
def test_a_signal_stops_several_processes_at_one_step(quick):
    with start(*quick, *GROUPS, "SOLVER.MAX_ITER=5000", "--processes", 2, "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 2, process)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130, said
    assert RunFolder(Path("run")).latest_snapshot().done == lines_in("run")
