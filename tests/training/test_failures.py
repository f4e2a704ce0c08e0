"""What becomes of a run when its disk, its images, its workers or its loss fail."""

import errno
import os
import re
import shlex
import shutil
import signal
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rcnn_cli.training.run_folder import RunFolder
from tests.runs import LONGER, assert_same_run, children_of, interrupted, lines_in, wait_for
from tests.scenes import TRAIN
from tests.support import start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")


def test_a_full_disk_keeps_the_last_state(rcnn, quick, unbroken, monkeypatch):
    def write_some(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as disk:
        ran = interrupted(
            rcnn, [*quick, *LONGER], 8, monkeypatch, lambda: disk.setattr(Path, "write_bytes", write_some), 1
        )
    assert "state_000000009.safetensors: No space left" in ran.err
    assert not list(Path("run").glob("**/.partial-*"))
    assert rcnn(*quick, *LONGER, "-o", "run", "--json").json["resumed_from"] == 6
    assert_same_run(Path("run"), unbroken)


@pytest.mark.slow
def test_an_image_that_disappears_is_named_and_the_run_can_go_on(rcnn, quick, shapes, unbroken, monkeypatch):
    data = shutil.copytree(shapes, Path("moved"))
    arguments, image = [*TRAIN, *LONGER, "--data", data], data / "images" / "train_007.jpg"
    ran = interrupted(rcnn, arguments, 2, monkeypatch, lambda: image.rename("aside.jpg"), 1)
    assert "train_007.jpg can no longer be read" in ran.err
    assert "To resume" in ran.err
    done = lines_in("run")
    assert rcnn(*quick, *LONGER, "-o", "run", "--json").json["resumed_from"] == done  # from where the data first was
    assert_same_run(Path("run"), unbroken)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core gets no worker")
@pytest.mark.slow
def test_a_worker_that_dies_is_reported_with_its_images(quick):
    with start(*quick, "SOLVER.MAX_ITER=5000", "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 2, process)
        os.kill(children_of(process.pid)[0], signal.SIGKILL)
        said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (1, False), said
    assert re.search(r"died before it delivered train_\d+\.jpg", said)
    assert RunFolder(Path("run")).latest_snapshot().done == lines_in("run")


@pytest.mark.slow
def test_with_little_shared_memory_pictures_go_through_a_pipe(rcnn, quick, unbroken, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1 << 20))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda *_: os._exit(1))  # as if it were overrun
    rcnn(*quick, *LONGER, "-o", "run")
    assert_same_run(Path("run"), unbroken)


def test_divergence_is_explained_and_reaches_no_file(rcnn, quick):
    said = rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=50", "SOLVER.BASE_LR=1e9", "TRAIN.SNAPSHOT_ITERS=1", status=1).err
    assert "times the usual" in said
    assert re.search(rf"diverged at iteration {lines_in('run')}: .*loss_", said)
    assert all(
        tensor.isfinite().all() for path in Path("run").rglob("*.safetensors") for tensor in load_file(path).values()
    )
    shown = rcnn(*shlex.split(said.splitlines()[-1])[1:], "--json").json
    assert f"The images were {', '.join(image['file_name'] for image in shown['images'])}." in said
