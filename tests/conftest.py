import contextlib
import io
import json
import os
import sys
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from rcnn_cli.commands.main import main
from rcnn_cli.data.sources.synthetic import write_shapes
from tests import stand_in

pytest.register_assert_rewrite("tests.support", "tests.torchvision_models")
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if bool(item.get_closest_marker("stand_in")) == stand_in.is_loaded()]
    # One worker starts on the longest file, and the other on the demo's training, which many tests wait for.
    items.sort(key=lambda item: {"test_machines.py": 0, "test_learning.py": 1}.get(item.path.name, 2))
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["RCNN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def rcnn():
    """Runs the program in this process, and checks its exit status."""

    def run(*arguments, status=0):
        out, err, before = io.StringIO(), io.StringIO(), sys.argv
        sys.argv = ["rcnn", *map(str, arguments)]
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
                main()
        finally:
            sys.argv = before
        assert status is None or exit.value.code == status, err.getvalue()
        return Ran(exit.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A data set's folder, with 24 images for training and 6 for validation."""
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder / "train.json", 24)
    write_shapes(folder / "val.json", 6)
    return folder


@pytest.fixture(scope="session")
def quick(shapes):
    """The arguments of a training run of a few steps."""
    return ["train", "--cfg", "demo", "--data", shapes, "--device", "cpu", "SOLVER.MAX_ITER=4", "TEST.EVAL_COUNT=0"]


@pytest.fixture(scope="session")
def demo_run(rcnn, tmp_path_factory):
    """The demo, trained in full, once for all of pytest's workers: a finished run only prints its result."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "demo"
    with FileLock(folder.with_suffix(".lock")):
        rcnn("train", "--cfg", "demo", "-o", folder)
    return folder
