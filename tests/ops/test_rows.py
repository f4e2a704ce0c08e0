"""Running a head on the valid rows alone."""

import pytest
import torch
from torch.testing import assert_close

from rcnn_cli.ops import rows


@pytest.mark.parametrize("valid", [[[False, True], [True, False]], [[False, False]] * 2, [[True, True]] * 2])
def test_skipping_padding_changes_no_valid_row(valid):
    valid, inputs = torch.tensor(valid), torch.randn(2, 2, 3)
    assert_close(rows.on_valid_rows(torch.exp, valid, inputs)[valid], inputs.exp()[valid])
