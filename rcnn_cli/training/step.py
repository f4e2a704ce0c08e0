"""One iteration: the gradient of this process's groups of images, its sum over all processes, and the update."""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.messages import InputError, counted, log
from rcnn_cli.model.detector import Detector
from rcnn_cli.runtime.async_copy import AsyncCopy
from rcnn_cli.runtime.cuda_graphs import release_memory, retry_after_release
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.runtime.out_of_memory import OutOfMemory, out_of_memory_or_raise
from rcnn_cli.structures import Batch
from rcnn_cli.training.averaging import WeightAverage
from rcnn_cli.training.optimizer import OPTIMIZERS
from rcnn_cli.weights.types import Tensors

_MOST_TERMS = 64  # of the loss


class ControlFlags(NamedTuple):
    """Requests to stop or to save. They are summed with the gradient, so all processes act on them at the same step."""

    stop: bool = False
    save: bool = False


_NO_FLAGS = ControlFlags()


class Outcome(NamedTuple):
    """A step's losses and gradient norm, summed over all processes."""

    losses: dict[str, float]
    gradient_norm: float
    flags: ControlFlags  # of any process


class Step:
    def __init__(self, model: Detector, runtime: Runtime, process_group: ProcessGroup) -> None:
        self.model = model.to(runtime.device).with_kernels(runtime.kernels)
        self.config = model.config
        self.runtime, self.process_group = runtime, process_group
        self.optimizer = OPTIMIZERS[self.config.SOLVER.OPTIMIZER](model)
        self.parameters = self.optimizer.parameters
        self.average = WeightAverage(self.parameters, self.config.SOLVER.EMA_DECAY)
        # The losses and flags follow the gradient in one buffer, so that one exchange carries them all.
        sizes = [len(self.parameters.flat), _MOST_TERMS, 1, len(ControlFlags._fields)]
        self.buffer = self.parameters.flat.new_zeros(sum(sizes))
        self.gradient, self.losses, self.norm, self.flags = self.buffer.split(sizes)
        self.report = self.buffer[len(self.gradient) :]
        self.gradients = list(self.parameters.views(self.gradient).values())
        self.terms: list[str] = []
        self.scales_loss = runtime.precision == "fp16"  # whose small gradients would otherwise round to 0
        self.loss_scale = self.buffer.new_full((), 1024 if self.scales_loss else 1)
        self.groups_per_microbatch = 1 if runtime.device.type == "cpu" else self.config.NUM_GPUS
        self.forward_and_backward = runtime.replayed(self._forward_backward, model)

    def __call__(self, batch: Batch | None, iteration: int, flags: ControlFlags = _NO_FLAGS) -> AsyncCopy[Tensor]:
        """Take a step; `batch` is None in a process that has no images. `outcome` reads the result, perhaps later."""
        with self.runtime.active():
            while reason := self._accumulate(batch):
                self._halve_microbatch(batch, reason)
            for place, flag in zip(self.flags, flags):
                if flag:
                    place.fill_(1)
            self.process_group.all_reduce(self.buffer)
            self._update(iteration)
            return AsyncCopy(self.report)

    def outcome(self, sent: AsyncCopy[Tensor]) -> Outcome:
        report = sent.read()
        losses, [norm], flags = (part.tolist() for part in report.split([_MOST_TERMS, 1, len(ControlFlags._fields)]))
        # A process with no group has not seen the terms' names, and needs only their sum.
        named = dict(zip(self.terms, losses)) if self.terms else {"loss": sum(losses)}
        return Outcome(named, norm, ControlFlags(*(flag > 0 for flag in flags)))

    def _accumulate(self, batch: Batch | None) -> str | None:
        """Sum the gradients of the batch's microbatches. Return PyTorch's message if memory ran out."""
        images = self.groups_per_microbatch * self.config.TRAIN.IMS_PER_BATCH

        def from_zero() -> None:
            self.buffer.zero_()
            if batch is not None:
                for start in range(0, len(batch.pixels), images):
                    self.forward_and_backward(batch.rows(start, start + images))

        try:
            retry_after_release(from_zero, self.runtime.device)
        except (RuntimeError, MemoryError) as error:
            return out_of_memory_or_raise(error)
        return None

    def _forward_backward(self, batch: Batch) -> tuple[Tensor, ...]:
        """Forward and backward. This is what a graph holds."""
        share = len(batch.pixels) / self.config.batch_size
        losses = self.model.losses(batch)
        if not 0 < len(losses) <= _MOST_TERMS or any(loss.ndim for loss in losses.values()):
            raise InputError(f"`losses` must return from 1 to {_MOST_TERMS} terms, each a single number.")
        if misnamed := [name for name in losses if not name.startswith("loss_")]:
            raise InputError(f"The name of a loss must start with loss_, which {misnamed[0]} does not.")
        self.terms = list(losses)
        values = torch.stack([loss.float() for loss in losses.values()]) * share
        self.parameters.add_gradient(values.sum() * self.loss_scale, self.gradients)
        self.losses[: len(values)] += values.detach()
        return ()

    def _update(self, iteration: int) -> None:
        if self.scales_loss:
            self.gradient /= self.loss_scale
        norm = torch.sqrt(torch.dot(self.gradient, self.gradient), out=self.norm[0])
        if longest := self.config.SOLVER.CLIP_NORM:
            self.gradient *= (longest / norm).clamp(max=1)
        self.optimizer.update(self.gradient, self.report.sum().abs() < torch.inf, iteration)
        self.average.update(iteration)
        if self.scales_loss:  # halved on overflow, and doubled over a thousand steps without one
            self.loss_scale.mul_(torch.where(norm < torch.inf, 2 ** (1 / 1000), 0.5)).clamp_(max=65536)

    def _halve_microbatch(self, batch: Batch | None, reason: str) -> None:
        """Halve the microbatch after memory ran out. That changes the result only by rounding."""
        groups = 0 if batch is None else len(batch.pixels) // self.config.TRAIN.IMS_PER_BATCH
        if min(groups, self.groups_per_microbatch) <= 1:
            raise OutOfMemory(
                f"One group of {counted(self.config.TRAIN.IMS_PER_BATCH, 'image')} does not fit in memory. Lower "
                "TRAIN.IMS_PER_BATCH (and raise NUM_GPUS to keep the batch), TRAIN.SCALES and TRAIN.MAX_SIZE, or "
                f"TRAIN.BATCH_SIZE_PER_IM.\n{reason}"
            )
        self.groups_per_microbatch = -(-min(groups, self.groups_per_microbatch) // 2)
        log.info(
            f"The batch does not fit in memory, so it runs {counted(self.groups_per_microbatch, 'group')} at a time."
        )
        release_memory(self.runtime.device)

    def state(self) -> Tensors:
        """Everything that the next step depends on. Copying into these restores it."""
        weights = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        scale = {"loss_scale": self.loss_scale} if self.scales_loss else {}
        return weights | self.optimizer.state() | self.average.state() | scale
