"""The trials tell right from wrong, and their verdicts last as long as they should."""

import re
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from rcnn_cli.ops import conv
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.runtime import self_test, self_test_child
from tests.support import CPU

FAST_PATHS = ("cudnn", "triton", "products", "graphs")
MINUTE, DAY = 60, 24 * 3600


@pytest.fixture
def child(monkeypatch, tmp_path):
    """In place of the process that runs the trials. It fails those in its `faults`, and lists those it has `tried`."""

    def run(command, **_):
        said = ""
        for check in command[command.index("cpu") + 3 :]:
            run.tried.append(check)
            if check in run.faults:
                return Mock(returncode=1, stdout=said.encode(), stderr=run.faults[check].encode())
            said += f"passed {check}\n"
        return Mock(returncode=0, stdout=said.encode(), stderr=b"")

    run.faults, run.tried = {}, []
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    monkeypatch.setattr(self_test, "subprocess", Mock(run=run))
    return run


def passed(dtype=torch.bfloat16):
    return self_test.passed_fast_paths(CPU, dtype, FAST_PATHS)


def test_the_trial_of_convolutions_tells_right_from_wrong():
    self_test_child.check_convolutions(Kernels(), torch.randn)
    forgetful = Kernels(conv=lambda x, weight, bias, *rest: conv.conv(x, weight, bias * 0, *rest))
    with pytest.raises(ArithmeticError, match="a convolution differs"):
        self_test_child.check_convolutions(forgetful, torch.randn)


def test_a_trials_gradient_over_a_real_batch_fits_fp16():
    bias = torch.full((1,), 4.0, dtype=torch.float16)
    _, gradient = self_test_child._with_gradients(lambda bias: bias.expand(8, 200, 336), bias)
    assert gradient.isfinite()


def test_a_convolution_that_does_not_repeat_fails_its_trial():
    noisy = Kernels(conv=lambda *inputs: conv.conv(*inputs) + torch.rand(()) / 1000)
    with pytest.raises(ArithmeticError, match="does not repeat"):
        self_test_child.check_convolutions(noisy, torch.randn)


def test_the_trial_of_a_step_notices_an_inflated_roi_align_gradient(monkeypatch):
    self_test_child.check_step(Kernels(), torch.randn)

    def inflated(*inputs):
        pooled = Kernels().roi_align(*inputs)
        return 3 * pooled - 2 * pooled.detach()

    ways, build = [Kernels(), Kernels(roi_align=inflated)], self_test_child.build_detector
    monkeypatch.setattr(self_test_child, "build_detector", lambda config: build(config).with_kernels(ways.pop()))
    with pytest.raises(ArithmeticError, match="a training step differs from the CPU's"):
        self_test_child.check_step(Kernels(), torch.randn)


def test_a_verdict_holds_for_one_precision_on_one_machine(child, monkeypatch):
    assert (passed(), passed(), child.tried) == (FAST_PATHS, FAST_PATHS, [*FAST_PATHS])
    passed(torch.float16)
    monkeypatch.setattr(self_test.platform, "platform", lambda: "another")
    passed()
    assert child.tried == [*FAST_PATHS] * 3


def test_a_failed_lever_takes_only_those_that_need_it_and_names_a_file_that_exists(child, caplog):
    child.faults["cudnn"] = "ArithmeticError: it differs"
    assert passed() == passed() == ("triton", "graphs")
    assert child.tried == ["cudnn", "triton", "graphs"]
    assert Path(re.search("Not using cudnn or products, .* Delete (.*) to test", caplog.text)[1]).exists()


@pytest.mark.parametrize(
    ("fault", "stands", "is_over"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory", None, 0),
        ("TooSlow: a ResNet stage takes 1.3 times as long", 50 * MINUTE, 70 * MINUTE),
        ("ArithmeticError: a lateral connection differs", 20 * DAY, 40 * DAY),
    ],
)
def test_a_fault_that_a_busy_card_can_cause_does_not_stand_for_long(fault, stands, is_over, child, monkeypatch):
    child.faults["products"] = fault
    assert "products" not in passed()
    child.faults.clear()
    for later, expected in ((stands, False), (is_over, True)):
        if later is not None:
            monkeypatch.setattr(self_test, "time", Mock(time=Mock(return_value=time.time() + later)))
            assert ("products" in passed()) == expected


def test_installing_a_compiler_has_triton_tried_again(child, monkeypatch):
    child.faults["triton"] = "RuntimeError: Failed to find C compiler"
    monkeypatch.setattr(self_test.shutil, "which", lambda _: None)
    assert (passed(), passed(), child.tried) == (("cudnn",), ("cudnn",), ["cudnn", "triton"])
    child.faults.clear()
    monkeypatch.setattr(self_test.shutil, "which", lambda name: name)
    assert passed() == FAST_PATHS


def test_a_failed_trial_is_reported_by_its_first_error(child):
    child.faults["graphs"] = (
        "Traceback (most recent call last):\n    raise ValueError(x)\nRuntimeError: the cause\n"
        "torch.AcceleratorError: its consequence\nSearch for `cudaErrorStreamCaptureInvalidated' in the manual\n"
    )
    faults = self_test.run_checks(CPU, torch.float32, ("cudnn", "graphs"), {})
    assert faults == {"cudnn": "", "graphs": "RuntimeError: the cause"}
