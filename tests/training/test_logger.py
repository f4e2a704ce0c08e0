"""Evaluating during a run, stopping early, and TensorBoard."""

import sys
from pathlib import Path

import pytest

from tests.runs import LONGER
from tests.support import log_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")


def test_early_stopping(rcnn, quick, monkeypatch):
    scores = iter([0.1, 0.3, 0.2, 0.3, 0.1])
    monkeypatch.setattr("rcnn_cli.training.logger.overall_metrics", lambda _: {"bbox": {"AP": next(scores)}})
    result = rcnn(*quick, "-o", "run", "--json", "SOLVER.MAX_ITER=20", "TEST.EVAL_PERIOD=1", "SOLVER.PATIENCE=2").json
    assert (result["iterations"], result["stopped_early"]) == (4, True)
    assert "stopped early" in rcnn(*quick, "-o", "run", "SOLVER.MAX_ITER=20", "SOLVER.PATIENCE=2").err
    assert rcnn(*quick, "-o", "run", "--json", "SOLVER.MAX_ITER=20").json["iterations"] == 20


@pytest.mark.slow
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
