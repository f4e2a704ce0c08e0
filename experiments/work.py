"""Run the experiments in a queue, and add their scores to results.txt. See README.md."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent


def take(queue):
    with FileLock(queue.with_suffix(".lock")):
        first, *rest = queue.read_text().splitlines(keepends=True) or [""]
        queue.write_text("".join(rest))
    return shlex.split(first)


def scores(result):
    figures = result["metrics"]
    text = " ".join(f"{100 * figures['bbox'][name]:.1f}" for name in ("AP", "AP50", "AP75"))
    for task, name in (("segm", "mask"), ("keypoints", "keypoints")):
        text += f" {name} {100 * figures[task]['AP']:.1f}" if task in figures else ""
    return f"{text} | {result['seconds']:.0f} s {result['device']} {result['precision']}"


def main(queue, data_folder, *options):
    while words := take(Path(queue)):
        name, data, config, *overrides = words
        own, run = HERE / f"{config}.yaml", Path(queue).parent / f"{name}-{data}"
        shutil.rmtree(run, ignore_errors=True)
        arguments = ["--cfg", own if own.exists() else config, "--data", Path(data_folder, data), "-o", run, "--json"]
        command = [sys.executable, "-m", "rcnn_cli", "train", *arguments, *options, *overrides]
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        if ran.returncode:
            print(f"{name} failed on {data}: {ran.stderr[-1500:]}", flush=True)
            continue
        with (HERE / "results.txt").open("a") as results:
            print(name, data, "|", scores(json.loads(ran.stdout)), "|", config, shlex.join(overrides), file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
