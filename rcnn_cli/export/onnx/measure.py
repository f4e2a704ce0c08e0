"""How fast an exported file runs here, and how it scores beside the model that it was made from."""

import statistics
import time
from typing import Any

import torch

from rcnn_cli.data.dataset import Dataset
from rcnn_cli.evaluation.evaluate import evaluate
from rcnn_cli.inference.onnx_runner import OnnxRunner
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import counted, log, percent

_RUNS, _SECONDS = 20, 2  # whichever comes first
_NOTABLE_LOSS = 0.01
_TASKS = {"bbox": "AP", "segm": "mask AP", "keypoints": "keypoint AP"}


def latency(runner: OnnxRunner) -> tuple[dict[str, Any], str]:
    """The median time of one call, on made-up pictures of the usual size. Also that as a sentence."""
    from rcnn_cli.export.onnx.check import blotches  # needs the `onnx` extra

    config, threads = runner.config, torch.get_num_threads()
    usual = (config.TILE, config.TILE) if config.is_tiled else (config.TRAINED_SIZE or (480, 640))[::-1]
    width, height = runner.frame.size if runner.frame else usual
    image = runner.feed([blotches((width, height))])
    runner.run(image)  # the first call allocates
    times = list[float]()
    while len(times) < _RUNS and sum(times) < _SECONDS:
        started = time.perf_counter()
        runner.run(image)
        times.append(time.perf_counter() - started)
    milliseconds = 1000 * statistics.median(times)
    return {"latency_ms": milliseconds, "threads": threads}, (
        f"It takes {milliseconds:,.0f} ms here for {counted(runner.batch_size, 'picture')} of {width}x{height}, "
        f"on {counted(threads, 'thread')} of the CPU."
    )


def scores_beside(exported: OnnxRunner, original: InferenceRunner, val: Dataset) -> tuple[dict[str, Any], str]:
    """The AP of both on `val`, for each task. Also that as a sentence."""
    log.info(f"Scoring the file and the original on {counted(len(val.images), 'image')}.")
    after, before = (evaluate(runner, val).figures for runner in (exported, original))
    tasks = {task: {"exported": after[task]["AP"], "original": before[task]["AP"]} for task in _TASKS if task in after}
    said = [f"{_TASKS[task]} {percent(ap['exported'])} against {percent(ap['original'])}" for task, ap in tasks.items()]
    if any((ap["original"] or 0) - (ap["exported"] or 0) > _NOTABLE_LOSS for ap in tasks.values()):
        log.warning("The file scores over 1 AP less than the original. `rcnn compare` says whether that is chance.")
    return {"AP": tasks}, f"Beside the original, on {counted(len(val.images), 'validation image')}: {', '.join(said)}."
