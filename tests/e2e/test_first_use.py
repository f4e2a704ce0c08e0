"""What someone who is new to the program is told along the way."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcnn_cli.config.parse import shipped_configs
from rcnn_cli.training.signals import StopRequest
from tests.support import log_of, small_coco, start, write_coco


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


def test_an_export_is_of_the_format_that_its_name_says(rcnn, demo_run):
    assert "torchvision's classes would give other" in rcnn("export", demo_run, "-o", "mine.pth", status=2).err


def test_eval_refuses_to_overwrite_before_it_loads_anything(rcnn):
    Path("detections.json").write_text("mine")
    assert "would overwrite its detections.json" in rcnn("eval", "absent.pth", "-o", ".", status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="this reads what GNU's OpenMP prints")
@pytest.mark.parametrize(("chosen", "spins"), [({}, 3000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_threads_soon_stop_spinning_so_that_a_busy_machine_is_shared(chosen, spins, shapes):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    _, said = start(
        "inspect-anchors", "--data", shapes, env=others | chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}
    ).communicate()
    assert f"GOMP_SPINCOUNT = '{spins}'" in said


def test_ctrl_c_is_answered_at_once(capfd):
    with StopRequest() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop()
    assert "Saving after this step" in capfd.readouterr().err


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
