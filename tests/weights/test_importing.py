import argparse
import base64
import hashlib
import math
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from rcnn_cli import load
from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.messages import InputError, log_to_terminal
from rcnn_cli.model.build import build_detector
from rcnn_cli.weights.checkpoint import read_tensors, write_tensors
from rcnn_cli.weights.convert.detectron_cfg import saved_settings
from rcnn_cli.weights.convert.tensor_layouts import background_first
from rcnn_cli.weights.load import load_for_training
from rcnn_cli.weights.load_detector import loaded_model
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.resolve_config import with_weights
from rcnn_cli.weights.types import Classes, Weights
from tests.detectron_models import faster_rcnn_fpn, listed_parameters, random_blobs, write_checkpoint
from tests.support import FAMILY, GOLDEN, demo_config, needs_shared, slow_but, small_coco, write_coco
from tests.torchvision_models import assert_same_detections, photograph, their_model

FASTER = "12_2017_baselines/e2e_faster_rcnn_R-50-FPN_1x.yaml"
LISTED = list(listed_parameters())


@needs_shared
@pytest.mark.parametrize(
    "name", slow_but([name for name in LISTED if re.search("e2e_mask_rcnn_R-50|keypoint|retinanet", name)], LISTED)
)
def test_every_parameter_of_detectrons_has_its_place_with_or_without_the_config(name):
    blobs = random_blobs(name)
    write_checkpoint(Path("model.pkl"), blobs)
    weights = read_weights("model.pkl")
    blobs = {blob: tensor for blob, tensor in blobs.items() if blob not in ("kps_score_w", "kps_score_b")}  # fixed
    for files in (tuple(read_layers(str(GOLDEN / "configs" / name))), ()):
        state = loaded_model(weights, Request(files, {})).state_dict()
        assert sorted(tuple(tensor.shape) for tensor in state.values()) == sorted(
            tuple(blob.shape) for blob in blobs.values()
        )
    ours, theirs = (sorted(float(tensor.double().sum()) for tensor in each.values()) for each in (state, blobs))
    assert ours == pytest.approx(theirs, abs=1e-6)


@needs_shared
@pytest.mark.parametrize("name", [name for name in listed_parameters() if "mask_rcnn" in name or "retina" in name])
def test_weights_start_as_detectrons_do(name):
    spreads = {}
    for blob, (shape, initialiser) in listed_parameters()[name].items():
        kind, _, value = initialiser.rstrip(")").partition("(")
        fans = {"xavier": math.prod(shape[1:]), "msra": math.prod(shape[:1] + shape[2:]) / 2}
        spreads[blob] = torch.full(shape, fans[kind] ** -0.5 if kind in fans else abs(float(value)))
    write_checkpoint(Path("spreads.pkl"), spreads)
    expected, model = (
        read_weights("spreads.pkl").tensors,
        build_detector(build(*read_layers(str(GOLDEN / "configs" / name)))),
    )
    for layer, tensor in model.state_dict().items():
        assert tensor.square().mean().sqrt() == pytest.approx(expected[layer].mean().item(), rel=0.1), layer


@needs_shared
def test_a_detectron_checkpoint_detects_as_its_description_says():
    blobs, picture = random_blobs(FASTER), photograph(107, 70)
    write_checkpoint(Path("model.pkl"), blobs)
    detector = load(
        "model.pkl", "cpu", overrides={"TEST.SCALE": 140, "TEST.RPN_PRE_NMS_TOP_N": 60, "TEST.RPN_POST_NMS_TOP_N": 60}
    )
    (found,), rows = detector.predict(picture), faster_rcnn_fpn(blobs, np.asarray(picture), 2, 60)
    expected = {"boxes": rows[:, :4] + torch.tensor([0, 0, 1, 1]), "scores": rows[:, 4], "labels": rows[:, 5]}
    assert_same_detections(found.boxes, found.scores, found.labels, expected)
    assert (detector.classes[0], detector.classes[-1], detector.category_ids[-1]) == ("person", "toothbrush", 90)


@needs_shared
@pytest.mark.parametrize("config", ["finetune_resnet", "e2e_faster_rcnn_R-50-C4_1x"])
def test_detectrons_imagenet_body_decides_how_it_is_fed(config):
    body = {name: blob.numpy() for name, blob in random_blobs(FASTER).items() if name.startswith(("res", "conv1"))}
    Path("R-50.pkl").write_bytes(
        pickle.dumps(body | {"conv1_b": np.ones(64, "f"), "fc1000_w": np.ones((2, 2), "f")}, 2)
    )
    weights = read_weights("R-50.pkl")
    cli_overrides = {"MODEL.NUM_CLASSES": 2, "MODEL.CONVENTIONS": "detectron"}
    model = build_detector(with_weights(Request(tuple(read_layers(config)), cli_overrides), weights), initialise=False)
    load_for_training(model, weights, ["a"])
    assert (model.config.PIXEL_ORDER, model.config.RESNETS.STRIDE_1X1, model.config.PIXEL_STDS) == (
        "BGR",
        True,
        (1, 1, 1),
    )
    res5 = model.body.res5 if config == "finetune_resnet" else model.box_head.trunk.res5
    assert_close(
        [res5[2].convs[1].weight.data, model.body.stem.bias],
        [torch.tensor(body[name]) for name in ("res5_2_branch2b_w", "res_conv1_bn_b")],
    )


@needs_shared
def test_a_caffe2_body_with_its_statistics_has_them_folded_and_a_detector_ignores_them():
    blobs, statistics = (
        random_blobs(FASTER),
        {"res_conv1_bn_rm": torch.ones(64), "res_conv1_bn_riv": torch.full((64,), 4.0)},
    )
    scale, bias = blobs["res_conv1_bn_s"], blobs["res_conv1_bn_b"]
    body = {name: blob for name, blob in blobs.items() if name.startswith(("res", "conv1"))}
    for given, expected in ((body, [scale / 2, bias - scale / 2]), (blobs, [scale, bias])):
        write_checkpoint(Path("file.pkl"), given | statistics)
        tensors = read_weights("file.pkl").tensors
        assert_close([tensors["body.stem.scale"], tensors["body.stem.bias"]], expected)


def test_the_config_in_a_detectron_checkpoint_is_read_without_running_it():
    means = base64.b64encode(np.array([1.0, 2, 3]).tobytes()).decode()
    tagged = "!!python/object/new:detectron.utils.collections.AttrDict"
    text = f"""{tagged}
dictitems:
  RPN: {tagged}
    dictitems: {{SIZES: !!python/tuple [8, 16], ON: true}}
    state: {{__immutable__: true}}
  MATLAB: !!python/object/apply:os.mkdir [ran]
  PIXEL_MEANS: !!python/object/apply:numpy.core.multiarray._reconstruct
    args: [!!python/name:numpy.ndarray '', !!python/tuple [0], b]
    state: !!python/tuple [1, !!python/tuple [1, 1, 3], f8, false, !!binary {means}]
"""
    assert saved_settings(text) == {
        "RPN.SIZES": (8, 16),
        "PIXEL_MEANS": (((1, 2, 3),),),
        "MODEL.BBOX_REG_WEIGHTS": (1, 1, 1, 1),
    }
    assert not Path("ran").exists()


def test_detectron2s_background_moves_from_last_to_first():
    theirs = {
        "box_head.classes.bias": [1, 2, 9],
        "box_head.deltas.bias": [1] * 4 + [2] * 4,
        "mask_head.logits.bias": [1, 2],
    }
    ours = background_first({name: torch.tensor(values) for name, values in theirs.items()})
    assert [tensor.tolist() for tensor in ours.values()] == [[9, 1, 2], [0] * 4 + [1] * 4 + [2] * 4, [0, 1, 2]]


@pytest.mark.parametrize(
    ("origin", "file"),
    [("resnet34", "body.pth"), ("resnext50_32x4d", "body.safetensors"), ("resnet18", "old.pt"), ("resnet18", "d2.pkl")],
)
def test_an_imagenet_body_gives_its_own_features(origin, file):
    theirs = torchvision.models.get_model(origin)
    theirs(torch.randn(4, 3, 64, 64))  # which moves the norms' statistics
    state = theirs.eval().state_dict()
    if file == "d2.pkl":  # as Detectron2's converter writes it

        def rename(name):
            name = (
                re.sub(r"layer(\d)", lambda found: f"res{int(found[1]) + 1}", name)
                if "layer" in name
                else f"stem.{name}"
            )
            return (
                re.sub(r"bn(\d)", r"conv\1.norm", name)
                .replace("downsample.0", "shortcut")
                .replace("downsample.1", "shortcut.norm")
            )

        Path(file).write_bytes(
            pickle.dumps(
                {"model": {rename(name): each.numpy() for name, each in state.items()}, "__author__": "torchvision"}
            )
        )
    elif file.endswith("safetensors"):
        save_file(state, file)
    else:
        torch.save(
            {"state_dict": {f"module.{name}": each for name, each in state.items()}},
            file,
            _use_new_zipfile_serialization=file != "old.pt",
        )
    cli_overrides = {
        "MODEL.NUM_CLASSES": 2,
        "MODEL.CONV_BODY": f"FPN.add_fpn_ResNet{origin.split('_')[0][-2:]}_conv5_body",
    }
    cli_overrides |= {"RESNETS.NUM_GROUPS": 32, "RESNETS.WIDTH_PER_GROUP": 4} if "next" in origin else {}
    weights = read_weights(file)
    ours = build_detector(
        with_weights(Request(tuple(read_layers("e2e_faster_rcnn_R-50-FPN_1x")), cli_overrides), weights),
        initialise=False,
    )
    load_for_training(ours, weights, ["a"])
    pixels = torch.randn(1, 3, 64, 96)
    assert_close(ours.body(pixels)[-1], torch.nn.Sequential(*list(theirs.children())[:8])(pixels), atol=1e-3, rtol=1e-3)
    assert ours.config.PIXEL_ORDER == "RGB"


def test_torchvisions_published_coco_files_have_old_names_91_slots_and_no_epsilon(monkeypatch):
    state = their_model("faster", 18, classes=91).state_dict()
    old = {
        name.replace("conv.0.0.", "conv.").replace(".0.weight", ".weight").replace(".0.bias", ".bias")
        if "body" not in name
        else name: each
        for name, each in state.items()
    }
    old["backbone.body.bn1.running_var"] = torch.full((64,), 1e-5)
    torch.save(old, "coco.pth")
    usual = read_weights("coco.pth")
    monkeypatch.setattr(
        "rcnn_cli.weights.convert.importers._WITHOUT_EPSILON",
        (hashlib.sha256(Path("coco.pth").read_bytes()).hexdigest()[:8],),
    )
    published = read_weights("coco.pth")
    assert_close(published.tensors["body.stem.scale"], usual.tensors["body.stem.scale"] * 2**0.5)
    detector = load("coco.pth", "cpu")
    assert [detector.classes[id - 1] for id in (1, 12, 13, 90)] == ["person", "unused_12", "stop sign", "toothbrush"]


@pytest.mark.parametrize("kind", ["mask", "retinanet"])
def test_fine_tuning_keeps_the_rows_of_classes_of_the_same_name(kind):
    trained = build_detector(demo_config(FAMILY[kind], {"RNG_SEED": 9})).state_dict()
    model = build_detector(demo_config(FAMILY[kind], {"MODEL.NUM_CLASSES": 3}))
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    load_for_training(
        model, Weights("old", "rcnn", trained, {}, ({},), Classes(("a", "C", "c"), (1, 2, 3))), ["new", "c"]
    )
    changed = {
        "mask": {"box_head.classes": 1, "box_head.deltas": 4, "mask_head.logits": 1},
        "retinanet": {"classes": 1},
    }[kind]
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[0] not in changed:
            assert tensor.equal(trained[name]), name
            continue
        now, before, old = (
            each.unflatten(0, (9 if kind == "retinanet" else 1, -1, changed[name.rpartition(".")[0]]))
            for each in (tensor, fresh[name], trained[name])
        )
        assert now[:, -1].equal(old[:, -1])
        assert now[:, -2].equal(before[:, -2])
        assert kind == "retinanet" or now[:, 0].equal(old[:, 0])  # the background, which that class is scored against


def test_a_detector_is_fine_tuned_on_other_classes_with_its_own_conventions(rcnn, shapes):
    torch.save(their_model("faster", 18).state_dict(), "theirs.pth")
    small = [
        "TRAIN.SCALES=96",
        "TEST.SCALE=96",
        "SOLVER.MAX_ITER=1",
        "TEST.RPN_POST_NMS_TOP_N=20",
        "TRAIN.BATCH_SIZE_PER_IM=16",
    ]
    ran = rcnn(
        "train", "--cfg", "finetune_resnet_small", "--data", shapes, "-o", "run", "TRAIN.WEIGHTS=theirs.pth", *small
    )
    assert "from theirs.pth, in torchvision's format. It knows 0 of the 3 classes" in ran.err
    model = build(*read_layers("run/config.yaml")).MODEL
    assert (model.CONVENTIONS, model.CLS_AGNOSTIC_BBOX_REG) == ("torchvision", False)


def test_unnamed_classes_are_the_datas_in_order_and_known_ones_go_by_name(rcnn, demo_run, tmp_path):
    torch.save(their_model("faster", 18, classes=3).state_dict(), "theirs.pth")
    data = write_coco(tmp_path, small_coco([[[1, 1, 30, 30], [9, 9, 40, 40]]]))
    assert list(rcnn("eval", "theirs.pth", "--data", data, "--json", "TEST.SCALE=64").json["bbox"]["per_class"]) == [
        "cat",
        "dog",
    ]
    assert "2 annotated classes that the model lacks (cat, dog)" in rcnn("eval", demo_run, "--data", data, status=2).err


def test_frozen_norms_with_no_weights_are_refused_with_the_fix(rcnn, shapes):
    arguments = ["train", "--data", shapes, "TRAIN.WEIGHTS", ""]
    assert "basic_gn_stem" in rcnn(*arguments, "--cfg", "finetune_resnet", status=2).err
    assert not Path("runs").exists()


class Mischief:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_file_is_ever_run(rcnn):
    Path("a.pkl").write_bytes(pickle.dumps({"blobs": {"conv1_w": Mischief()}}))
    torch.save({"conv1.weight": Mischief()}, "b.pth")
    Path("c.pkl").write_bytes(pickle.dumps({"conv1_w": np.array([None])}))
    for name in ("a.pkl", "b.pth", "c.pkl"):
        assert name in rcnn("eval", name, status=2).err
    assert not Path("ran").exists()


def test_a_file_that_is_cut_off_foreign_or_mismatched_is_refused_by_name(rcnn, demo_run, shapes):
    best = demo_run / "model_best.safetensors"
    torch.save(torchvision.models.resnet18().state_dict(), "body.pth")
    Path("arrays.pkl").write_bytes(pickle.dumps({"conv1_w": np.ones(1000, "f")}, 2))
    for whole in (best, Path("body.pth"), Path("arrays.pkl")):
        Path("cut").write_bytes(whole.read_bytes()[:-2000])
        assert "cut is cut off" in rcnn("eval", "cut", status=2).err
    torch.save({"encoder.layer.0.weight": torch.ones(1)}, "foreign.pth")
    assert "encoder.layer.0.weight" in rcnn("eval", "foreign.pth", status=2).err
    assert "only a body" in rcnn("predict", "body.pth", shapes / "images", status=2).err
    said = rcnn(
        "train", "--cfg", "e2e_faster_rcnn_R-50-FPN_1x", "--data", shapes, "TRAIN.WEIGHTS=body.pth", status=2
    ).err
    assert "body.res2.0.convs.0.weight is [64, 64, 3, 3], not [64, 64, 1, 1]" in said
    assert "FPN.add_fpn_ResNet18_conv5_body" in said
    tensors, record = read_tensors(best)
    del tensors["box_head.trunk.fc7.bias"], record["checksum"]
    write_tensors(Path("lacking.safetensors"), tensors, record)
    assert (
        "box_head.trunk.fc7.bias is missing" in rcnn("predict", "lacking.safetensors", shapes / "images", status=2).err
    )
    write_tensors(Path("later.safetensors"), load_file(best), record | {"format_version": 99})
    assert "later version" in rcnn("eval", "later.safetensors", status=2).err


def test_weights_hold_no_path_of_their_makers(rcnn, quick, shapes):
    rcnn(*quick, "-o", "run")
    assert str(shapes).encode() not in Path("run/model_best.safetensors").read_bytes()
    assert str(shapes) in Path("run/config.yaml").read_text()


def test_a_training_scripts_checkpoint_is_read_with_its_options_beside_it():
    state = torchvision.models.resnet18().state_dict()
    torch.save({"model": state, "args": argparse.Namespace(lr=0.1), "epoch": 3}, "checkpoint.pth")
    assert torch.equal(read_weights("checkpoint.pth").tensors["body.stem.weight"], state["conv1.weight"])
    torch.save(state, "newer.pth", pickle_protocol=5)
    with pytest.raises(InputError, match="Save it again"):
        read_weights("newer.pth")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such paths")
def test_weights_are_read_from_a_folder_whose_name_is_not_utf_8(demo_run):
    (folder := Path(os.fsdecode(b"caf\xe9"))).mkdir()
    shutil.copy(demo_run / "model_best.safetensors", folder)
    assert read_weights(str(folder)).classes.names == ("disc", "square", "triangle")


def test_a_box_layer_for_all_classes_carries_over_to_any_and_what_starts_afresh_is_named(capsys):
    one_class = {"MODEL.NUM_CLASSES": 2, "MODEL.CLS_AGNOSTIC_BBOX_REG": True}
    trained = build_detector(demo_config(one_class, {"RNG_SEED": 9})).state_dict()
    model = build_detector(demo_config(one_class))
    log_to_terminal()
    load_for_training(model, Weights("old", "rcnn", trained, {}, ({},), Classes(("cat",), (1,))), ["dog"])
    assert model.box_head.deltas.weight.equal(trained["box_head.deltas.weight"])
    assert "It knows 0 of the 1 class; box_head.classes start afresh." in capsys.readouterr().err


@needs_shared
def test_a_detectron_checkpoint_with_no_config_still_shows_that_each_class_has_a_box():
    write_checkpoint(Path("model.pkl"), random_blobs(FASTER))
    assert load("model.pkl", "cpu", cfg="finetune_resnet").config.MODEL.CLS_AGNOSTIC_BBOX_REG is False
