"""Checkpoints as training scripts save them, and the architecture that a detector brings."""

import argparse
import collections
import datetime
import pickle
import signal
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from rcnn_cli.config.merge import Request, build
from rcnn_cli.config.parse import read_layers
from rcnn_cli.files.safe_pickle import read_pickle
from rcnn_cli.files.torch_files import read_torch
from rcnn_cli.messages import InputError
from rcnn_cli.model.build import build_detector
from rcnn_cli.weights.convert.unwrap import unwrapped
from rcnn_cli.weights.load import load_for_training
from rcnn_cli.weights.read import read_weights
from rcnn_cli.weights.resolve_config import with_weights
from tests.torchvision_models import their_model
from tests.untrained import untrained

NAMES = ["backbone.body.conv1.weight", "backbone.body.layer1.0.conv1.weight", "rpn.head.conv.weight"]
WORDS = st.lists(st.sampled_from(["module", "_orig_mod", "model", "net", "detector", "student", "0"]), max_size=4)


def state(value, prefix=""):
    return {prefix + name: torch.tensor([value]) for name in NAMES}


def assert_is_state(tensors, value):
    assert {name: tensor.item() for name, tensor in tensors.items()} == dict.fromkeys(NAMES, value)


@given(WORDS, WORDS, st.booleans())
def test_weights_are_found_under_any_keys_and_prefixes(keys, prefixes, is_body_wrapped):
    content = state(1, "".join(f"{word}." for word in prefixes))
    if is_body_wrapped:
        content = {name.replace("backbone.", "backbone._orig_mod."): each for name, each in content.items()}
    for key in keys:
        moments = {str(number): torch.ones(1) for number in range(9)}
        content = [moments, content] if key == "0" else {"optimizer": moments, key: content, "step": torch.ones(1)}
    assert_is_state(unwrapped(content, "a.pth"), 1)


@pytest.mark.parametrize(
    "content",
    [
        {"ema": state(2), "net": state(1)},
        {"best": state(2), "model": state(1)},
        {"teacher": state(1), "student": state(1)},
        {"state_dict": state(2, "model_ema.module.") | state(1, "model.") | {"criterion.weight": torch.ones(1)}},
        {"state_dict": {name: torch.ones(1) for name in NAMES[:2]} | state(1, "detector.")},
        state(1) | state(2, "ema."),
    ],
)
def test_of_several_networks_the_trained_detector_is_taken(content):
    assert_is_state(unwrapped(content, "a.pth"), 1)


def test_networks_that_differ_and_rank_alike_are_refused_by_name():
    with pytest.raises(InputError, match="several networks, under teacher, student"):
        unwrapped({"teacher": state(1), "student": state(2)}, "a.pth")


def test_a_checkpoint_that_holds_itself_is_searched_once():
    content = [state(1)]
    content += [content, content]
    assert_is_state(unwrapped(content, "a.pth"), 1)


class Options(dict):
    """A script's own class, which must be neither needed nor made."""

    def __setstate__(self, _):
        Path("ran").touch()


@pytest.mark.parametrize("is_zip", [True, False])
def test_scores_paths_and_options_beside_the_weights_are_passed_over(is_zip):
    beside = [np.float64(0.4), np.arange(12.0), np.array(["a", None]), np.int64(3), argparse.Namespace(out=Path("a"))]
    options = Options(lr=0.1)
    options.name = "mine"
    beside += [collections.defaultdict(None, a=1), torch.Size([1]), torch.device("cpu"), torch.float16, {1}, b"a"]
    beside += [options, PureWindowsPath("C:/a"), datetime.datetime(2020, 1, 1), collections.deque([1, 2], 5)]
    beside += [collections.defaultdict(list, a=[1]), np.random.get_state(), np.random.default_rng(), range(3)]  # noqa: NPY002
    torch.save({"beside": beside, "net": state(1)}, "a.pth", _use_new_zipfile_serialization=is_zip)
    assert_is_state(unwrapped(read_torch(Path("a.pth")), "a.pth"), 1)
    assert not Path("ran").exists()


def test_the_format_before_zip_gives_every_type_and_view_and_is_refused_if_cut():
    whole = torch.randn(4, 6) * 9
    tensors = {str(dtype): whole.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.long, torch.bool)}
    tensors |= {"turned": whole.T, "part": whole[1:, ::2], "one": torch.tensor(3), "none": torch.ones(0, 2)}
    weight = torch.nn.Parameter(whole)
    weight.note = tensors["turned"].note = "an attribute"
    torch.save(tensors | {"weight": weight}, "a.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_torch(Path("a.pth")), tensors | {"weight": whole}, atol=0, rtol=0)
    content = Path("a.pth").read_bytes()
    for length in range(20, len(content), 7):
        Path("a.pth").write_bytes(content[:length])
        with pytest.raises(InputError):
            read_torch(Path("a.pth"))


def test_the_format_before_zip_is_refused_if_cut_in_the_length_of_an_empty_tensor():
    torch.save(torch.ones(0), "a.pth", _use_new_zipfile_serialization=False)
    Path("a.pth").write_bytes(Path("a.pth").read_bytes()[:-3])
    with pytest.raises(InputError, match="cut off"):
        read_torch(Path("a.pth"))


def test_a_path_in_a_plain_pickle_is_read_as_text():
    Path("a.pkl").write_bytes(pickle.dumps({"out": Path("runs/a"), "ap": np.float32(0.5)}))
    assert read_pickle(Path("a.pkl")) == {"out": "runs/a", "ap": 0.5}


@pytest.mark.parametrize("call", [(exec, ("open('ran', 'w')",)), (np.savetxt, ("ran", [1]))])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_function_beside_the_weights_is_never_called(call, is_zip):
    mischief = type("Mischief", (), {"__reduce__": lambda _: call})()
    torch.save({"net": state(1), "hook": mischief}, "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(InputError, match=f"would run .*{call[0].__name__}"):
        read_torch(Path("a.pth"))
    assert not Path("ran").exists()


def started_from(source, cfg="finetune_resnet", **cli_overrides):
    weights = read_weights(source)
    config = with_weights(Request(tuple(read_layers(cfg)), {"MODEL.NUM_CLASSES": 4} | cli_overrides), weights)
    model = build_detector(config)
    load_for_training(model, weights, weights.classes.names[:3])
    return model, weights


@pytest.mark.parametrize("kind", ["faster", "mask", "c4", "retinanet"])
def test_our_own_weights_alone_bring_their_architecture_and_not_their_recipe(kind):
    model, weights = started_from(untrained(kind))
    torch.testing.assert_close(model.state_dict(), weights.tensors)
    own = build(*weights.config)
    assert (model.config.FPN, model.config.RPN, model.config.RETINANET) == (own.FPN, own.RPN, own.RETINANET)
    assert (model.config.SOLVER.OPTIMIZER, model.config.TRAIN.SCALES) == ("adamw", (800,))


def test_masks_can_be_added_and_a_config_that_describes_a_network_keeps_it():
    Path("mine.yaml").write_text("_BASE_: finetune_resnet\nMODEL: {MASK_ON: true}")
    with_masks, _ = started_from(untrained(), "mine.yaml", **{"FPN.RPN_ANCHOR_START_SIZE": 12})
    assert (with_masks.mask_head is not None, with_masks.config.FPN.RPN_ANCHOR_START_SIZE) == (True, 12)
    chosen, _ = started_from(untrained("rpn", {"FPN.DIM": 16, "FPN.RPN_ANCHOR_START_SIZE": 9}), "demo")
    assert (chosen.config.MODEL.RPN_ONLY, chosen.config.FPN.RPN_ANCHOR_START_SIZE) == (False, 20)
    assert chosen.config.FPN.DIM == 16


def test_the_widths_of_a_torchvision_head_are_read_for_training_too():
    head = TwoMLPHead(256 * 7 * 7, 48)
    theirs = their_model("faster", 18, None, box_head=head, box_predictor=FastRCNNPredictor(48, 4)).state_dict()
    torch.save({"net": theirs}, "theirs.pth")
    for cfg in ("finetune_resnet", "finetune_resnet_small"):
        assert started_from("theirs.pth", cfg)[0].box_head.trunk.fc7.weight.equal(head.fc7.weight)


@pytest.mark.parametrize(
    ("extra", "is_zip"),
    [
        ({Path("a"): 1, signal.SIGINT: {Path("b")}}, True),
        ([torch.nn.CrossEntropyLoss(), frozenset([1]), slice(2), np.float32], True),
        ([torch.__version__, datetime.datetime(2020, 1, 1), PureWindowsPath("c:/a")], False),
    ],
)
def test_keys_losses_and_versions_beside_the_weights_are_passed_over(extra, is_zip):
    torch.save({"net": state(1), "extra": extra}, "a.pth", _use_new_zipfile_serialization=is_zip)
    assert_is_state(unwrapped(read_torch(Path("a.pth")), "a.pth"), 1)
