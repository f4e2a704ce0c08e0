"""Capturing, replaying and memory, on the stand-in as an 8 GB card. test_gpu.py checks the values."""

import gc
import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from rcnn_cli import load
from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime import process_state
from rcnn_cli.runtime.cuda_graphs import Graphs, retry_after_release
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.step import Step
from tests import stand_in
from tests.support import ROOT, batch_of, demo_config, random_batch, random_example
from tests.untrained import untrained

pytestmark = pytest.mark.stand_in
CARD, GIB = torch.device("cuda:0"), 1 << 30


@pytest.fixture(autouse=True)
def _empty_card():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def counted(work):
    before = stand_in.counts()
    work()
    return stand_in.counts() - before


def batch(images=1):
    return random_batch(demo_config(), images, device=CARD)


def test_each_shape_runs_once_and_is_then_replayed():
    graphs = Graphs(lambda batch: (batch.pixels * 2,), CARD)
    replays = [counted(lambda n=images: graphs(batch(n)))["replays"] for images in (3, 1, 3, 2, 1, 2)]
    assert replays == [0, 0, 1, 0, 1, 1]


def test_a_replayed_step_never_waits_and_launches_little_else():
    config, runtime = demo_config(), start_runtime(Hardware())
    step, given = (
        Step(build_detector(config), runtime, ProcessGroup()),
        random_batch(config, dtype=runtime.dtype, device=CARD),
    )
    step(given, 0)
    counts = counted(lambda: step(given, 1))
    assert (counts["replays"], counts["waits"]) == (1, 0)
    assert counts["launches"] < 30


@pytest.mark.parametrize("mistake", [lambda batch: batch.pixels.sum().item(), lambda _: torch.cuda.synchronize()])
def test_a_failed_capture_falls_back_and_leaves_all_as_it_was(mistake, caplog):
    def function(batch):
        mistake(batch)
        return (batch.pixels * 2,)

    graphs, other, stream = Graphs(function, CARD), Graphs(lambda batch: (batch.pixels,), CARD), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert graphs(batch())[0].shape == batch().pixels.shape
        assert (torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()) == (stream, False)
    assert "could not be captured" in caplog.text
    counts = counted(lambda: (graphs(batch()), torch.rand(3, device=CARD), other(batch()), other(batch())))
    assert (counts["refusals"], counts["replays"]) == (0, 1)


@pytest.mark.parametrize(("failures", "replays"), [(1, [0, 0, 1, 1]), (9, [0, 0, 0, 0])])
def test_a_capture_that_runs_out_of_memory_is_tried_once_more(failures, replays):
    captures = []

    def function(batch):
        doubled = batch.pixels * 2
        if torch.cuda.is_current_stream_capturing():
            captures.append(doubled.shape)
            torch.empty(9 * GIB * (len(captures) <= failures), dtype=torch.uint8, device=CARD)
        return (doubled,)

    graphs = Graphs(function, CARD)
    assert [counted(lambda: graphs(batch()))["replays"] for _ in replays] == replays
    assert len(captures) == 2


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: CARD, partial(torch.autocast, "cuda")])
def test_a_graph_that_was_captured_in_a_host_programs_mode_replays_outside_it(mode):
    image, autocast = np.zeros((48, 64, 3), np.uint8), []
    with mode():
        detector = load(untrained())
        forward = detector.model.body.forward
        detector.model.body.forward = lambda pixels: autocast.append(torch.is_autocast_enabled()) or forward(pixels)
        detector.predict(image)
    assert counted(lambda: detector.predict(image))["replays"] == 1
    assert autocast == [False, False]


def test_a_hook_fires_in_place_of_a_replay_until_it_is_removed():
    image, detector, seen = np.zeros((48, 64, 3), np.uint8), load(untrained()), []
    detector.predict(image)
    with detector.model.rpn.objectness.register_forward_hook(lambda *call: seen.append(call[2].device)):
        assert counted(lambda: detector.predict(image))["replays"] == 0
    assert (seen, counted(lambda: detector.predict(image))["replays"]) == ([CARD] * 3, 1)


def test_no_garbage_is_collected_during_a_capture():
    collecting = []
    Graphs(lambda batch: collecting.append(gc.isenabled()) or (batch.pixels * 2,), CARD)(batch())
    assert (collecting, gc.isenabled()) == ([True, False], True)


@pytest.mark.parametrize("count", [1, 2])
def test_threads_share_detectors_while_their_host_program_uses_the_card(count):
    detectors = [load(untrained()) for _ in range(count)]

    def detect(turn):
        torch.ones(1 << 20 + turn % 5, device=CARD).sum().item()
        return detectors[turn % count].predict(np.zeros((128, 160 - 32 * (turn % 3), 3), np.uint8))

    with ThreadPoolExecutor(4) as threads:
        counts = counted(lambda: list(threads.map(detect, range(24))))
    assert counts["refusals"] == 0
    assert counts["replays"] >= 24 - 6 * count


def test_most_pictures_of_mixed_sizes_are_replayed():
    sizes = np.random.default_rng(0).integers(60, 200, (60, 2))
    detector = load(untrained())
    assert counted(lambda: detector.predict([np.zeros((*size, 3), np.uint8) for size in sizes]))["replays"] > 40


def test_work_that_does_not_fit_gets_the_graphs_memory():
    graphs = Graphs(lambda _: (torch.empty(5 * GIB, dtype=torch.uint8, device=CARD)[:1] + 1,), CARD)
    graphs(batch())
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(4 * GIB, dtype=torch.uint8, device=CARD)
    assert len(retry_after_release(lambda: torch.empty(4 * GIB, dtype=torch.uint8, device=CARD), CARD)) == 4 * GIB
    assert [counted(lambda: graphs(batch()))["replays"] for _ in range(2)] == [0, 1]


def test_finetune_keeps_its_graphs_in_little_more_memory_than_a_step_needs():
    config, runtime = build(*read_layers("finetune_resnet"), {"MODEL.NUM_CLASSES": 4}), start_runtime(Hardware())
    step, examples = (
        Step(build_detector(config, initialise=False), runtime, ProcessGroup()),
        [random_example(config, 0)] * 8,
    )
    canvases = [(1088, 800), (1024, 1024), (1344, 800)] * 3
    replays = [
        counted(lambda canvas=canvas: step(batch_of(config, examples, canvas, runtime.dtype, CARD), 0))["replays"]
        for canvas in canvases
    ]
    assert (replays[-3:], step.groups_per_microbatch) == ([1, 1, 1], 4)
    assert torch.cuda.max_memory_reserved() < 1.4 * torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(("system", "release"), [("Windows", "11"), ("Linux", "6.6.87.2-microsoft-standard-WSL2")])
def test_on_windows_a_command_is_held_to_the_memory_that_is_free(system, release, monkeypatch):
    monkeypatch.setattr(process_state.platform, "system", lambda: system)
    monkeypatch.setattr(process_state.platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3 * GIB, 7400 << 20))  # other programs have the rest
    try:
        process_state.tune_process(CARD)
        torch.empty(2 * GIB, dtype=torch.uint8, device=CARD)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(4 * GIB, dtype=torch.uint8, device=CARD)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_benchmark_counts_a_step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    inside, outside, waits, *_ = importlib.import_module("benchmark_counts").count_step("demo", 7)
    assert (inside > 10 * outside > 0, waits) == (True, 0)
