"""Help, and what the program answers to a command or an option that it does not have."""

import re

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
