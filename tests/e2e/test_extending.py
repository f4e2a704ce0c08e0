"""The backbone, head and augmentation of docs/extending.md, in real runs."""

import os
import signal
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rcnn_cli
from rcnn_cli.messages import log
from rcnn_cli.training.logger import RunLogger
from tests.manual import blocks, extensions
from tests.support import ROOT, log_of

OWN = extensions()
PARTS = {"backbone": OWN["backbone"], "detector": OWN["detector"]}
SETTINGS = {"SOLVER.MAX_ITER": 6, "TEST.EVAL_COUNT": 0, "MODEL.MASK_ON": True, "NUM_GPUS": 2, "TRAIN.IMS_PER_BATCH": 1}


def train(data, output, settings=(), **arguments):
    return rcnn_cli.train(data, "demo", output, SETTINGS | dict(settings), device="cpu", **OWN | arguments)


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    return train(shapes, tmp_path_factory.mktemp("own") / "run")


def test_each_example_is_under_40_lines():
    assert max(block.count("\n") for block in blocks(ROOT / "docs" / "extending.md", "python")) < 40


def test_the_new_loss_is_logged_and_reported_and_its_output_reaches_the_caller(run):
    line = log_of(run.folder)[-1]
    assert line["loss"] == pytest.approx(sum(value for name, value in line.items() if name.startswith("loss_")))
    assert line["loss_iou"] > 0 < line["val_loss"]
    assert ">iou<" in (run.folder / "report.html").read_text()
    detector = rcnn_cli.load(run.folder, **PARTS)
    found, again = detector.predict([np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8)] * 2, 0)
    assert len(found.extras["iou"]) == len(found.masks) == len(found) > 3
    assert_close(found[1:3].extras["iou"], again.extras["iou"][1:3], atol=0, rtol=0)  # dropout is off
    assert rcnn_cli.evaluate(run.folder, **PARTS)["segm"] == run.metrics["segm"]


def test_a_resumed_run_ends_with_the_same_bits_despite_dropout_and_augmentation(run, shapes, monkeypatch):
    def add(self, line, add=RunLogger.add):
        add(self, line)
        if line["iteration"] == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(RunLogger, "add", add)
    with pytest.raises(KeyboardInterrupt):
        train(shapes, "run")
    with pytest.raises(rcnn_cli.InputError, match="augment was upside_down and is None"):
        train(shapes, "run", augment=None)
    torch.manual_seed(1)
    assert train(shapes, "run").summary["resumed_from"] == 3
    assert_close(
        *(load_file(folder / "model_final.safetensors") for folder in (Path("run"), run.folder)), atol=0, rtol=0
    )


@pytest.mark.slow
def test_two_processes_take_classes_that_they_cannot_import(run, shapes):
    both = train(shapes, "run", processes=2)
    ours, alone = log_of(both.folder)[0], log_of(run.folder)[0]
    assert ours.pop("loss_iou") == pytest.approx(alone["loss_iou"], rel=0.05)  # each process has its own dropout
    assert all(ours[name] == pytest.approx(alone[name], rel=1e-4) for name in ours if name.startswith("loss_"))


def test_weights_name_no_code_and_are_refused_without_it(run, rcnn):
    assert "backbone=PlainNet, detector=WithIouHead" in rcnn("eval", run.folder, status=2).err
    with pytest.raises(rcnn_cli.InputError, match="trained with detector=WithIouHead"):
        rcnn_cli.load(run.weights, backbone=OWN["backbone"])
    assert "went through `upside_down`" in rcnn("dump-blobs", "--cfg", run.folder).err


def test_a_head_learns_a_target_that_augment_adds_at_the_rate_of_its_own_group(shapes):
    def with_weight(sample, rng):
        sample.extras["weight"] = np.full(len(sample.boxes), 7.0)
        return sample

    class Weighing(rcnn_cli.FasterRcnn):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.guess = torch.nn.Parameter(torch.zeros(()))

        def roi_losses(self, pyramid, sampled, batch):
            weight = batch.extras["weight"].gather(1, sampled.gt_index)[:, 0]
            return super().roi_losses(pyramid, sampled, batch) | {"loss_weight": (self.guess - weight).square().mean()}

        def parameter_groups(self):
            return [*super().parameter_groups(), rcnn_cli.ParameterGroup([self.guess], 25, 0)]

    plain = {"SOLVER.MAX_ITER": 1, "SOLVER.WARM_UP_ITERS": 0, "SOLVER.LR_POLICY": "step", "SOLVER.BASE_LR": 0.02}
    run = train(shapes, "run", plain, backbone=None, detector=Weighing, augment=with_weight)
    assert log_of(run.folder)[0]["loss_weight"] == pytest.approx(49)
    assert load_file(run.weights)["guess"].item() == pytest.approx(25 * 0.02 * 2 * 7)


@pytest.mark.slow
def test_the_examples_learn():
    run = rcnn_cli.train(cfg="demo", output="run", **OWN)
    losses = [line["loss_iou"] for line in log_of(run.folder)]
    assert run.metrics["bbox"]["AP50"] > 0.6
    assert np.mean(losses[-50:]) < np.mean(losses[50:100])


class WithNorms(rcnn_cli.FasterRcnn):
    """One batch norm learns, and one is kept frozen. Each process notes the statistics that it detects with."""

    def __init__(self, **parts):
        super().__init__(**parts)
        self.learning, self.frozen = torch.nn.BatchNorm2d(32), torch.nn.BatchNorm2d(32).eval()
        self.register_buffer("attention_mask", torch.full((3, 3), -torch.inf).triu(1))

    def roi_losses(self, pyramid, sampled, batch):
        loss = self.frozen(self.learning(pyramid.maps[0])).square().mean()
        return super().roi_losses(pyramid, sampled, batch) | {"loss_norms": loss}

    def detect(self, batch):
        torch.save(self.learning.running_mean, f"mean_{os.getpid()}.pt")
        return super().detect(batch)


@pytest.mark.slow
def test_every_process_scores_the_saved_statistics_and_a_frozen_layer_stays_so(shapes, caplog, monkeypatch):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    run = train(shapes, "run", {"TEST.EVAL_COUNT": 2}, backbone=None, detector=WithNorms, processes=2)
    saved = load_file(run.folder / "model_final.safetensors")
    assert [torch.equal(torch.load(path), saved["learning.running_mean"]) for path in Path().glob("mean_*")] == [
        True
    ] * 2
    assert (saved["learning.num_batches_tracked"], saved["frozen.num_batches_tracked"]) == (6, 0)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    rcnn_cli.load(run, detector=type("Renamed", (WithNorms,), {}))
    assert "with the detector WithNorms, and is run with Renamed" in caplog.text


def test_a_class_of_the_same_name_with_other_layers_does_not_get_the_runs_result(run, shapes):
    wider = type("PlainNet", (OWN["backbone"],), {"channels": (32, 64, 96, 256)})
    with pytest.raises(rcnn_cli.InputError, match="had other layers"):
        train(shapes, run.folder, backbone=wider)
