"""What can be checked of the GPU's own code without one."""

import contextlib
from unittest.mock import Mock

import pytest
import torch

from rcnn_cli.engine import runtime, self_test, trials
from rcnn_cli.engine.graphs import Graphs
from rcnn_cli.ops import conv
from rcnn_cli.ops.kernels import Kernels
from tests.support import CPU, demo_config, random_batch


@pytest.fixture
def pretend_graphs(monkeypatch):
    """A "replay" calls the function on the captured inputs, and writes into the captured outputs."""
    for name in ("Stream", "graph_pool_handle", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    capture, replays = Graphs._capture, []

    def pretend(self, batch):
        for name, tensor in batch._asdict().items():  # a real capture runs nothing, and so needs no data
            self._place_for(name, tensor).copy_(tensor)
        graph, inputs, outputs = captured = capture(self, batch)
        graph.replay = lambda: replays.append([old.copy_(new) for old, new in zip(outputs, self.function(inputs))])
        return captured

    monkeypatch.setattr(Graphs, "_capture", pretend)
    return replays


def test_a_shape_is_replayed_from_its_second_sight_on_its_own_data(pretend_graphs):
    graphs, config = Graphs(lambda batch: (batch.pixels * 2, batch.gt_boxes + 1)), demo_config()
    batches = [random_batch(config, images) for images in (1, 1, 3, 2, 3, 1, 2)]
    batches = [batch._replace(pixels=batch.pixels + number) for number, batch in enumerate(batches)]
    outputs = [graphs(batch) for batch in batches]
    torch.testing.assert_close(outputs, [graphs.function(batch) for batch in batches])
    assert len(pretend_graphs) == 4


def test_living_graphs_never_share_a_stream_and_dead_ones_give_theirs_back(pretend_graphs):
    torch.cuda.Stream.side_effect = Mock
    training = Graphs(tuple)
    streams = {Graphs(tuple).stream for _ in range(40)}
    assert len(streams) == 1
    assert training.stream not in streams


def test_the_trial_of_graphs_runs(pretend_graphs):
    trials.try_graphs(Kernels(), torch.randn)
    assert len(pretend_graphs) == 2


def test_the_trial_of_convolutions_tells_right_from_wrong():
    trials.try_convolutions(Kernels(), torch.randn)
    forgetful = Kernels(conv=lambda x, weight, bias, *rest: conv.conv(x, weight, bias * 0, *rest))
    with pytest.raises(ArithmeticError, match="a convolution differs"):
        trials.try_convolutions(forgetful, torch.randn)


def test_a_verdict_is_remembered_for_each_card(monkeypatch):
    tried = Mock(return_value={"cudnn": "ArithmeticError: it differs", "triton": ""})
    monkeypatch.setattr(self_test, "run_trials", tried)
    for card in ("one", "one", "another"):
        monkeypatch.setattr(torch.cuda, "get_device_name", Mock(return_value=card))
        assert self_test.passed_levers(CPU, torch.bfloat16, ("cudnn", "triton")) == ("triton",)
    assert tried.call_count == 2
    tried.return_value = {"cudnn": "", "triton": "RuntimeError: Failed to find C compiler"}
    for _ in range(2):  # that can be mended, so it is tried again
        assert self_test.passed_levers(CPU, torch.float16, ("cudnn", "triton")) == ("cudnn",)
    assert tried.call_count == 4


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the GPU here works")
def test_a_gpu_that_cannot_run_is_passed_over_unless_it_is_asked_for(monkeypatch, rcnn, quick):
    assert "The device cuda cannot be used" in rcnn(*quick, "--device", "cuda", status=2).err
    monkeypatch.setattr(runtime, "_gpu_count", lambda: 1)
    assert runtime.choose_device("auto") == CPU
