"""The shipped configs for one's own data: the weights that they take, what they choose, and older runs of them."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from rcnn_cli import load, train
from rcnn_cli.config.keys import NO_AUGMENTATION, flatten
from rcnn_cli.config.merge import Request
from rcnn_cli.config.parse import RECIPES, read_layers
from rcnn_cli.messages import InputError
from rcnn_cli.model.build import build_detector
from rcnn_cli.weights.load import load_for_training
from rcnn_cli.weights.load_detector import starting_weights
from rcnn_cli.weights.resolve_config import with_weights
from tests.support import slow_but, words
from tests.untrained import untrained

SHORT = {"SOLVER.MAX_ITER": 2, "TEST.EVAL_COUNT": 0, "DATA_LOADER.NUM_THREADS": 0, "TRAIN.BF16_ON_CPU": False}
NARROW = {"FPN.DIM": 16, "FAST_RCNN.MLP_HEAD_DIM": 16, "MRCNN.DIM_REDUCED": 16, "TRAIN.BATCH_SIZE_PER_IM": 16}


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the model hub, with a tiny network of timm's. It lists the addresses that were asked for."""
    asked = []

    def download(address):
        asked.append(address)
        save_file(timm.create_model(address.rpartition("/")[2]).state_dict(), "theirs.safetensors")
        return Path("theirs.safetensors")

    monkeypatch.setattr("rcnn_cli.files.downloads._from_hub", download)
    return asked


@pytest.mark.parametrize("cfg", slow_but(["finetune_small"], RECIPES))
def test_a_resnets_weights_bring_their_body(cfg):
    theirs = torchvision.models.resnet34()
    torch.save(theirs.state_dict(), "body.pth")
    request = Request(tuple(read_layers(cfg)), {"TRAIN.WEIGHTS": "body.pth", "MODEL.NUM_CLASSES": 3})
    weights = starting_weights(request.build())
    model = build_detector(with_weights(request, weights), initialise=False)
    load_for_training(model, weights, ("a", "b"))
    assert model.body.res4[5].convs[1].weight.equal(theirs.layer3[5].conv2.weight)


@pytest.mark.parametrize("lacking", ["", "stages.2."])
def test_a_file_that_lacks_layers_of_timms_network_is_refused(lacking):
    tensors = timm.create_model("test_convnext").state_dict()
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(lacking)}
    save_file(kept | {"something.weight": torch.ones(1)}, "other.safetensors")
    request = Request(tuple(read_layers("finetune")), {"MODEL.CONV_BODY": "timm/test_convnext"})
    with pytest.raises(InputError, match="is not timm's test_convnext: it has no weights for"):
        starting_weights(request.build({"TRAIN.WEIGHTS": "other.safetensors"}))


@pytest.mark.parametrize(
    ("cfg", "body"), [("finetune", "test_vit"), pytest.param("finetune_small", "test_convnext", marks=pytest.mark.slow)]
)
def test_a_recipe_trains_the_body_that_is_named_and_says_what_it_chose(cfg, body, hub, rcnn, shapes):
    small = {"MODEL.CONV_BODY": f"timm/{body}", "FIT.SCALES": (64, 96), "NUM_GPUS": 1, "MODEL.MASK_ON": True}
    ran = rcnn("train", "--cfg", cfg, "--data", shapes, "-o", "run", *words(SHORT | NARROW | small))
    assert [address.rpartition("/")[2] for address in hub] == [body]
    assert "To suit the objects' sizes, using TRAIN.SCALES (96,), TEST.SCALE 96, AUGMENT.CROP" in ran.err
    own, with_recipe = (load("run", "cpu", cfg=each).config for each in (None, cfg))
    assert own.TEST.SCALE == with_recipe.TEST.SCALE == 96
    assert own.FPN == with_recipe.FPN


def test_a_whole_detector_keeps_its_anchors_and_a_users_augment_replaces_the_recipes(shapes):
    settings = SHORT | {"TRAIN.WEIGHTS": untrained(), "TEST.SCALE": 64}
    config = load(train(shapes, "finetune_small", overrides=settings, augment=lambda sample, _: sample), "cpu").config
    assert (config.FPN.RPN_ANCHOR_START_SIZE, config.FPN.RPN_ASPECT_RATIOS) == (20, (0.5, 1, 2))
    assert flatten(config).items() >= NO_AUGMENTATION.items()


@pytest.mark.slow
def test_a_run_from_when_the_recipes_were_resnets_resumes_under_its_first_command(rcnn, shapes):
    torch.save(torchvision.models.resnet18().state_dict(), "body.pth")
    settings = SHORT | NARROW | {"TRAIN.WEIGHTS": "body.pth", "TRAIN.SCALES": 32, "TEST.SCALE": 32}
    arguments = ["--data", shapes, "-o", "run", "--json", *words(settings)]
    rcnn("train", "--cfg", "finetune_resnet_small", *arguments)
    assert "holds another run" in rcnn("train", "--cfg", "finetune_small", *arguments, status=2).err

    about = json.loads(Path("run/run.json").read_text())
    for keys in (about["asked"], about["config"]):
        for name in [name for name in keys if name.startswith(("AUGMENT.", "FIT.", "RETINANET.TOWER_INIT"))]:
            del keys[name]
    Path("run/run.json").write_text(json.dumps(about))
    for length in (3, 4):
        resumed = rcnn("train", "--cfg", "finetune_small", *arguments, f"SOLVER.MAX_ITER={length}")
        assert (resumed.json["resumed_from"], load("run", "cpu").config.SOLVER.OPTIMIZER) == (length - 1, "adamw")
    changed = rcnn("train", "--cfg", "finetune_small", *arguments, "SOLVER.BASE_LR=0.1", status=2)
    assert "SOLVER.BASE_LR was 0.0003 and is 0.1" in changed.err
