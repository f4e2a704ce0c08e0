"""Limits that follow the data or a scale, and values that are too large."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcnn_cli.config.keys import KEYS, checked, flatten
from rcnn_cli.config.limits import raised_limits
from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.data.checks.findings import Findings
from rcnn_cli.data.splits.assign import read_data
from rcnn_cli.messages import InputError
from rcnn_cli.weights.resolve_config import with_data
from tests.support import small_coco, write_coco


def test_limits_for_300_objects_an_image():
    assert raised_limits(build(*read_layers("finetune_resnet_small")), [300] * 10) == {
        "TEST.DETECTIONS_PER_IM": 450,
        "TEST.RPN_PRE_NMS_TOP_N": 2400,
        "TEST.RPN_POST_NMS_TOP_N": 1200,
        "TRAIN.RPN_PRE_NMS_TOP_N": 2400,
        "TRAIN.RPN_POST_NMS_TOP_N": 1200,
        "TRAIN.RPN_BATCH_SIZE_PER_IM": 600,
        "TRAIN.BATCH_SIZE_PER_IM": 600,
    }


@given(
    st.sampled_from(["finetune_resnet", "finetune_resnet_small", "retinanet_R-50-FPN_1x"]),
    st.lists(st.integers(0, 9000)),
)
def test_limits_only_rise_and_have_room_for_every_object(name, counts):
    before = build(*read_layers(name), {"TRAIN.RPN_PRE_NMS_TOP_N": 0})
    raised = raised_limits(before, counts)
    assert all(value > flatten(before)[key] > 0 for key, value in raised.items())
    assert raised.get("TEST.DETECTIONS_PER_IM", 100) >= max(counts, default=0)
    assert bool(raised) <= (max(counts, default=0) > 62)


@pytest.mark.parametrize(("name", "proposals"), [("FPN", 4800), ("C4", 2400)])
def test_only_under_a_pyramid_do_two_images_share_their_proposals(name, proposals):
    config = build(*read_layers(f"e2e_faster_rcnn_R-50-{name}_1x"), {"TRAIN.IMS_PER_BATCH": 2})
    assert raised_limits(config, [600] * 10)["TRAIN.RPN_POST_NMS_TOP_N"] == proposals


def test_one_crowded_image_does_not_slow_training():
    raised = raised_limits(build(*read_layers("finetune_resnet")), [5] * 99 + [900])
    assert {name.partition(".")[0] for name in raised} == {"TEST"}


@pytest.mark.parametrize(
    ("cfg", "cli_overrides", "detections", "proposals"),
    [
        ("finetune_resnet", {}, 450, 1200),
        ("finetune_resnet_small", {"TEST.DETECTIONS_PER_IM": 50}, 50, 1200),
        ("mine.yaml", {}, 450, 700),
        ("e2e_faster_rcnn_R-50-FPN_1x", {}, 100, 1000),
    ],
)
def test_the_finetune_configs_fit_the_limits_that_the_user_has_not_set(cfg, cli_overrides, detections, proposals):
    Path("mine.yaml").write_text("_BASE_: finetune_coco\nTEST: {RPN_POST_NMS_TOP_N: 700}")
    boxes = [[place % 20 * 5, place // 20 * 5, 4, 4] for place in range(300)]
    data = (str(write_coco(Path("data"), small_coco([boxes]))),)
    request = Request(tuple(read_layers(cfg)), {"TRAIN.DATASETS": data, "TEST.DATASETS": data} | cli_overrides)
    config = with_data(request.build(), request, read_data(request.build(), Findings()).train)
    assert (detections, proposals) == (config.TEST.DETECTIONS_PER_IM, config.TEST.RPN_POST_NMS_TOP_N)
    assert not config.FIT_LIMITS  # so that the run's own config repeats it


@pytest.mark.parametrize(
    ("cli_overrides", "caps", "implied"),
    [
        ({"TEST.SCALE": 640}, (533, 1066), {"TEST.MAX_SIZE"}),
        ({"TRAIN.SCALES": (160, 960)}, (1599, 533), {"TRAIN.MAX_SIZE"}),
        ({"TEST.SCALE": 640, "TEST.MAX_SIZE": 640}, (533, 640), set()),
        ({"TEST.SCALE": 160}, (533, 533), set()),
        ({"TEST.SCALE": 16000}, (533, 16384), {"TEST.MAX_SIZE"}),
    ],
)
def test_a_larger_scale_alone_takes_its_cap_along(cli_overrides, caps, implied):
    request = Request(tuple(read_layers("finetune_resnet_small")), cli_overrides)
    assert caps == (request.build().TRAIN.MAX_SIZE, request.build().TEST.MAX_SIZE)
    assert request.implied() == implied


def test_a_file_with_no_base_keeps_detectrons_cap():
    assert build({"TEST.SCALE": 800}).TEST.MAX_SIZE == 1000


def test_no_key_takes_a_number_that_a_tensor_cannot_hold():
    numeric = [name for name, key in KEYS.items() if type(key.default) in (int, float)]
    assert len(numeric) > 100
    for name in numeric:
        for value in (10**40, -(10**40), "1e39", "nan"):
            with pytest.raises(InputError, match=name):
                checked(name, value, "")
    assert checked("RNG_SEED", 2**64 - 1, "") == 2**64 - 1


@pytest.mark.parametrize(
    "setting", ["FAST_RCNN.MLP_HEAD_DIM=1024000", "NUM_GPUS=99999999", "PIXEL_RANGE=(9, 1)", r"OUTPUT_DIR='a\0'"]
)
def test_a_value_that_cannot_work_is_refused_by_its_key(setting, rcnn):
    assert f"{setting.partition('=')[0]} must be" in rcnn("config", setting, status=2).err


@pytest.mark.parametrize(
    ("error", "said"), [(MemoryError(), "not enough memory"), (OverflowError("too big"), "OverflowError: too big")]
)
def test_an_unforeseen_error_is_a_message_unless_its_traceback_is_asked_for(error, said, rcnn, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr("rcnn_cli.config.merge.to_yaml", fail)
    monkeypatch.delenv("RCNN_TRACEBACK", raising=False)
    assert said in rcnn("config", status=1).err
    monkeypatch.setenv("RCNN_TRACEBACK", "1")
    with pytest.raises(type(error)):
        rcnn("config")
