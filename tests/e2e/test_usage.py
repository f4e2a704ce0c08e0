"""Help, and what the program answers to a command or an option that it does not have."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from rcnn_cli.commands.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_a_plain_usage_line_and_examples_of_options_that_exist(command, rcnn):
    text = rcnn(command, "--help").out
    usage = " ".join(text.partition("\n\n")[0].split())
    assert re.fullmatch(
        rf"Usage: rcnn {command} \[OPTIONS\] (\[?MODEL\]? |A B )?(PATH\.\.\. )?\[KEY VALUE\]\.\.\.", usage
    )
    examples = re.findall(rf"^ +rcnn {command} (.*)", text, re.MULTILINE)
    used = {word for example in examples for word in example.split() if word.startswith("-")}
    assert examples
    assert used <= set(re.findall(r"(?<=\s)--?[\w-]+", text.partition("Options:")[2]))


def test_the_list_of_commands_is_not_cut_short_and_there_is_a_version(rcnn):
    assert "..." not in rcnn("--help").out.partition("Commands:")[2]
    assert re.fullmatch(r"rcnn \d+\.\d+\.\d+, on torch 2\.\S+\n", rcnn("--version").out)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("train --epochs 3", "no option --epochs. Add SOLVER.EPOCHS N."),
        ("train --batch_size=4", "no option --batch_size. A batch is NUM_GPUS times"),
        ("check --dta here", "Did you mean --data?"),
        ("predict --wts model.pkl photos", "no option --wts. A model goes straight after"),
        ("eval model.pkl -x", "no option -x. See --help."),
    ],
)
def test_an_option_that_does_not_exist_is_answered_with_what_does(typed, said, rcnn):
    assert said in rcnn(*typed.split(), status=2).err


def test_a_command_of_another_tool_is_answered_with_ours(rcnn):
    assert "Use `rcnn eval`" in rcnn("test", status=2).err


def test_the_commands_that_need_no_model_do_not_import_pytorch(shapes):
    Path("found.json").write_text('[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.5}]')
    commands = [
        ["check", "--data", shapes],
        ["convert", "--data", shapes, "--format", "yolo", "-o", "converted"],
        ["eval", "--detections", "found.json", "--data", shapes / "val.json"],
    ]
    code = (
        "import atexit, sys; from rcnn_cli.commands.main import program; "
        "atexit.register(lambda: print('has torch:', 'torch' in sys.modules)); program()"
    )
    for command in commands:
        ran = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True, check=True)
        assert ran.stdout.endswith("has torch: False\n")
