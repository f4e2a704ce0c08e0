"""Other people's networks as backbones: a user's own, and timm's."""

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import rcnn_cli
from rcnn_cli.config.merge import Request
from rcnn_cli.config.parse import read_layers
from rcnn_cli.messages import InputError
from rcnn_cli.model.backbone.simple_pyramid import SimplePyramid
from rcnn_cli.model.build import build_detector
from rcnn_cli.model.own_parts import own_parts, with_own_backbone
from rcnn_cli.weights.convert.timm import from_timm, timm_name_of
from tests.support import FAMILY, demo_config, random_batch

OWN = {"MODEL.CONV_BODY": "python"}


class Pooled(nn.Module):
    pixel_means, pixel_stds = (1, 2, 3), (4, 5, 6)

    def __init__(self, strides=(4, 8, 16, 32)):
        super().__init__()
        self.strides, self.true_strides, self.channels = strides, strides, [8] * len(strides)
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Dropout(0.5))

    def forward(self, x):
        return [F.avg_pool2d(self.layers(x), stride) for stride in self.true_strides]


def detector_on(net, *layers):
    return build_detector(demo_config(OWN, *layers), own_parts(net, None, seed=0))


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (2, 4, 8, 16, 16, 32), (16,), (4, 8), (32,)])
@pytest.mark.parametrize("kind", ["mask", "retinanet"])
def test_each_level_has_its_stride_and_the_precision_of_the_pixels(strides, kind):
    model = detector_on(Pooled(strides), FAMILY[kind])
    batch = random_batch(model.config, dtype=torch.bfloat16, canvas=(160, 128))
    sides = [(16, 20), (8, 10), (4, 5), (2, 3), (1, 2)] if kind == "retinanet" else [(32, 40), (16, 20), (8, 10)]
    assert [(level.dtype, *level.shape[1:]) for level in model.features(batch)] == [
        (torch.bfloat16, 32, *each) for each in sides
    ]
    assert isinstance(model.fpn, SimplePyramid) == (len(strides) < 3)
    sum(model.losses(batch).values()).backward()
    assert model.body.net.layers[0].weight.grad.abs().sum() > 0


def test_batch_norms_keep_their_statistics_and_dropout_is_for_training_alone():
    model = detector_on(Pooled()).train()
    batch, inference = random_batch(model.config), model.fused_for_inference(torch.float32)
    assert not torch.equal(model.features(batch)[0], model.features(batch)[0])
    assert torch.equal(inference.features(batch)[0], inference.features(batch)[0])
    assert model.body.net.layers[1].running_mean.tolist() == [0] * 8


def test_a_backbone_is_fed_as_it_asks_and_takes_the_place_of_the_download():
    request = with_own_backbone(Request(tuple(read_layers("finetune")), {}), own_parts(Pooled, None, seed=0))
    config = request.build()
    assert (config.PIXEL_MEANS[0][0], config.PIXEL_STDS, config.TRAIN.WEIGHTS) == ((1, 2, 3), (4, 5, 6), "")


def test_strides_that_are_wrong_or_missing_are_refused():
    mistaken = Pooled()
    mistaken.strides = (2, 4, 8, 16)
    with pytest.raises(InputError, match=r"should turn .* \[\(8, 144, 176\).* but it gives \[\(8, 72, 88\)"):
        detector_on(mistaken)
    with pytest.raises(InputError, match=r"also needs \[4\].*FPN.RPN_MIN_LEVEL 3 FPN.ROI_MIN_LEVEL 3"):
        detector_on(Pooled((8, 16, 32)))


@pytest.mark.parametrize("name", ["test_efficientnet.r160_in1k", "test_vit.r160_in1k"])
def test_a_network_of_timms_starts_from_its_file_and_then_needs_none(name, rcnn, quick, tmp_path, monkeypatch):
    classifier = timm.create_model(name).eval()
    save_file(classifier.state_dict(), "theirs.safetensors")
    monkeypatch.setattr("rcnn_cli.files.downloads._from_hub", lambda _: tmp_path / "theirs.safetensors")
    rcnn(*quick, "-o", "run", f"TRAIN.WEIGHTS=hf://timm/{name}", "TRAIN.FREEZE_AT=2", "SOLVER.BASE_LR=1e-4")
    (tmp_path / "theirs.safetensors").unlink()
    detector = rcnn_cli.load("run", "cpu")
    means, stds = ([255 * value for value in classifier.pretrained_cfg[key]] for key in ("mean", "std"))
    assert (detector.config.PIXEL_MEANS[0][0], detector.config.PIXEL_STDS) == (
        pytest.approx(means),
        pytest.approx(stds),
    )

    pixels = torch.randn(1, 3, 160, 160)
    theirs = classifier.forward_intermediates(pixels, intermediates_only=True)
    expected = [F.layer_norm(level.movedim(1, 3), level.shape[1:2]).movedim(3, 1) for level in theirs]
    frozen = 0 if "vit" in name else 1  # the first quarter; the map of stride 4
    ours = detector.model.body(pixels)
    assert_close(ours[frozen], expected[frozen], atol=1e-4, rtol=1e-4)
    assert 0 < (ours[-1] - expected[-1]).norm() < 0.5 * expected[-1].norm()  # it has learnt, from their weights


def test_a_network_of_one_input_size_is_run_on_squares_of_that_size():
    net, pixels = (
        timm.create_model("test_vit", features_only=True, dynamic_img_size=False).eval(),
        torch.randn(2, 3, 192, 352),
    )
    ours = own_parts(net, None, seed=0).backbone(pixels)[-1]
    alone = net(pixels[1:, :, :160, 160:320])[-1]
    assert ours.shape[2:] == (12, 22)
    assert_close(
        ours[1:, :, :10, 10:20], F.layer_norm(alone.movedim(1, 3), alone.shape[1:2]).movedim(3, 1), atol=1e-4, rtol=1e-4
    )


def test_a_patch_of_14_covers_16_pixels():
    net = timm.create_model("test_vit", features_only=True, patch_size=14, img_size=140, dynamic_img_size=True)
    backbone = own_parts(net, None, seed=0).backbone
    assert (set(backbone.strides), backbone(torch.zeros(1, 3, 64, 96))[-1].shape[2:]) == ({16}, (4, 6))


@pytest.mark.parametrize(
    "name", ["hf-hub:timm/resnet18", "local-dir:.", "../x", "no_such_net", "convnext_tiny.no_such_tag"]
)
def test_a_config_can_name_only_what_timm_lists(name):
    with pytest.raises(InputError, match=r"is not supported|has no model called"):
        build_detector(demo_config({"MODEL.CONV_BODY": f"timm/{name}"}))


def test_only_plain_resnets_load_into_our_own():
    names = [
        "resnet18.a1_in1k",
        "resnext50_32x4d.a1h_in1k",
        "resnet50d.ra2_in1k",
        "resnetblur50.bt_in1k",
        "nf_resnet50",
    ]
    assert [timm_name_of(f"hf://timm/{name}") for name in names] == ["", "", *names[2:]]


def test_every_resnet_that_loads_into_our_own_is_fed_as_imagenets_are():
    ours = [timm.get_pretrained_cfg(name) for name in timm.list_pretrained() if not timm_name_of(f"hf://timm/{name}")]
    assert {(each.mean, each.std) for each in ours} == {((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


@pytest.mark.parametrize(("name", "lost"), [("test_convnext", "gamma"), ("test_efficientnet", "running_var")])
def test_a_file_that_lacks_what_starts_as_a_constant_is_refused(name, lost):
    whole = timm.create_model(name).state_dict()
    assert from_timm("file", name, whole).tensors
    with pytest.raises(InputError, match=f"no weights for .*{lost}"):
        from_timm("file", name, {key: tensor for key, tensor in whole.items() if not key.endswith(lost)})


def test_a_file_needs_its_tag_where_the_tags_are_fed_differently():
    whole = timm.create_model("mobilenetv4_conv_small").state_dict()
    with pytest.raises(InputError, match=r"mobilenetv4_conv_small\.e3600_r256_in1k"):
        from_timm("file", "mobilenetv4_conv_small", whole)
    chosen = from_timm("file", "mobilenetv4_conv_small.e3600_r256_in1k", whole)
    assert chosen.implied_settings["PIXEL_MEANS"] == (127.5,) * 3


def test_a_traced_module_keeps_what_it_declares_and_timms_go_by_their_architecture():
    traced = torch.fx.symbolic_trace(Pooled())
    traced.channels, traced.strides, traced.pixel_means = [8] * 4, (4, 8, 16, 32), torch.tensor([7, 8, 9])
    assert own_parts(traced, None, seed=0).backbone.preprocessing()["PIXEL_MEANS"] == (7, 8, 9)
    net = timm.create_model("test_convnext", features_only=True)
    assert own_parts(net, None, seed=0).names() == {"backbone": "test_convnext"}
