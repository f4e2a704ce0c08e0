"""A cascade's weights in models with other classes or stages, and the body of a DETR."""

from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch.testing import assert_close

from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.model.build import build_detector
from rcnn_cli.weights.load import load_for_training
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.resolve_config import with_weights
from tests import detectron2_models as theirs
from tests.torchvision_models import photograph
from tests.untrained import untrained

IOUS, SHARES = "FAST_RCNN.CASCADE_IOUS", "FAST_RCNN.CASCADE_SHARES_HEAD"
CASCADE = {IOUS: (0.6, 0.7)}


def started_from(source, classes, cli_overrides):
    """The model, the weights, and the tensors that the model had before it took them."""
    weights = read_weights(source)
    request = Request(tuple(read_layers("demo")), {"MODEL.NUM_CLASSES": len(classes) + 1} | cli_overrides)
    model = build_detector(with_weights(request, weights))
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    load_for_training(model, weights, classes)
    return model, weights, fresh


def test_every_stage_of_detectron2s_keeps_the_rows_of_the_classes_that_it_knows():
    shapes = theirs.their_record("cascade_mask")["shapes"]
    theirs.write_weights(Path("theirs.pkl"), shapes)
    weights = read_weights("theirs.pkl")
    baseline = tuple(read_layers("e2e_cascade_mask_rcnn_R-50-FPN_1x"))
    request = Request(baseline, {"MODEL.NUM_CLASSES": 3, "RESNETS.WIDTH_PER_GROUP": 4})
    model = build_detector(with_weights(request, weights))
    load_for_training(model, weights, ["new", "class_2"])
    Path("theirs.pkl").unlink()

    def stored(name):
        return torch.from_numpy(theirs.tensor_named(f"roi_heads.{name}.weight", shapes[f"roi_heads.{name}.weight"]))

    assert build(*weights.config).FAST_RCNN.CASCADE_IOUS == model.config.FAST_RCNN.CASCADE_IOUS == (0.6, 0.7)
    for index, stage in enumerate(model.box_head.stages()):
        assert stage.classes.weight[[0, 2]].equal(stored(f"box_predictor.{index}.cls_score")[[5, 1]])
        assert stage.deltas.weight[4:].equal(stored(f"box_predictor.{index}.bbox_pred"))
        assert stage.trunk.fc7.weight.equal(stored(f"box_head.{index}.fc2"))


@pytest.mark.parametrize("one_box", [True, False])
def test_every_stage_of_our_own_keeps_the_rows_of_the_classes_that_it_knows(one_box):
    source = untrained("faster", CASCADE, {"MODEL.CLS_AGNOSTIC_BBOX_REG": one_box})
    model, weights, fresh = started_from(source, ["c", "new"], CASCADE)
    loaded = model.state_dict()
    for stage in ("box_head", "box_head.later.0", "box_head.later.1"):
        classes, deltas = f"{stage}.classes.weight", f"{stage}.deltas.weight"
        assert loaded[classes][:2].equal(weights.tensors[classes][[0, 3]])
        assert loaded[classes][2].equal(fresh[classes][2])
        assert loaded[deltas][4:8].equal(weights.tensors[deltas][-4:])


def test_later_stages_that_the_weights_lack_start_afresh():
    model, weights, fresh = started_from(untrained("faster", {"RNG_SEED": 9}), ["猫", "b", "c"], CASCADE)
    assert len(model.box_head.later) == 2
    assert_close(model.state_dict(), fresh | weights.tensors, atol=0, rtol=0)


def test_training_says_which_stages_it_leaves_out(caplog):
    caplog.set_level("INFO", "rcnn")
    started_from(untrained("faster", CASCADE), ["b"], {IOUS: (0.6,)})
    assert "no place for the last 1 stage" in caplog.text


@pytest.mark.parametrize("override", [f"{IOUS}=()", f"{IOUS}=(0.6,)", f"{IOUS}=(0.6,0.7,0.8)", f"{SHARES}=True"])
def test_inference_refuses_other_stages_and_names_the_right_ones(override, rcnn):
    photograph(40, 30).save("photo.jpg")
    ran = rcnn("predict", untrained("faster", CASCADE), "photo.jpg", "--device", "cpu", override, status=2)
    assert f'{IOUS} "(0.6, 0.7)" {SHARES} False' in ran.err


def test_a_shared_head_runs_fewer_times_only_with_a_warning(rcnn):
    photograph(40, 30).save("photo.jpg")
    arguments = "predict", untrained("faster", CASCADE, {SHARES: True}), "photo.jpg", "--device", "cpu"
    assert "stages" not in rcnn(*arguments, "-o", "all").err
    assert f"trained with 3 stages, but {IOUS} makes it run 1" in rcnn(*arguments, "-o", "one", f"{IOUS}=()").err


def test_a_detr_gives_its_resnet_as_a_body_that_is_fed_as_torchvisions(caplog):
    caplog.set_level("INFO", "rcnn")
    resnet = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1], width_per_group=4)
    body = {name: tensor for name, tensor in resnet.state_dict().items() if not name.startswith("fc.")}
    others = ["model.encoder.layers.0.fc1.weight", "model.input_projection.weight", "class_labels_classifier.weight"]
    detr = {f"model.backbone.conv_encoder.model.{name}": tensor for name, tensor in body.items()}
    save_file(detr | {name: torch.ones(1) for name in others}, "detr.safetensors")
    save_file(body, "resnet.safetensors")

    weights = read_weights("detr.safetensors")
    assert not weights.is_detector
    assert_close(weights.tensors, read_weights("resnet.safetensors").tensors, atol=0, rtol=0)
    assert weights.implied_settings == {
        "PIXEL_ORDER": "RGB",
        "PIXEL_MEANS": pytest.approx([255 * mean for mean in (0.485, 0.456, 0.406)]),
        "PIXEL_STDS": pytest.approx([255 * std for std in (0.229, 0.224, 0.225)]),
        "RESNETS.STRIDE_1X1": False,
    }
    assert "under model.backbone.conv_encoder.model, and not the 3 tensors beside it" in caplog.text
