"""What a newcomer types, and what they are told."""

import json
import os
import pty
import re
import signal
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcnn_cli import InputError, load, progress
from rcnn_cli.commands.main import COMMANDS
from rcnn_cli.config.parse import shipped_configs
from rcnn_cli.messages import log_to_terminal
from rcnn_cli.progress import Progress
from rcnn_cli.training.logger import RunLogger
from rcnn_cli.training.signals import StopRequest
from tests.support import log_of, small_coco, start, write_coco


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_a_plain_usage_line_and_examples_of_options_that_exist(command, rcnn):
    text = rcnn(command, "--help").out
    usage = " ".join(text.partition("\n\n")[0].split())
    assert re.fullmatch(rf"Usage: rcnn {command} \[OPTIONS\] (\[?MODEL\]? )?(PATH\.\.\. )?\[KEY VALUE\]\.\.\.", usage)
    examples = re.findall(rf"^ +rcnn {command} (.*)", text, re.MULTILINE)
    used = {word for example in examples for word in example.split() if word.startswith("-")}
    assert examples
    assert used <= set(re.findall(r"(?<=\s)--?[\w-]+", text.partition("Options:")[2]))


def test_the_list_of_commands_is_not_cut_short_and_there_is_a_version(rcnn):
    assert "..." not in rcnn("--help").out.partition("Commands:")[2]
    assert re.fullmatch(r"rcnn \d+\.\d+\.\d+, on torch 2\.\S+\n", rcnn("--version").out)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("train --epochs 3", "no option --epochs. Add SOLVER.EPOCHS N."),
        ("train --batch_size=4", "no option --batch_size. A batch is NUM_GPUS times"),
        ("check --dta here", "Did you mean --data?"),
        ("predict --wts model.pkl photos", "no option --wts. A model goes straight after"),
        ("eval model.pkl -x", "no option -x. See --help."),
    ],
)
def test_an_option_that_does_not_exist_is_answered_with_what_does(cli_overrides, said, rcnn):
    assert said in rcnn(*cli_overrides.split(), status=2).err


def test_data_that_is_not_there_is_named_before_any_weights_are_fetched(rcnn, shapes):
    baseline = ["train", "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", "TRAIN.WEIGHTS=absent.pkl"]
    assert "coco_2017_train should be at" in rcnn(*baseline, status=2).err
    assert "coco_2017_val should be at" in rcnn(*baseline, f"TRAIN.DATASETS={shapes}", status=2).err
    assert "give its folder" in rcnn(*baseline, "TRAIN.DATASETS=my_own_train", status=2).err


def test_a_run_says_what_it_will_do_and_its_folder_serves_as_a_config(rcnn, quick):
    said = rcnn(*quick, "-o", "run", "MODEL.MASK_ON", "True").err
    assert "3 classes from 24 images, and validating on 6: 4 iterations of 4 images (0.7 epochs), into run." in said
    assert "segm" in log_of(Path("run"))[-1]["metrics"]
    assert rcnn("config", "--cfg", "run", "--json").json["MODEL.NUM_CLASSES"] == 4
    assert "already finished" in rcnn("train", "--cfg", "run", "-o", "run").err


def test_the_keys_of_a_mask_head_that_is_off_do_not_stop_a_run_from_resuming(rcnn, quick):
    rcnn(*quick, "-o", "run", "MRCNN.DILATION=3")
    assert "already finished" in rcnn(*quick, "-o", "run").err


def test_an_export_is_of_the_format_that_its_name_says(rcnn, demo_run):
    assert "torchvision's classes would give other" in rcnn("export", demo_run, "-o", "mine.pth", status=2).err


def test_eval_refuses_to_overwrite_before_it_loads_anything(rcnn):
    Path("detections.json").write_text("mine")
    assert "would overwrite its detections.json" in rcnn("eval", "absent.pth", "-o", ".", status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="this reads what GNU's OpenMP prints")
@pytest.mark.parametrize(("chosen", "spins"), [({}, 3000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_threads_soon_stop_spinning_so_that_a_busy_machine_is_shared(chosen, spins, shapes):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    _, said = start("check", "--data", shapes, env=others | chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}).communicate()
    assert f"GOMP_SPINCOUNT = '{spins}'" in said


def test_ctrl_c_is_answered_at_once(capfd):
    with StopRequest() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop()
    assert "Saving after this step" in capfd.readouterr().err


def test_a_log_gets_a_line_after_ten_seconds_and_then_every_thirty(monkeypatch, capsys):
    log_to_terminal()
    seconds = iter(range(0, 1000, 5))
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))
    with Progress("training", 100, "iteration", done=50) as resumed:
        for _ in range(9):
            resumed.advance(status="loss 1")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 52 of 100 iterations, loss 1, about 4 min left.",
        "Training: 58 of 100 iterations, loss 1, about 4 min left.",
    ]


@pytest.mark.parametrize(("size", "has_bar"), [((24, 80), True), ((0, 0), False)])
def test_only_a_terminal_with_room_gets_a_bar(size, has_bar, monkeypatch):
    screen, end = pty.openpty()
    termios.tcsetwinsize(end, size)
    with os.fdopen(screen), os.fdopen(end, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        with Progress("training", 10, "iteration") as shown:
            assert shown.bar.disable != has_bar


def test_a_command_of_another_tool_is_answered_with_ours(rcnn):
    assert "Use `rcnn eval`" in rcnn("test", status=2).err


def test_predicts_own_file_is_scored_by_its_names_whatever_the_ids(rcnn, demo_run, shapes):
    """It covers the training images too, and counts images and classes its own way."""
    coco = json.loads((shapes / "val.json").read_text())
    for rows, field, count in (
        ("images", "id", 6),
        ("annotations", "image_id", 6),
        ("categories", "id", 3),
        ("annotations", "category_id", 3),
    ):
        for row in coco[rows]:
            row[field] = count + 1 - row[field]
    Path("reversed.json").write_text(json.dumps(coco))
    rcnn("predict", demo_run, shapes / "images", "--threshold", 0.05, "--no-pictures", "-o", "found")
    ran = rcnn("eval", "--detections", "found/detections.json", "--data", "reversed.json", "--json")
    assert ran.json["bbox"]["AP"] == pytest.approx(
        rcnn("eval", demo_run, "--data", shapes, "--json").json["bbox"]["AP"]
    )
    assert "24 images that" in ran.err


@pytest.mark.parametrize(
    ("paths", "said"),
    [(["train/p1.png", "val/p1.png"], "2 images with no single namesake"), (["other.png"], "1 image that")],
)
def test_predicts_file_is_refused_if_its_names_fit_no_image_or_fit_one_twice(paths, said, rcnn):
    row = {"image_id": 1, "category_id": 1, "name": "cat", "bbox": [0, 0, 9, 9], "score": 1}
    Path("found.json").write_text(json.dumps([row | {"file_name": path} for path in paths]))
    Path("truth.json").write_text(json.dumps(small_coco([[[0, 0, 20, 9]]])))
    assert said in rcnn("eval", "--detections", "found.json", "--data", "truth.json", status=2).err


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


def test_a_config_beside_our_own_weights_says_what_it_changes(rcnn, demo_run, shapes):
    Path("other.yaml").write_text("_BASE_: demo\nMODEL: {MASK_ON: true}\nTEST: {NMS: 0.4}")
    said = rcnn("eval", demo_run, "--data", shapes, "--cfg", "other.yaml").err
    assert "another network (MODEL.MASK_ON True)" in said
    assert "the model's own: TEST.NMS 0.4." in said
    assert "--cfg" not in rcnn("eval", demo_run, "--data", shapes, "--cfg", "demo").err


def test_anchor_keys_of_another_kind_of_model_get_a_warning_that_no_shipped_config_does(rcnn):
    assert "does not read RPN.SIZES. Its anchors are set by FPN." in rcnn("inspect-anchors", "RPN.SIZES=(8,16)").err
    for name in shipped_configs():
        assert "does not read" not in rcnn("inspect-anchors", "--cfg", name, "TRAIN.DATASETS=()").err


def test_python_and_the_command_line_take_a_low_threshold_alike(rcnn, demo_run, shapes):
    detector, path = load(demo_run, "cpu"), shapes / "images" / "val_001.jpg"
    low, usual = (detector.predict(path, threshold)[0].scores for threshold in (1e-4, None))
    assert 1e-4 <= low.min() < 0.05 < usual.min()
    assert rcnn("predict", demo_run, path, "--threshold", 1e-4, "--json").json["detections"] == len(low)
    assert rcnn("predict", demo_run, path, "--threshold", 1e-4, "TEST.SCORE_THRESH=0.05", "--json").json[
        "detections"
    ] == len(usual)
    with pytest.raises(InputError, match="from 0 to 1"):
        detector.predict(path, 50)


def test_predict_tells_of_an_empty_result_and_of_pictures_from_before(rcnn, demo_run, shapes):
    rcnn("predict", demo_run, shapes / "images" / "val_001.jpg", "-o", "found")
    ran = rcnn("predict", demo_run, shapes / "images" / "val_002.jpg", "-o", "found", "--threshold", 1)
    assert ("1 picture from before: val_001.jpg" in ran.err, "The highest score was" in ran.out) == (True, True)


def test_check_tints_each_mask_and_not_the_rest_of_its_box(rcnn):
    coco = small_coco([[[40, 40, 300, 300]]], size=(400, 400))
    coco["annotations"][0]["segmentation"] = [[40, 40, 340, 40, 40, 340]]
    file = write_coco(Path("data"), coco, pictures={1: np.full((400, 400, 3), 50, np.uint8)})
    rcnn("check", "--data", file, "MODEL.MASK_ON=True", "-o", "out")
    sheet = np.asarray(Image.open("out/train.png"))
    assert (sheet[120, 120].max() > 100, sheet[280, 280].tolist()) == (True, [50, 50, 50])


def test_a_validation_file_beside_a_named_json_is_mentioned(rcnn, shapes):
    assert "val.json: not used" in rcnn("check", "--data", shapes / "train.json").err


def test_a_run_that_is_mostly_warm_up_gets_a_warning_and_the_table_names_its_weights(rcnn, quick):
    ran = rcnn(*quick, "SOLVER.WARM_UP_ITERS=500")
    assert "SOLVER.WARM_UP_ITERS is 500, and the run has 4" in ran.err
    assert "The best weights, from after 4 iterations" in ran.out
