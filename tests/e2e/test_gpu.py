"""The fast path on a real GPU. `scripts/gpu-check` runs these."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from rcnn_cli import load
from rcnn_cli.config.merge import build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime.cuda_graphs import Graphs
from rcnn_cli.runtime.device import Hardware, start_runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.fast_paths import gpu_fast_paths
from rcnn_cli.training.step import Step
from tests.support import FAMILY, batch_of, demo_config, random_batch, random_example
from tests.untrained import untrained

pytestmark = pytest.mark.gpu


def test_every_lever_passes_its_self_test():
    runtime = start_runtime(Hardware("cuda"))
    assert runtime.fast_paths == gpu_fast_paths(runtime.device, runtime.dtype)


@pytest.mark.parametrize("kind", FAMILY)
def test_replayed_steps_and_detections_are_the_plain_paths(kind):
    config, results = demo_config(FAMILY[kind], {"RETINANET.INFERENCE_TH": 0.0}), []
    for plain in (False, True):
        runtime = start_runtime(Hardware("cuda", "fp32", plain))
        step, inference = (
            Step(build_detector(config), runtime, ProcessGroup()),
            InferenceRunner(build_detector(config), runtime),
        )
        outcomes = []
        for iteration in range(6):  # two shapes, each run, captured and replayed
            examples = [
                random_example(config, 2 * iteration + image, (100, 80 + 40 * (iteration % 2))) for image in range(2)
            ]
            batch = batch_of(config, examples, device=runtime.device)
            outcome = step.outcome(step(batch, iteration))
            with runtime.active():
                scores = inference._detect(batch)[1][:, 0].tolist()
            outcomes.append([*outcome.losses.values(), outcome.gradient_norm, *scores])
        results.append(torch.tensor(outcomes))
    assert_close(*results, atol=1e-3, rtol=0.03)


def test_a_failed_capture_gives_the_eager_result_and_spoils_no_other_graph():
    card = torch.device("cuda:0")
    sound = Graphs(lambda batch: (batch.pixels + 1,), card)
    waiting = Graphs(lambda batch: (batch.pixels * batch.pixels.max().item(),), card)
    batch = random_batch(demo_config(), device=card)
    for _ in range(3):
        batch.pixels.normal_()
        assert_close(sound(batch)[0], batch.pixels + 1)
        assert_close(waiting(batch)[0], batch.pixels * batch.pixels.max())
    assert (len(sound.captured), len(waiting.failed)) == (1, 1)


def test_threads_and_detectors_that_share_the_card_find_what_one_does():
    detectors = [load(untrained(), "cuda") for _ in range(2)]
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(128, 160 - 32 * (turn % 3), 3), dtype=np.uint8) for turn in range(24)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda turn: detectors[turn % 2].predict(images[turn], 0)[0].boxes, range(24)))
    assert all(map(len, together))
    assert_close(together, [detectors[0].predict(image, 0)[0].boxes for image in images], atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_demo_learns(precision, rcnn):
    result = rcnn("train", "--cfg", "demo", "--precision", precision, "--json").json
    assert (result["device"], "graphs" in result["levers"]) == ("cuda:0", True)
    assert result["metrics"]["bbox"]["AP50"] > 0.8


def test_a_resumed_run_ends_with_the_same_bits(rcnn, quick):
    steady = [*quick, "--device", "cuda", "SOLVER.LR_POLICY=step", "SOLVER.WARM_UP_ITERS=5"]
    for folder, length in (("unbroken", 20), ("resumed", 9), ("resumed", 20)):
        rcnn(*steady, "-o", folder, "SOLVER.MAX_ITER", length)
    assert_close(*(load_file(Path(run, "model_final.safetensors")) for run in ("unbroken", "resumed")), atol=0, rtol=0)


def test_a_step_through_fused_convolutions_repeats_bit_for_bit():
    """The demo's body has GroupNorm, and so makes no fused call."""
    config = build(*read_layers("finetune_resnet_small"), {"MODEL.NUM_CLASSES": 4})
    runtime, gradients = start_runtime(Hardware("cuda")), []
    for _ in range(2):
        step = Step(build_detector(config), runtime, ProcessGroup())
        for iteration in range(3):
            step(random_batch(config, dtype=runtime.dtype, device=runtime.device), iteration)
        gradients.append(step.gradient)
    assert_close(*gradients, atol=0, rtol=0)
