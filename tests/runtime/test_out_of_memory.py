"""Telling a lack of memory from other errors."""

import pytest

from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise


def test_cudnns_lack_of_an_algorithm_is_passed_on_and_other_errors_are_not_taken_for_a_lack_of_memory():
    assert "try --plain" in out_of_memory_or_raise(
        RuntimeError("GET was unable to find an engine to execute this computation")
    )
    with pytest.raises(RuntimeError, match="mismatch"):
        out_of_memory_or_raise(RuntimeError("size mismatch"))
