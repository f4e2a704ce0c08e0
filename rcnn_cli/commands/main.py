"""The `rcnn` program: its commands, and what becomes of an error."""

import atexit
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from rcnn_cli.api import COMMAND
from rcnn_cli.commands import (
    check,
    compare,
    config,
    convert,
    dump_blobs,
    evaluate,
    export,
    inspect_anchors,
    predict,
    train,
)
from rcnn_cli.commands.usage import Command, Program
from rcnn_cli.messages import InputError, RunError, first_line, log, log_to_terminal
from rcnn_cli.training.signals import interrupt_on_signals

app = typer.Typer(
    help="Train, evaluate and debug Faster R-CNN and its relatives on COCO, YOLO, VOC or LabelMe data.",
    epilog=(
        "\b\nExamples:\n  rcnn train --cfg demo\n  rcnn train --data my_data -o runs/mine\n"
        "  rcnn predict runs/mine photos"
    ),
    cls=Program,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "train": (train.train, "Train a detector, or resume a run."),
    "eval": (evaluate.evaluate, "Score a model, or a file of detections."),
    "compare": (compare.compare, "Say whether one model is better than another."),
    "predict": (predict.predict, "Detect objects in images and videos."),
    "check": (check.check, "Find the mistakes in a data set."),
    "convert": (convert.convert, "Write a data set as COCO or YOLO."),
    "inspect-anchors": (inspect_anchors.inspect_anchors, "Show how well the anchors cover the boxes."),
    "dump-blobs": (dump_blobs.dump_blobs, "Show what one training step is taught."),
    "export": (export.export, "Write a model for ONNX Runtime or torchvision."),
    "config": (config.config, "Print a config, or list the shipped ones."),
}
for name, (command, summary) in COMMANDS.items():
    app.command(
        name,
        cls=Command,
        short_help=summary,
        epilog="KEY VALUE pairs override the config, as in TEST.SCALE 600. `rcnn config` lists the keys.",
        context_settings={"ignore_unknown_options": True},
    )(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"rcnn {version('rcnn-cli')}, on torch {version('torch')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def program() -> None:
    """`main` as the whole of a process, which then spares itself the second that it takes to unload PyTorch."""
    try:
        main()
    except SystemExit as ending:
        if ending.code or sum(not thread.daemon for thread in threading.enumerate()) > 1:  # another is still at work
            raise
    atexit._run_exitfuncs()
    with suppress(OSError):  # a pipe that was closed is then reported as usual
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)


def main() -> None:
    # OpenMP's threads spin while they wait for each other, and on a busy machine they take the cores from those that
    # have work. It reads this as PyTorch is imported, which has not happened yet.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    interrupt_on_signals()
    log_to_terminal()
    command = COMMAND.set(sys.argv[1:])
    try:
        app(prog_name="rcnn")
    except (InputError, RunError) as error:
        log.error("\n".join([str(error), *getattr(error, "__notes__", [])]))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # whatever is read has a message of its own, so this is from writing
        failure = (
            f"Cannot write {error.filename or 'the results'}: {error.strerror or error}. "
            "What was saved before is intact."
        )
        log.error("\n".join([failure, *getattr(error, "__notes__", [])]))
        sys.exit(1)
    except Exception as error:
        if os.environ.get("RCNN_TRACEBACK"):
            raise
        log.error(_explained(error))
        sys.exit(1)
    finally:
        COMMAND.reset(command)


def _explained(error: Exception) -> str:
    """What to say of an error that nothing foresaw. Most are from a size that is too large for the machine."""
    from rcnn_cli.runtime.out_of_memory import out_of_memory_or_raise

    with suppress(Exception):
        if isinstance(error, RuntimeError | MemoryError):
            advice = "There is not enough memory. Lower the sizes or counts that the config sets."
            return f"{advice}\n{out_of_memory_or_raise(error)}"
    return (
        f"rcnn failed with {type(error).__name__}: {first_line(error)}\nIf no value that you gave explains that, it "
        "is a bug. To see where it happened, run the command again with RCNN_TRACEBACK=1."
    )
