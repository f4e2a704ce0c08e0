"""One step: its microbatches, its losses and its precision."""

import pytest
import torch

from rcnn_cli.messages import RunError
from rcnn_cli.model.build import build_detector
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.runtime.distributed import ProcessGroup
from rcnn_cli.training.step import Step
from tests.support import CPU, demo_config, random_batch


@pytest.mark.parametrize(
    ("has_bf16", "options", "precision"),
    [(True, [], "bf16"), (False, [], "fp32"), (True, ["--precision", "fp32"], "fp32"), (True, ["--plain"], "fp32")],
)
def test_a_cpu_steps_in_bf16_if_it_can_and_scores_in_float32(has_bf16, options, precision, rcnn, quick, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    result = rcnn(*quick, *options, "TRAIN.BF16_ON_CPU=True", "SOLVER.MAX_ITER=2", "--json", "-o", "run").json
    assert result["precision"] == precision
    assert (
        result["metrics"]["highest_score"]
        == rcnn("eval", "run", "--device", "cpu", *options, "--json").json["highest_score"]
    )


def step_with_room_for(images, groups_per_microbatch):
    config = demo_config({"NUM_GPUS": 4, "TRAIN.IMS_PER_BATCH": 1})
    model = build_detector(config)
    losses = model.losses

    def short_of_memory(batch):
        if len(batch.pixels) > images:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses(batch)

    model.losses, step = short_of_memory, Step(model, Runtime(CPU), ProcessGroup())
    step.groups_per_microbatch = groups_per_microbatch
    return step, step.outcome(step(random_batch(config, 4), 0))


def test_a_batch_that_does_not_fit_runs_in_parts_to_the_same_result():
    (whole, expected), (parts, outcome) = step_with_room_for(4, 4), step_with_room_for(1, 4)
    assert (whole.groups_per_microbatch, parts.groups_per_microbatch) == (4, 1)
    assert outcome.losses == pytest.approx(expected.losses, rel=1e-4)
    assert (parts.gradient - whole.gradient).norm() < 1e-3 * whole.gradient.norm()


def test_a_loss_term_of_any_name_is_learnt_from_and_reported():
    config = demo_config()
    model = build_detector(config)
    weight = next(model.parameters())
    model.losses = lambda _: {"loss_novel": 3 * weight.sum()}
    step, expected = Step(model, Runtime(CPU), ProcessGroup()), 3 * weight.sum().item()
    outcome = step.outcome(step(random_batch(config), 0))
    assert outcome.losses == pytest.approx({"loss_novel": expected})
    assert outcome.gradient_norm == pytest.approx(3 * weight.numel() ** 0.5)


def test_a_group_that_does_not_fit_names_the_keys_to_lower():
    with pytest.raises(RunError, match=r"TRAIN\.IMS_PER_BATCH.*TRAIN\.SCALES"):
        step_with_room_for(0, 4)


def test_in_fp16_an_overflow_skips_the_step_and_lowers_the_loss_scale():
    config = demo_config({"TRAIN.SCALES": (64,)})
    step, batch = (
        Step(build_detector(config), Runtime(CPU, "fp16"), ProcessGroup()),
        random_batch(config, dtype=torch.float16),
    )
    before, reference = step.parameters.flat.clone(), Step(build_detector(config), Runtime(CPU), ProcessGroup())
    step.loss_scale.fill_(2.0**40)
    step(batch, 0)
    assert step.parameters.flat.equal(before)
    assert step.loss_scale == 65536
    step.loss_scale.fill_(256)
    norm = step.outcome(step(batch, 1)).gradient_norm
    assert norm == pytest.approx(reference.outcome(reference(random_batch(config), 1)).gradient_norm, rel=0.2)
    assert not step.parameters.flat.equal(before)
