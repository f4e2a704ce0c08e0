"""A run that is stopped, killed, or let down by its machine loses nothing."""

import errno
import json
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from rcnn_cli.training.logger import RunLogger
from rcnn_cli.training.run_folder import RunFolder
from rcnn_cli.weights.checkpoint import read_tensors, write_tensors
from tests.scenes import TRAIN
from tests.support import ROOT, log_of, small_coco, start, write_coco

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")
LONGER = ["SOLVER.MAX_ITER=30", "TRAIN.SNAPSHOT_ITERS=3", "TEST.EVAL_PERIOD=10"]
GROUPS = ["NUM_GPUS=3", "TRAIN.IMS_PER_BATCH=1"]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition() and not (process and process.poll() is not None):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def lines_in(run):
    return len(RunFolder(Path(run)).lines())


def children_of(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def assert_same_run(run, expected):
    for name in ("model_final.safetensors", "model_best.safetensors"):
        assert_close(load_file(run / name), load_file(expected / name), atol=0, rtol=0)
    untimed = [[line | {"seconds": 0} for line in log_of(each)] for each in (run, expected)]
    assert untimed[0] == untimed[1]


def assert_near(run, expected):
    assert_close(*(load_file(Path(each, "model_final.safetensors")) for each in (run, expected)), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def unbroken(rcnn, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    rcnn(*quick, *LONGER, "-o", folder)
    return folder


def kill_and_resume(arguments, run, kills, rng):
    """Gives how many kills there were, and how many of them fell in the middle of a save."""
    killed = in_saves = 0
    while killed < kills:
        with start(*arguments, "-o", run) as process:
            log = run / "log.jsonl"
            before = log.stat().st_mtime_ns if log.exists() else 0
            wait_for(lambda: log.exists() and log.stat().st_mtime_ns != before, process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.8))
            if killed % 2:
                wait_for(lambda: any(run.glob("**/.partial-*")), process)
            process.kill()
            if process.wait() == 0:
                return killed, in_saves
            assert process.returncode == -signal.SIGKILL, process.stderr.read()
        killed, in_saves = killed + 1, in_saves + any(run.glob("**/.partial-*"))
    return killed, in_saves


@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(kills, rcnn, quick, unbroken, tmp_path):
    rng, in_saves = random.Random(kills), 0
    while kills:
        run = tmp_path / f"run{kills}"
        shutil.rmtree(run, ignore_errors=True)
        killed, some = kill_and_resume([*quick, *LONGER], run, kills, rng)
        kills, in_saves = kills - killed, in_saves + some
        rcnn(*quick, *LONGER, "-o", run)
        assert_same_run(run, unbroken)
        assert len(list((run / "snapshots").iterdir())) <= 3
    print(f"{in_saves} kills fell in a save")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_says_how_to_resume_and_leaves_no_worker(number, rcnn, quick, unbroken, tmp_path):
    with start(*quick, *LONGER, "TRAIN.SNAPSHOT_ITERS=1000", start_new_session=True) as process:
        wait_for(lambda: any(lines_in(run) > 3 for run in tmp_path.glob("runs/*")), process)
        workers = children_of(process.pid)
        os.killpg(process.pid, number)  # as a terminal does
        said = process.communicate()[1]
    (run,) = tmp_path.glob("runs/*")
    assert (process.returncode, "Traceback" in said) == (130, False), said
    assert not any(map(is_running, workers))
    done = lines_in(run)
    assert rcnn(*shlex.split(said.splitlines()[-1])[1:], "--json").json["resumed_from"] == done > 3
    assert_same_run(run, unbroken)


def interrupted(rcnn, arguments, at, monkeypatch, action=lambda: signal.raise_signal(signal.SIGINT), status=130):
    add = RunLogger.add
    with monkeypatch.context() as patch:
        patch.setattr(RunLogger, "add", lambda self, line: (add(self, line), line["iteration"] + 1 == at and action()))
        return rcnn(*arguments, "-o", "run", status=status)


def test_resuming_keeps_the_schedule_that_the_weights_decided_and_cannot_go_backwards(
    rcnn, quick, unbroken, monkeypatch
):
    Path("old.yaml").write_text("_BASE_: demo\nMODEL: {CONVENTIONS: detectron}\nSOLVER: {WARM_UP_FRACTION: 0}")
    arguments = [*quick, "--cfg", "old.yaml", f"TRAIN.WEIGHTS={unbroken}"]
    rcnn(*arguments, "-o", "whole")
    interrupted(rcnn, arguments, 2, monkeypatch)
    assert "already at iteration 2" in rcnn(*arguments, "-o", "run", "SOLVER.MAX_ITER=1", status=2).err
    rcnn(*arguments, "-o", "run")
    assert_same_run(Path("run"), Path("whole"))


def test_a_damaged_snapshot_gives_way_to_the_one_before(rcnn, quick, unbroken, monkeypatch):
    interrupted(rcnn, [*quick, *LONGER], 14, monkeypatch)
    newest = Path("run/snapshots/state_000000014.safetensors")
    content = bytearray(newest.read_bytes())
    content[-1000] ^= 1
    newest.write_bytes(content)
    ran = rcnn(*quick, *LONGER, "-o", "run", "--json")
    assert (ran.json["resumed_from"], f"{newest} is damaged" in ran.err) == (12, True)
    assert_same_run(Path("run"), unbroken)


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


def test_state_is_saved_by_time_too(rcnn, quick):
    rcnn(*quick, "-o", "run", "TRAIN.SNAPSHOT_MINUTES=1e-9")
    assert [path.name[-14:-12] for path in RunFolder(Path("run")).snapshots()] == ["03", "04"]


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
def test_a_worker_that_dies_is_reported_with_its_images(quick):
    with start(*quick, "SOLVER.MAX_ITER=5000", "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 2, process)
        os.kill(children_of(process.pid)[0], signal.SIGKILL)
        said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (1, False), said
    assert re.search(r"died before it delivered train_\d+\.jpg", said)
    assert RunFolder(Path("run")).latest_snapshot().done == lines_in("run")


def test_with_little_shared_memory_pictures_go_through_a_pipe(rcnn, quick, unbroken, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1 << 20))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", lambda *_: os._exit(1))  # as if it were overrun
    rcnn(*quick, *LONGER, "-o", "run")
    assert_same_run(Path("run"), unbroken)


def test_a_finished_run_prints_its_result_and_stays_as_it_is(rcnn, quick):
    first = rcnn(*quick, "-o", "run", "--json").json
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert rcnn(*quick, "-o", "run", "--json").json == first
    assert rcnn("train", "--cfg", "run/config.yaml", "-o", "run", "--json").json == first
    assert "would overwrite its metrics.json" in rcnn("eval", "run", "-o", "run", status=2).err
    assert {path: path.read_bytes() for path in files} == files
    longer = rcnn(*quick, "-o", "run", "--json", "SOLVER.MAX_ITER=6", "DATA_LOADER.NUM_THREADS=0").json
    assert (longer["resumed_from"], [line["iteration"] for line in log_of(Path("run"))]) == (4, [*range(6)])
    assert Path("run/model_iter4.safetensors").read_bytes() == files[Path("run/model_final.safetensors")]
    for name in ("model_best.safetensors", "metrics.json", "report.html"):
        assert Path("run", name.replace(".", "_of_4.")).read_bytes() == files[Path("run", name)]
    assert not list(Path("run").glob("config_*"))


def test_no_file_of_the_users_gives_way_to_a_copy_or_a_snapshot(rcnn, quick):
    rcnn(*quick, "-o", "run")
    final = Path("run/model_final.safetensors").read_bytes()
    Path("run/model_iter4.safetensors").write_bytes(b"mine")
    rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=5")
    assert [path.read_bytes() for path in sorted(Path("run").glob("model_iter4*"))] == [b"mine", final]
    shutil.copytree("run/snapshots", "saved/snapshots")
    assert "would overwrite its snapshots" in rcnn(*quick, "-o", "saved", status=2).err


def test_a_config_that_the_user_edited_outlives_resuming(rcnn, quick):
    rcnn(*quick, "-o", "run")
    Path("run/config.yaml").write_text(edited := "# My notes\n" + Path("run/config.yaml").read_text())
    rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=5")
    assert [path.read_text() for path in Path("run").glob("config_*.yaml")] == [edited]


@pytest.mark.parametrize("part", ["model.", "velocity"])
def test_a_snapshot_that_lacks_a_tensor_is_refused(part, rcnn, quick):
    rcnn(*quick, "-o", "run")
    tensors, record = read_tensors(path := RunFolder(Path("run")).snapshots()[-1])
    del tensors[name := next(name for name in tensors if name.startswith(part))]
    write_tensors(path, tensors, {key: value for key, value in record.items() if key != "checksum"})
    assert f"iteration 4 lacks {name}" in rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=5", status=2).err


def test_another_config_or_other_data_is_refused_with_what_differs(rcnn, quick, shapes):
    rcnn(*quick, "-o", "run")
    assert "SOLVER.GAMMA was 0.1 and is 0.5" in rcnn(*quick, "-o", "run", "SOLVER.GAMMA=0.5", status=2).err
    assert "validation data was 6 images" in rcnn(*quick, "-o", "run", "--val", shapes / "train.json", status=2).err


def test_a_folder_that_is_in_use_or_holds_other_files_is_refused(rcnn, quick):
    Path("mine").mkdir()
    with RunFolder(Path("mine")).locked():
        assert "Another run is using mine" in rcnn(*quick, "-o", "mine", status=2).err
    Path("mine/config.yaml").write_text("# mine")
    assert "would overwrite its config.yaml" in rcnn(*quick, "-o", "mine", status=2).err
    assert "Cannot write to the folder" in rcnn(*quick, "-o", "mine/config.yaml/below", status=2).err


def test_divergence_is_explained_and_reaches_no_file(rcnn, quick):
    said = rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=50", "SOLVER.BASE_LR=1e9", "TRAIN.SNAPSHOT_ITERS=1", status=1).err
    assert "times the usual" in said
    assert re.search(rf"diverged at iteration {lines_in('run')}: .*loss_", said)
    assert all(
        tensor.isfinite().all() for path in Path("run").rglob("*.safetensors") for tensor in load_file(path).values()
    )
    shown = rcnn(*shlex.split(said.splitlines()[-1])[1:], "--json").json
    assert f"The images were {', '.join(image['file_name'] for image in shown['images'])}." in said


def test_early_stopping(rcnn, quick, monkeypatch):
    scores = iter([0.1, 0.3, 0.2, 0.3, 0.1])
    monkeypatch.setattr("rcnn_cli.training.logger.brief", lambda _: {"bbox": {"AP": next(scores)}})
    result = rcnn(*quick, "-o", "run", "--json", "SOLVER.MAX_ITER=20", "TEST.EVAL_PERIOD=1", "SOLVER.PATIENCE=2").json
    assert (result["iterations"], result["stopped_early"]) == (4, True)
    assert "stopped early" in rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=20", "SOLVER.PATIENCE=2").err
    assert rcnn(*quick, "-o", "run", "--json", "SOLVER.MAX_ITER=20").json["iterations"] == 20


def test_evaluating_disturbs_no_draw(rcnn, quick, unbroken):
    rcnn(*quick, *LONGER, "TEST.EVAL_PERIOD=0", "-o", "run")
    assert [line["loss"] for line in log_of(Path("run"))] == [line["loss"] for line in log_of(unbroken)]
    assert [line["iteration"] for line in log_of(unbroken) if line.get("val_loss", 0) > 0] == [9, 19, 29]


def test_tensorboard_gets_the_log(rcnn, quick):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rcnn(*quick, "-o", "run", "TENSORBOARD=True")
    events = accumulator.EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [line["loss"] for line in log_of(Path("run"))]
    )
    assert [event.step for event in events.Scalars("bbox/AP")] == [3]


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


def test_a_process_that_dies_ends_them_all_and_one_with_only_background_holds_up_none(tmp_path):
    coco = small_coco([[[10, 10, 40, 40]], *[[]] * 7])
    data = ["--data", write_coco(tmp_path, coco), "--val", "annotations.json"]
    with start(*TRAIN, *GROUPS, *data, "SOLVER.MAX_ITER=5000", "--processes", 2, "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 8, process)
        children = [
            pid for pid in children_of(process.pid) if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]
        os.kill(children[1], signal.SIGKILL)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Training process 1 died" in said, "Traceback" in said) == (1, True, False), said
    assert not any(map(is_running, children))


def test_a_signal_stops_several_processes_at_one_step(quick):
    with start(*quick, *GROUPS, "SOLVER.MAX_ITER=5000", "--processes", 2, "-o", "run") as process:
        wait_for(lambda: lines_in("run") > 2, process)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130, said
    assert RunFolder(Path("run")).latest_snapshot().done == lines_in("run")


def test_the_run_folder_and_weights_of_format_1_open_whole(rcnn):
    """The fixture is never made again: see tests/fixtures/README.md."""
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", Path("fixture"))
    arguments = [
        "train",
        "--cfg",
        fixture / "run" / "config.yaml",
        "--data",
        fixture / "data",
        "-o",
        fixture / "run",
        "--json",
    ]
    stored = rcnn(*arguments).json
    for model in (fixture / "run", shutil.copy(fixture / "run" / "model_best.safetensors", "alone.safetensors")):
        scored = rcnn("eval", model, "--data", fixture / "data", "--json").json["bbox"]
        assert scored["AP"] == pytest.approx(stored["metrics"]["bbox"]["AP"], abs=0.01)
        assert scored["AP50"] > 0.3
    resumed = rcnn(*arguments, "SOLVER.MAX_ITER", stored["iterations"] + 2).json
    assert resumed["resumed_from"] == stored["iterations"]
    assert log_of(fixture / "run")[-1]["loss"] < log_of(fixture / "run")[0]["loss"] / 2


def test_a_run_that_never_saved_starts_again_from_its_own_config(rcnn, quick, unbroken):
    """Its command line overruled the weights, which must not get their way the second time."""
    rcnn(*quick, f"TRAIN.WEIGHTS={unbroken}", "MODEL.CLS_AGNOSTIC_BBOX_REG=True", "-o", "whole")
    Path("run").mkdir()
    about = json.loads(Path("whole/run.json").read_text())
    Path("run/run.json").write_text(json.dumps({name: about[name] for name in about if name != "result"}))
    rcnn("train", "--cfg", "whole", "-o", "run", "--device", "cpu")
    assert_same_run(Path("run"), Path("whole"))
