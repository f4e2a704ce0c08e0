"""The export for torchvision against torchvision's own classes."""

from pathlib import Path

import pytest
import torch

from rcnn_cli import load
from rcnn_cli.config.merge import Request, updated
from rcnn_cli.weights.checkpoint import describe, on_host, write_tensors
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.types import Classes
from tests.support import slow_but
from tests.torchvision_models import SIZES, assert_same_detections, photograph, their_detections, their_model
from tests.untrained import untrained


@pytest.mark.parametrize(
    "kind", slow_but(["mask", "retinanet"], ["faster", "mask", "retinanet", "faster with one box"])
)
def test_an_exported_state_dict_gives_our_detections_in_torchvision(kind, rcnn):
    state = their_model(kind.split()[0], 18).state_dict()
    state |= {
        name: rows[:8] for name, rows in state.items() if "bbox_pred." in name and "roi" in name and "one" in kind
    }
    torch.save(state, "theirs.pth")
    ours = load("theirs.pth", "cpu", overrides=SIZES)
    model = loaded_model(read_weights("theirs.pth"), Request((), SIZES))
    named = Classes(tuple("abcde"[: len(ours.classes)]), tuple(range(1, len(ours.classes) + 1)))
    config = updated(model.config, {"TEST.RPN_PRE_NMS_TOP_N": 0})  # all of them, where torchvision's 0 is none
    write_tensors(Path("ours.safetensors"), on_host(model.state_dict()), describe(config, named))
    summary, scope = (
        rcnn("export", "ours.safetensors", "--format", "torchvision", "-o", "out/model.pth", "--json").json,
        {},
    )
    exec(summary["python"], scope)
    (found,) = load("ours.safetensors", "cpu").predict(photograph(150, 200))
    assert_same_detections(
        found.boxes, found.scores, found.labels, their_detections(scope["model"], photograph(150, 200))
    )
    assert summary["labels"]["1"] == "a"


def test_what_torchvision_would_compute_otherwise_is_refused(rcnn, demo_run):
    said = rcnn("export", demo_run, "--format", "torchvision", "TEST.RPN_MIN_SIZE", "64", status=2).err
    assert "MODEL.CONVENTIONS is 'detectron2'" in said
    assert "TEST.RPN_MIN_SIZE is 64" in said


@pytest.mark.parametrize("shares_head", [False, True])
def test_a_cascade_is_refused_for_torchvision(shares_head, rcnn):
    model = untrained("faster", {"FAST_RCNN.CASCADE_IOUS": (0.6,), "FAST_RCNN.CASCADE_SHARES_HEAD": shares_head})
    assert "FAST_RCNN.CASCADE_IOUS is (0.6,)" in rcnn("export", model, "--format", "torchvision", status=2).err
