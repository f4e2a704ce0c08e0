"""Fixtures that several of these files share."""

import pytest

from tests.runs import LONGER


@pytest.fixture(scope="module")
def unbroken(rcnn, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    rcnn(*quick, *LONGER, "-o", folder)
    return folder
