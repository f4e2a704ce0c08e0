"""A run that is stopped goes on as if it had not been, and no other run takes its folder."""

import json
import os
import random
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from rcnn_cli.training.logger import RunLogger
from rcnn_cli.training.run_folder import RunFolder
from rcnn_cli.weights.checkpoint import read_tensors, write_tensors
from tests.runs import LONGER, assert_same_run, children_of, interrupted, is_running, lines_in, wait_for
from tests.support import RECIPE, ROOT, log_of, start, words


def test_the_keys_of_a_mask_head_that_is_off_do_not_stop_a_run_from_resuming(rcnn, quick):
    rcnn(*quick, "-o", "run", "MRCNN.DILATION=3")
    assert "already finished" in rcnn(*quick, "-o", "run").err


@pytest.mark.slow
def test_an_interrupted_run_is_mentioned_to_the_next_and_can_be_tried_meanwhile(rcnn, quick, shapes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunLogger, "_show", lambda *_: signal.raise_signal(signal.SIGINT))
        rcnn(*quick, status=130)
    (run,) = Path("runs").iterdir()
    after_one = rcnn("eval", run, "--json")
    assert "its last snapshot" in after_one.err
    rcnn(*quick, "-o", "one", "SOLVER.MAX_ITER=1")
    assert after_one.json["highest_score"] == rcnn("eval", "one", "--json").json["highest_score"]
    assert f"give -o {run}" in rcnn(*quick).err
    assert "unfinished" not in rcnn(*quick, "RNG_SEED=4").err
    assert f"holds some: {run}" in rcnn("predict", "runs", shapes, status=2).err


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")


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


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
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


def test_state_is_saved_by_time_too(rcnn, quick):
    rcnn(*quick, "-o", "run", "TRAIN.SNAPSHOT_MINUTES=1e-9")
    assert [path.name[-14:-12] for path in RunFolder(Path("run")).snapshots()] == ["03", "04"]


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


def test_the_recipe_resumes_to_the_same_losses(rcnn, quick, tmp_path):
    solver = {"SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 3e-4, "SOLVER.BODY_LR_FACTOR": 0.25, "SOLVER.CLIP_NORM": 1}
    steady = {"SOLVER.LR_POLICY": "step", "SOLVER.WARM_UP_ITERS": 0, "TRAIN.BF16_ON_CPU": True}
    arguments = [*quick, *words(RECIPE | solver | steady)]
    rcnn(*arguments, "-o", "whole")
    rcnn(*arguments, "-o", "parts", "SOLVER.MAX_ITER=2")
    assert "--cfg parts/config.yaml" in rcnn(*quick, "-o", "parts", status=2).err
    rcnn("train", "--cfg", "parts/config.yaml", "-o", "parts", "--device", "cpu", "SOLVER.MAX_ITER=4")
    whole, parts = ([line["loss"] for line in log_of(tmp_path / run)] for run in ("whole", "parts"))
    assert whole == parts
