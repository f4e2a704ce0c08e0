"""`train` and `evaluate` as functions."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rcnn_cli
from rcnn_cli.data.sources.synthetic import write_shapes
from rcnn_cli.training.logger import RunLogger
from tests.scenes import load

BRIEF = {"SOLVER.MAX_ITER": 4, "TEST.EVAL_COUNT": 0}


def train(data, output="run", **arguments):
    return rcnn_cli.train(data=data, cfg="demo", output=output, overrides=BRIEF, device="cpu", **arguments)


def test_the_functions_give_what_the_commands_do_in_any_thread_and_mode(rcnn, quick, shapes):
    def in_no_grad():
        with torch.no_grad(), torch.autocast("cpu"):
            return train(str(shapes))

    printed = rcnn(*quick, "-o", "command", "--json").json
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(in_no_grad).result()
        scores = thread.submit(rcnn_cli.evaluate, run.weights, shapes, output=Path("scores")).result()
    assert_close(load_file(run.weights), load_file(printed["weights"]), atol=0, rtol=0)
    assert (run.summary.keys(), run.metrics["bbox"], run.folder) == (
        printed.keys(),
        printed["metrics"]["bbox"],
        Path("run"),
    )
    expected = rcnn("eval", "run", "--data", shapes, "-o", "scores", "--json").json
    assert scores == expected | {"images_per_second": scores["images_per_second"]}
    assert (scores.folder / "report.html").exists()
    assert train([shapes]).metrics == run.metrics  # it has finished


def test_an_interrupted_call_saves_and_says_how_to_go_on(shapes, monkeypatch):
    add = RunLogger.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:  # noqa: PT012
        patch.setattr(RunLogger, "add", lambda self, line: add(self, line) or signal.raise_signal(signal.SIGINT))
        train(shapes)
    assert raised.value.__notes__ == ["To resume, make the same call with output='run'."]
    assert train(shapes).summary["resumed_from"] == 1


HOST = """
import gc, json, logging, multiprocessing, os, random, signal, sys, threading, warnings
import numpy, torch, torchvision, torch._dynamo, matplotlib
import rcnn_cli

def state():
    log = logging.getLogger("rcnn")
    return {
        "signals": [signal.getsignal(each) for each in signal.valid_signals() if each < signal.SIGRTMIN],
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "logging": (log.level, log.handlers[:], log.propagate, logging.root.handlers[:]),
        "warnings": warnings.filters[:],
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.distributed.is_initialized()),
        "process": (dict(os.environ), os.getcwd(), gc.isenabled(), multiprocessing.active_children()),
        "frozen": gc.get_freeze_count() > 5000,  # the interpreter may keep a few objects there itself
        "start method": multiprocessing.get_start_method(allow_none=True),
    }

signal.signal(signal.SIGCHLD, lambda *_: None)
before = state()
run = rcnn_cli.train(sys.argv[1], "demo", "run", {"SOLVER.MAX_ITER": 2}, device="cpu")
rcnn_cli.evaluate(run.folder, device="cpu")
rcnn_cli.load(run.folder, "cpu").predict(numpy.zeros((40, 40, 3), "uint8"))
for thread in threading.enumerate()[1:]:
    thread.join(5)
after = state()
changed = [name for name in before if before[name] != after[name]]
print(json.dumps(changed + [each.name for each in threading.enumerate()[1:]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it looks at Linux's signals")
@pytest.mark.slow
def test_a_script_is_left_as_it_was_and_is_shown_the_progress(shapes):
    ran = subprocess.run([sys.executable, "-c", HOST, shapes], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == []
    assert "After 2 iterations" in ran.stderr


@pytest.mark.slow
def test_each_split_is_scored_with_or_without_naming_the_data(shapes, rcnn):
    shutil.copytree(shapes, "data")
    train("data")
    with pytest.raises(rcnn_cli.InputError, match="has no test split"):
        rcnn_cli.evaluate("run", split="test")
    write_shapes(Path("data/test.json"), 3)
    for split, images in (("train", 24), ("val", 6), ("test", 3)):
        for data in (None, "data"):
            scores = rcnn_cli.evaluate("run", data, split, overrides={"TEST.SCORE_THRESH": 0.26})
            assert (scores["images"], scores["scored"]["split"]) == (images, split)
        again = rcnn("eval", "--detections", scores["file"], "--data", "data", "--split", split, "--json").json
        assert again["bbox"]["AP50"] == pytest.approx(scores["bbox"]["AP50"])


def test_the_training_split_of_one_file_is_what_the_run_trained_on(shapes):
    run = train(shapes / "train.json")
    names = {image["id"]: image["file_name"] for image in load(shapes / "train.json")["images"]}
    scores = rcnn_cli.evaluate("run", split="train", overrides={"TEST.SCORE_THRESH": 0})
    trained = {each["file_name"] for each in load(run.folder / "split.json")["train"]}
    assert {names[row["image_id"]] for row in load(scores["file"])} == trained != set(names.values())
    assert rcnn_cli.evaluate("run", split="train", detections=scores["file"])["images"] == len(trained)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"overrides": {"SOLVER.EPOCH": 2}}, "Did you mean SOLVER.EPOCHS"),
        ({"data": "nowhere"}, "nowhere does not exist"),
        ({"data": []}, "names no data"),
        ({"precision": "int8"}, "auto, fp32, bf16 or fp16"),
        ({"exif": "sideways"}, "EXIF must be one of"),
        ({"processes": 0}, "at least 1"),
        ({"backbone": "convnext_tiny"}, "TRAIN.WEIGHTS hf://timm/NAME"),
        ({"backbone": torch.nn.Identity()}, "`channels` and `strides`"),
        ({"detector": torch.nn.Identity}, "must be a subclass"),
        ({"detector": rcnn_cli.RetinaNet}, "describes a FasterRcnn"),
        ({"augment": "flips"}, "must be a function"),
    ],
)
def test_a_bad_argument_is_named(arguments, said, shapes):
    with pytest.raises(rcnn_cli.InputError, match=said):
        rcnn_cli.train(**{"data": shapes, "cfg": "demo", "output": "run"} | arguments)


def test_an_interruption_after_the_last_step_is_not_swallowed(shapes, monkeypatch):
    finish = RunLogger.finish
    monkeypatch.setattr(RunLogger, "finish", lambda *given: signal.raise_signal(signal.SIGINT) or finish(*given))
    with pytest.raises(KeyboardInterrupt):
        train(shapes)
    assert load("run/run.json")["result"]["iterations"] == 4


def test_numpys_numbers_and_a_run_serve_as_arguments(shapes):
    overrides = {"SOLVER.MAX_ITER": np.int64(1), "SOLVER.BASE_LR": np.float64(0.5), "TRAIN.SCALES": np.array([64, 96])}
    run = rcnn_cli.train(shapes, "demo", "run", overrides)
    config = rcnn_cli.load(run).config
    assert (config.SOLVER.BASE_LR, config.TRAIN.SCALES) == (0.5, (64, 96))
    assert rcnn_cli.evaluate(run, threshold=np.float32(0.25))["bbox"]["threshold"] == 0.25
    assert rcnn_cli.evaluate(run, shapes / "val.json", "train")["images"] == 6  # a file that it did not split
