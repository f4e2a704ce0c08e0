"""Training, evaluation, prediction and `load`, for every kind of model, on whichever machine the stand-in is."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torchvision.models.resnet import Bottleneck, ResNet

from rcnn_cli import load, train
from rcnn_cli.model.backbone.resnet import BLOCKS
from rcnn_cli.runtime import self_test
from rcnn_cli.runtime.device import Hardware, start_runtime
from tests import stand_in
from tests.manual import extensions
from tests.scenes import numbered, save, write_set
from tests.support import FAMILY, MASKS, log_of, words

pytestmark = pytest.mark.stand_in

FROZEN_NORMS = {  # which the fused convolutions need, and the demo lacks
    "MODEL.CONV_BODY": "FPN.add_fpn_ResNet50_conv5_body",
    "RESNETS.STEM_FUNC": "basic_bn_stem",
    "RESNETS.TRANS_FUNC": "bottleneck_transformation",
    "RESNETS.SHORTCUT_FUNC": "basic_bn_shortcut",
    "FPN.USE_GN": False,
    "FPN.DIM": 64,
    "RESNETS.WIDTH_PER_GROUP": 64,
    "TRAIN.FREEZE_AT": 2,
    "TRAIN.WEIGHTS": "body.pth",
}
GROUPS = {"RESNETS.NUM_GROUPS": 32, "RESNETS.WIDTH_PER_GROUP": 4}
KINDS = FAMILY | {"resnet": FROZEN_NORMS, "resnext": FROZEN_NORMS | GROUPS}
KINDS |= {
    name: {"MODEL.CONV_BODY": f"timm/{name}", "TRAIN.WEIGHTS": "body.pth"} for name in ("test_convnext", "test_vit")
}
KINDS["test_convnext"] |= {  # and all else that the recipes have
    "FAST_RCNN.CASCADE_IOUS": (0.5,),
    "FAST_RCNN.CASCADE_SHARES_HEAD": True,
    "AUGMENT.MOSAIC": 0.5,
    "SOLVER.OPTIMIZER": "muon",
    "SOLVER.EMA_DECAY": 0.9,
}
KINDS["test_vit"] |= {"FAST_RCNN.CASCADE_IOUS": (0.6,), "FPN.DETAIL_DIM": 16, "FPN.DEEP_MAPS": 2}
SHALLOW = (2, 2, 1, 1)  # blocks a stage; ResNet-50's others only repeat these
BODIES = {
    "resnet": partial(ResNet, Bottleneck, SHALLOW),
    "resnext": partial(ResNet, Bottleneck, SHALLOW, groups=32, width_per_group=4),
}
BODIES |= {name: partial(timm.create_model, name) for name in ("test_convnext", "test_vit")}
STEPS = 3


def expected_fast_paths():
    machine = stand_in.machine()
    if not (machine.has_triton and machine.has_compiler):
        return ["cudnn"]
    return ["cudnn", "triton", "graphs"] if machine.capability == 75 else ["cudnn", "triton", "products", "graphs"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pictures of one size, each with a mask, keypoints and proposals."""
    folder = tmp_path_factory.mktemp("data")
    for name, pictures in (("train", numbered(4)), ("val", numbered(7, 4))):
        coco = write_set(folder / f"{name}.json", pictures)
        for annotation in coco["annotations"]:
            annotation["segmentation"] = [[8, 8, 38, 8, 38, 28]]
            annotation["keypoints"] = [10, 10, 2, 20, 15, 2, 30, 10, 2]
        coco["categories"][0]["keypoints"] = ["left", "centre", "right"]
        save(folder / f"{name}.json", coco)
        ids = [image["id"] for image in coco["images"]]
        boxes = [np.float32([[5, 5, 40, 30], [20, 10, 60, 40]])] * len(ids)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps({"ids": ids, "boxes": boxes}, 2))
    return folder


def training(data, settings):
    settings = {"SOLVER.MAX_ITER": STEPS, "TEST.EVAL_COUNT": 0, "TRAIN.IMS_PER_BATCH": 1, "NUM_GPUS": 2} | settings
    return ["train", "--cfg", "demo", "--data", data, "-o", "run", "--json", *words(settings)]


class Counted:
    """What the stand-in does within a `with` block, where it must refuse nothing."""

    def __enter__(self):
        self.before = stand_in.counts()
        return self

    def __exit__(self, *_):
        self.counts = stand_in.counts() - self.before
        assert not self.counts["refusals"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_trains_evaluates_and_predicts_on_the_fast_path(kind, rcnn, data, monkeypatch):
    monkeypatch.setitem(BLOCKS, 50, SHALLOW)
    card, fast_paths = stand_in.machine().cards - 1, expected_fast_paths()
    device, has_proposals = ["--device", f"cuda:{card}"], kind in ("fast", "fast_mask")
    files = {"TRAIN.PROPOSAL_FILES": data / "train.pkl", "TEST.PROPOSAL_FILES": data / "val.pkl"}
    if kind in BODIES:
        torch.save(BODIES[kind]().state_dict(), "body.pth")

    def check(work, replays):
        with Counted() as counted:
            result = work()
        assert counted.counts[f"launches_on_{card}"] == counted.counts["launches"] > 0
        assert counted.counts["replays"] >= replays if "graphs" in fast_paths else not counted.counts["graphs"]
        assert bool(counted.counts["triton"]) == ("triton" in fast_paths)
        return result

    result = check(lambda: rcnn(*training(data, KINDS[kind] | (files if has_proposals else {})), *device), STEPS - 1)
    assert (result.json["device"], result.json["levers"]) == (f"cuda:{card}", fast_paths)
    check(lambda: rcnn("eval", "run", *device), 2)
    if not has_proposals:
        check(lambda: rcnn("predict", "run", data / "images", *device), 6)
        assert len(check(lambda: load("run", f"cuda:{card}").predict(np.zeros((3, 48, 64, 3), np.uint8)), 2)) == 3


def test_a_users_own_parts_are_replayed_too(data):
    own, settings = extensions(), {"SOLVER.MAX_ITER": STEPS, "TEST.EVAL_COUNT": 0, "MODEL.MASK_ON": True}
    with Counted() as counted:
        run = train(data, "demo", "run", settings, **own)
        detector = load(run.weights, backbone=own["backbone"], detector=own["detector"])
        assert "iou" in next(detector.stream(data / "images")).extras
    assert counted.counts["replays"] >= (STEPS - 1) * ("graphs" in expected_fast_paths())


def test_the_plain_path_needs_no_compiler_and_no_graph(rcnn, data):
    with Counted() as counted:
        assert rcnn(*training(data, MASKS), "--plain", "--device", "cuda:0").json["levers"] == []
    assert (counted.counts["triton"], counted.counts["graphs"]) == (0, 0)


def test_the_self_test_runs_once(monkeypatch):
    first = start_runtime(Hardware())
    monkeypatch.setattr(self_test, "run_checks", None)
    assert start_runtime(Hardware()) == first
    assert first.precision == ("fp16" if stand_in.machine().capability == 75 else "bf16")


@pytest.mark.parametrize("kind", ["mask", "retinanet"])
def test_training_takes_every_card(kind, rcnn, data, capfd):
    if stand_in.machine().cards == 1:
        pytest.skip("there is one")
    ran = rcnn(*training(data, KINDS[kind]))
    assert "Training in 2 processes" in ran.err
    assert (ran.json["levers"], log_of(Path("run"))[-1]["iteration"]) == (expected_fast_paths(), STEPS - 1)
    assert "refuses" not in capfd.readouterr().err


def test_load_leaves_its_host_program_as_it_was(rcnn, data, monkeypatch):
    rcnn(*training(data, {}), "--device", "cuda:0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def state():
        cudnn, cuda = torch.backends.cudnn, torch.cuda
        precisions = cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
        flags = cudnn.benchmark, cudnn.deterministic, *precisions, torch.is_grad_enabled()
        return *flags, cuda.current_device(), cuda.current_stream(), cuda.get_per_process_memory_fraction()

    with torch.cuda.stream(torch.cuda.Stream()):
        before = state()
        load("run", f"cuda:{stand_in.machine().cards - 1}").predict(np.zeros((2, 48, 64, 3), np.uint8))
        assert state() == before
