"""Matching classes by name."""

import pytest

from rcnn_cli.data.dataset import match_classes
from tests.support import small_coco, write_coco
from tests.untrained import untrained


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["Cat", "dog", "cow"], ["dog", "cat"], {"Cat": "cat", "dog": "dog"}),
        (["a", "A"], ["A", "a"], {"a": "a", "A": "A"}),
        (["a", "A"], ["a"], {"a": "a"}),
        (["Ab", "aB"], ["ab"], {}),
        (["ab"], ["Ab", "aB"], {}),
    ],
)
def test_case_is_ignored_only_where_that_has_one_meaning(names, known, expected):
    assert match_classes(names, known) == expected


def test_a_model_is_scored_on_classes_in_another_case(rcnn, tmp_path):
    data = write_coco(tmp_path, small_coco([[[10, 10, 30, 30]] * 2], names=("B", "C")))
    figures = rcnn("eval", untrained(), "--data", data, "--json").json["bbox"]["per_class"]
    assert (figures["b"]["objects"], figures["c"]["objects"]) == (1, 1)
