"""The training loop. Any number of processes run it together, and the main one also writes the run's folder."""

import math
import time
from collections import deque
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from itertools import islice, repeat

import numpy as np
from torch import Tensor

from rcnn_cli.data.loading.loader import load_batches, worker_count
from rcnn_cli.data.loading.regions import with_decoded_copies
from rcnn_cli.data.loading.sampler import TrainingSampler
from rcnn_cli.evaluation.evaluate import evaluate, validation_loss
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import InputError, RunError, first_few
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.seeding import seeded
from rcnn_cli.runtime.async_copy import AsyncCopy
from rcnn_cli.runtime.cuda_graphs import retry_after_release
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.structures import Batch
from rcnn_cli.training.diagnostics import divergence, warn_of_rate
from rcnn_cli.training.logger import RunLogger
from rcnn_cli.training.lr_schedule import learning_rate
from rcnn_cli.training.run_folder import Record, Snapshot, iterations_done
from rcnn_cli.training.setup import Job
from rcnn_cli.training.signals import StopRequest
from rcnn_cli.training.step import ControlFlags, Step
from rcnn_cli.weights.checkpoint import on_host
from rcnn_cli.weights.types import Tensors

_MOST_OVERFLOWS = 30  # in a row; by then the loss scale is a billionth of what it was


def _restore(state: Tensors, job: Job) -> None:
    """Copy the job's starting tensors into `state`.

    Two kinds may be absent: the optimizer's, before the first step, and the loss scale, if the run was not in fp16.
    """
    saved = job.start.tensors
    needed = [name for name in state if name.startswith("model.") or (job.start.done and name != "loss_scale")]
    if unfit := [name for name in needed if name not in saved or saved[name].shape != state[name].shape]:
        raise InputError(
            f"The snapshot of iteration {job.start.done:,} lacks {first_few(unfit)}, or has it in another shape. "
            f"Delete it from {job.folder / 'snapshots'} to go on from the one before."
        )
    for name in state.keys() & saved.keys():
        state[name].copy_(saved[name])


class Trainer:
    def __init__(
        self, job: Job, runtime: Runtime, scoring: Runtime, process_group: ProcessGroup, stop: StopRequest
    ) -> None:
        self.job, self.config, self.process_group, self.stop = job, job.config, process_group, stop
        self.runtime, self.scoring = runtime, scoring
        self.step = Step(build_detector(job.config, job.own.parts, initialise=False), runtime, process_group)
        _restore(self.step.state(), job)
        self.step.groups_per_microbatch = job.start.groups_per_microbatch.get(
            runtime.device.type, self.step.groups_per_microbatch
        )
        self.sampler = TrainingSampler(job.data.train.images.sizes, job.config)
        self.logger = RunLogger(job, runtime, process_group.is_main)
        self.line = job.start.line  # of the last iteration whose outcome is known
        self.lag = int(runtime.device.type == "cuda")  # a GPU is kept this many steps ahead of what is known
        self.pending_steps: deque[AsyncCopy[Tensor]] = deque()
        self.failure: RunError | None = None
        self.overflows = 0
        self.saved_at = time.monotonic()
        self.clock = 0.0

    @property
    def done(self) -> int:
        return iterations_done(self.line)

    def run(self) -> Record | None:
        """Train to the end. Return the result on rank 0, and None on the others."""
        warn_of_rate(self.config)
        with closing(self.logger):
            # A snapshot is saved before its iteration's evaluation, which may therefore still be due.
            if not self.process_group.broadcast(self.logger.rewind(self.line)) and self._is_time_to_evaluate(self.done):
                self._evaluate()
            if not self._is_over():
                self._iterate()
        result = None
        if self.process_group.is_main:
            with self.step.average.in_the_model():
                result = self.logger.finish(self.step.model, self.line, self.scoring)
        if self.stop():  # too late to save any work, but the caller must not go on to its next run
            raise KeyboardInterrupt
        return result

    def _iterate(self) -> None:
        """Take the remaining steps, and save, evaluate or stop between them."""
        train = self.config.TRAIN
        self.clock = time.perf_counter()
        with closing(self._batches()) as batches:
            for iteration, batch in zip(range(self.done, self.config.SOLVER.MAX_ITER), batches):
                is_stopping = self.stop() or self.failure is not None
                is_due = time.monotonic() - self.saved_at > 60 * train.SNAPSHOT_MINUTES
                with self._repeatable(iteration):
                    self.pending_steps.append(self.step(batch, iteration, ControlFlags(stop=is_stopping, save=is_due)))
                should_stop, should_save = self._log_finished_steps(keep=self.lag)
                should_stop |= self.process_group.size == 1 and self.stop()
                should_save |= (iteration + 1) % max(1, train.SNAPSHOT_ITERS // self.config.NUM_GPUS) == 0
                should_evaluate = self._is_time_to_evaluate(iteration + 1)
                if should_stop or should_save or should_evaluate:
                    should_stop |= self._log_finished_steps(keep=0).stop
                    self._save()
                if should_stop:
                    # A scheduler's signal reaches the loaders too, and their end is then no failure.
                    failures = self.process_group.gather(None if self.stop() else self.failure)
                    raise next(filter(None, failures), KeyboardInterrupt())
                if should_evaluate:
                    self._evaluate()
                    if self._is_over():
                        return

    def _repeatable(self, iteration: int) -> AbstractContextManager[None]:
        """A user's part may draw from PyTorch's generator, for dropout. It must draw the same after resuming."""
        if not self.job.own.parts.names():
            return nullcontext()
        seed = np.random.SeedSequence([self.config.RNG_SEED, iteration, self.process_group.rank]).generate_state(1)
        return seeded(int(seed[0]), self.runtime.device)

    def _batches(self) -> Generator[Batch | None, None, None]:
        """This process's groups of each batch."""
        config = self.config
        start, stop = (group * config.TRAIN.IMS_PER_BATCH for group in self.process_group.share_of(config.NUM_GPUS))
        if start == stop:
            yield from repeat(None)
        specs = (self.sampler(iteration).rows(start, stop) for iteration in range(self.done, config.SOLVER.MAX_ITER))
        to_device = self.runtime.to_device(config)
        workers = worker_count(config, self.runtime.device, self.process_group.local_size)
        train = self.job.data.train
        with (
            with_decoded_copies(train, self.job.folder / ".decoded")
            if config.is_tiled
            else nullcontext(train) as train,
            closing(load_batches(train, specs, self.job.own.load_example, config, workers)) as host_batches,
        ):
            # Should loading fail, these are enough to go on with until everyone has heard, and saved.
            ahead = deque(islice(host_batches, self.lag + 1))
            while ahead:
                try:
                    ahead.extend(islice(host_batches, 1))
                except RunError as error:
                    self.failure = error
                with self.runtime.active():
                    batch = retry_after_release(partial(to_device, ahead.popleft()), self.runtime.device)
                yield batch

    def _log_finished_steps(self, keep: int) -> ControlFlags:
        """Log all but the last `keep` steps. Return the flags that any process raised in them."""
        heard = ControlFlags()
        while len(self.pending_steps) > keep:
            losses, norm, flags = self.step.outcome(self.pending_steps.popleft())
            self.overflows = 0 if math.isfinite(norm) else self.overflows + 1
            if not math.isfinite(sum(losses.values())) or self.overflows > _MOST_OVERFLOWS * self.step.scales_loss:
                raise divergence(self.job, self.sampler(self.done), self.done, losses, self.runtime)
            before = self.clock
            self.clock = time.perf_counter()
            self.line = {
                "iteration": self.done,
                "loss": sum(losses.values()),
                **losses,
                "lr": learning_rate(self.done, self.config.SOLVER),
                "gradient_norm": norm if math.isfinite(norm) else None,
                "seconds": self.line.get("seconds", 0.0) + self.clock - before,
            }
            self.logger.add(self.line)
            heard = ControlFlags(heard.stop or flags.stop, heard.save or flags.save)
        return heard

    def _save(self) -> None:
        if not self.step.parameters.flat.isfinite().all():
            raise divergence(self.job, self.sampler(self.done - 1), self.done - 1, {}, self.runtime)
        self.logger.save(
            Snapshot(self.step.state(), self.line, {self.runtime.device.type: self.step.groups_per_microbatch})
        )
        self.saved_at = time.monotonic()

    def _is_time_to_evaluate(self, done: int) -> bool:
        period = self.config.TEST.EVAL_PERIOD
        return done >= self.config.SOLVER.MAX_ITER or (done > 0 and period > 0 and done % period == 0)

    def _evaluate(self) -> None:
        model, val = self.step.model, self.job.data.val
        if self.job.own.parts.names() and self.process_group.size > 1:
            # A user's batch norm has other statistics in each process, and it is rank 0's that are saved.
            buffers = dict(model.named_buffers())
            for name, value in self.process_group.broadcast(on_host(buffers)).items():
                buffers[name].copy_(value)
        with self.step.average.in_the_model():
            scores = evaluate(InferenceRunner(model, self.scoring), val, self.process_group, should_stop=self.stop)
            if self.process_group.is_main:
                loss = validation_loss(model, val, self.runtime, self.job.own.load_example)
                self.logger.add_scores(self.line | {"val_loss": loss}, scores, model)
        self.clock = time.perf_counter()

    def _is_over(self) -> bool:
        return self.done >= self.config.SOLVER.MAX_ITER or self.process_group.broadcast(
            self.logger.is_out_of_patience()
        )
