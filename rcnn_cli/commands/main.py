"""The `rcnn` program: its commands, and what becomes of an error."""

import io
import signal
import sys
from collections.abc import Callable

import typer

from rcnn_cli.commands import check, config, dump_blobs, evaluate, export, inspect_anchors, predict, train
from rcnn_cli.messages import InputError, RunError, log, log_to_terminal

app = typer.Typer(
    help="Train, evaluate and debug Faster R-CNN and its relatives on COCO-format data.",
    epilog=(
        "\b\nExamples:\n  rcnn train --cfg demo\n  rcnn train --data my_data -o runs/mine\n"
        "  rcnn predict runs/mine photos"
    ),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "eval": evaluate.evaluate,
    "predict": predict.predict,
    "check": check.check,
    "inspect-anchors": inspect_anchors.inspect_anchors,
    "dump-blobs": dump_blobs.dump_blobs,
    "export": export.export,
    "config": config.config,
}
for name, command in COMMANDS.items():
    # An override's value may be a negative number, which is not an option.
    app.command(name, context_settings={"ignore_unknown_options": True})(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_to_terminal()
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
