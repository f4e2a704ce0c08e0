import json
import subprocess
import sys
from pathlib import Path

import pytest

from rcnn_cli.config.keys import flatten
from rcnn_cli.config.merge import build, fit_schedule, to_yaml
from rcnn_cli.config.parse import read_layers, read_overrides, shipped_configs
from rcnn_cli.config.validate import require_model
from rcnn_cli.messages import InputError
from tests.support import GOLDEN, needs_shared


def plain(config):
    return json.loads(json.dumps(flatten(config)))


def from_text(text):
    Path("mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return build(*read_layers("mine.yaml"))


@needs_shared
def test_the_defaults_are_detectrons():
    theirs, ours = json.loads((GOLDEN / "cfg_defaults.json").read_text())["keys"], plain(build())
    different = [name for name, key in theirs.items() if ours[name] != key["default"]]
    assert different == ["DATA_LOADER.NUM_THREADS", "OUTPUT_DIR"]  # neither changes a result


@needs_shared
def test_detectrons_files_resolve_as_they_did(rcnn):
    defaults, renamed = plain(build()), {"MODEL.TYPE", "FAST_RCNN.ROI_BOX_HEAD"}
    for name, expected in json.loads((GOLDEN / "cfg_resolved.json").read_text()).items():
        ours = rcnn("config", "--cfg", GOLDEN / "configs" / name, "--json").json
        assert {key: value for key, value in ours.items() if value != defaults[key] and key not in renamed} == {
            key: value for key, value in expected.items() if key not in renamed
        }
        assert [ours[key] for key in renamed] == [expected.get(key, "") for key in renamed]


@needs_shared
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.endswith("x") and "cascade" not in name])
def test_the_shipped_baselines_are_detectrons(name):
    ours, theirs = (
        plain(build(*read_layers(each)))
        for each in (name, str(GOLDEN / "configs" / "12_2017_baselines" / f"{name}.yaml"))
    )
    unread = ("FAST_RCNN.", "TRAIN.BATCH", "TEST.NMS", "FPN.MULTILEVEL_ROIS") if "rpn" in name else ()
    unread += ("TRAIN.RPN", "TEST.RPN", "FAST_RCNN.", "TRAIN.BATCH", "FPN.MULTILEVEL_ROIS") if "retina" in name else ()
    unread += (
        ("TRAIN.RPN", "TEST.RPN") if name.startswith(("fast", "mask")) else ("TRAIN.RPN_PRE",) if "rpn" in name else ()
    )
    unread += ("FAST_RCNN.ROI_BOX_HEAD",) * ("keypoint" in name)  # an older name for the same head
    places = ("DATASETS", "PROPOSAL_FILES", "OUTPUT_DIR", "MODEL.TYPE")
    assert {
        key: (ours[key], theirs[key])
        for key in ours
        if ours[key] != theirs[key] and not key.startswith(unread) and not key.endswith(places)
    } == {}


@pytest.mark.parametrize("name", shipped_configs())
def test_a_printed_config_reads_back_the_same(name):
    config = build(*read_layers(name))
    assert from_text(to_yaml(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_detectrons_dialect_as_an_editor_saves_it(encoding):
    config = from_text(
        "TRAIN:\r\n  SCALES: (640, 800)\r\n  DATASETS: ('é',)\r\nSOLVER:\r\n  BASE_LR: 1e-4\r\n  GAMMA: 1\r\n".encode(
            encoding
        )
    )
    assert (config.TRAIN.SCALES, config.TRAIN.DATASETS, config.SOLVER.BASE_LR, config.SOLVER.GAMMA) == (
        (640, 800),
        ("é",),
        1e-4,
        1.0,
    )


def test_overrides_take_either_form(rcnn):
    shown = rcnn(
        "config", "--json", "TRAIN.SCALES", "(240,)", "TRAIN.RPN_STRADDLE_THRESH", "-1", "TRAIN.USE_FLIPPED=false"
    ).json
    assert [shown[f"TRAIN.{key}"] for key in ("SCALES", "RPN_STRADDLE_THRESH", "USE_FLIPPED")] == [[240], -1, False]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("SOLVER:\n  BASE_RL: 1", "line 2: unknown key SOLVER.BASE_RL. Did you mean SOLVER.BASE_LR?"),
        ("TRAIN:\n  MAX_ITER: 1", "Did you mean SOLVER.MAX_ITER?"),
        ("TEST:\n  NMS: 7", "TEST.NMS must be a number > 0 and <= 1, not 7"),
        ("SOLVER:\n  BASE_LR: .nan", "SOLVER.BASE_LR must be"),
        ("TRAIN:\n  DATASET: x", "Use TRAIN.DATASETS"),
        ("TRAIN: [", "mine.yaml is not valid YAML"),
        ("NUM_GPUS: 1\nNUM_GPUS: 2", "set twice"),
        ("NUM_GPUS: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("_BASE_: mine.yaml", "circle"),
        ("_BASE_: nowhere.yaml", "nowhere.yaml is not a file, a run's folder or a shipped config"),
        ("NUM_GPUS: " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_000, "too large"),
        ("SOLVER: {LR_POLICY: steps_with_decay, STEPS: [5]}", "must start with 0"),
        ("TRAIN:\n  SCALES: [&a0 [1]" + "".join(f", &a{n + 1} [{f'*a{n},' * 9}]" for n in range(30)) + "]", "aliases"),
        (
            "TRAIN:\n  SCALES: [&a0 {x: 1}"
            + "".join(f", &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}" for n in range(30))
            + "]",
            "aliases",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_gets_its_cause(text, said, rcnn):
    Path("mine.yaml").write_text(text)
    assert said in rcnn("config", "--cfg", "mine.yaml", status=2).err


def test_a_length_given_outright_overrules_epochs_and_keeps_the_shares():
    layers = [{"SOLVER.EPOCHS": 3, "SOLVER.WARM_UP_FRACTION": 0.1, "SOLVER.STEP_FRACTIONS": (0, 0.5), "NUM_GPUS": 2}]
    by_epochs, outright = (
        fit_schedule(build(*layers, read_overrides(cli_overrides)), 100).SOLVER
        for cli_overrides in ([], ["SOLVER.MAX_ITER=40"])
    )
    assert (by_epochs.MAX_ITER, by_epochs.WARM_UP_ITERS, by_epochs.STEPS) == (75, 8, (0, 38))
    assert (outright.MAX_ITER, outright.WARM_UP_ITERS, outright.STEPS) == (40, 4, (0, 20))


@pytest.mark.parametrize(
    "setting",
    [
        {"FAST_RCNN.ROI_XFORM_METHOD": "RoIPoolF"},
        {"RESNETS.RES5_DILATION": 2},
        {"MODEL.CONV_BODY": "VGG16.add_VGG16_conv5_body"},
        {"MODEL.TYPE": "rfcn"},
        {"FPN.RPN_MAX_LEVEL": 7},
    ],
)
def test_what_is_not_built_is_refused_by_its_key(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        require_model(build(*read_layers("finetune"), setting))


@pytest.mark.parametrize("arguments", [["--help"], ["config"], ["train", "--help"]])
def test_help_and_config_import_neither_torch_nor_numpy(arguments):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rcnn_cli", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}
