"""What to tell the user of a run that is going wrong, or is about to."""

import math
import shlex

from rcnn_cli.config.parse import RUN_CONFIG
from rcnn_cli.config.schema import Config
from rcnn_cli.data.loading.sampler import BatchSpec
from rcnn_cli.messages import RunError, counted, duration, first_few, log
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.training.lr_schedule import learning_rate
from rcnn_cli.training.setup import Job

_RATE_AN_IMAGE = 0.02 / 16  # the COCO baselines', which scales with the batch (Goyal et al. 2017)
_ADAMW_RATE = 3e-4
_FAR_ABOVE = 6
_LONG_ON_A_CPU = 3600  # seconds


class Divergence(RunError):
    """Resuming would only meet it again."""


def warn_of_rate(config: Config) -> None:
    solver = config.SOLVER
    usual = _RATE_AN_IMAGE * config.batch_size if solver.OPTIMIZER == "sgd" else _ADAMW_RATE
    name, rate = ("LRS", max(solver.LRS)) if solver.LR_POLICY == "steps_with_lrs" else ("BASE_LR", solver.BASE_LR)
    if rate > _FAR_ABOVE * usual:
        log.warning(
            f"The learning rate (SOLVER.{name} {rate:g}) is {rate / usual:,.0f} times the usual {usual:g} for "
            f"{solver.OPTIMIZER} and a batch of {counted(config.batch_size, 'image')}. Training may diverge."
        )
    if solver.LR_POLICY.startswith("steps_with") and 0 < solver.STEPS[-1] < solver.MAX_ITER / 3:
        log.warning(
            f"SOLVER.STEPS ends at {solver.STEPS[-1]:,} of {solver.MAX_ITER:,} iterations, "
            "so most of the run is at its last rate."
        )
    if max(1, solver.MAX_ITER / 2) < solver.WARM_UP_ITERS:
        log.warning(
            f"SOLVER.WARM_UP_ITERS is {solver.WARM_UP_ITERS:,}, and the run has {solver.MAX_ITER:,} iterations, "
            "so most of it is under the full rate."
        )


def warn_of_length(seconds_left: float, config: Config, runtime: Runtime) -> None:
    if runtime.device.type == "cpu" and seconds_left > _LONG_ON_A_CPU:
        smaller = " --cfg finetune_small is made for a CPU." if config.batch_size > 2 else ""
        log.warning(
            f"On this CPU the run will take about {duration(seconds_left)}.{smaller} "
            "SOLVER.MAX_ITER sets a shorter length."
        )


def divergence(job: Job, spec: BatchSpec, iteration: int, losses: dict[str, float], runtime: Runtime) -> Divergence:
    config = job.config
    names = [job.data.train.images.names[sample.image] for sample in spec.samples]
    terms = [f"{term} is {loss}" for term, loss in losses.items() if not math.isfinite(loss)]
    largest = max(losses, key=losses.__getitem__, default=None)
    if largest is None:
        what = "the weights overflowed"
    else:
        what = ", ".join(terms) or f"the gradient is not finite, with {largest} at {losses[largest]:.3g}"
    rate = learning_rate(iteration, config.SOLVER)
    if iteration == 0 and losses:
        cause = (
            "Nothing had been learnt yet, so check TRAIN.WEIGHTS, and PIXEL_MEANS and PIXEL_STDS, which must suit them."
        )
    else:
        cause = (
            f"The likely cause is too high a learning rate ({rate:.3g} then): lower SOLVER.BASE_LR, "
            "or raise SOLVER.WARM_UP_ITERS."
        )
    if runtime.precision == "fp16":
        cause += " fp16 can also overflow: try --precision fp32."
    return Divergence(
        f"Training diverged at iteration {iteration}: {what}. No saved weights are affected.\n"
        f"The images were {first_few(names, 16)}.\n{cause}\nTo see that minibatch:\n"
        f"  rcnn dump-blobs --cfg {shlex.quote(str(job.folder / RUN_CONFIG))} --iteration {iteration}"
    )
