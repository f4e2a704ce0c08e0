"""`rcnn config`."""

from typing import Annotated

from typer import Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table


def config(
    overrides: o.Overrides = None,
    cfg: o.Cfg = "finetune",
    list_shipped: Annotated[bool, Option("--list", help="List the shipped configs.")] = False,
    as_json: o.Json = False,
) -> None:
    """Print a config with every key, or list the shipped ones.

    This is the config before the data and the weights have had their say. A run's config.yaml is the one after.

    \b
    Example:
      rcnn config --cfg finetune_small SOLVER.EPOCHS 20 > mine.yaml
    """
    from rcnn_cli.config.keys import flatten
    from rcnn_cli.config.merge import to_yaml
    from rcnn_cli.config.parse import shipped_summaries

    if as_json:
        print_json(shipped_summaries() if list_shipped else flatten(o.request_of(cfg, overrides).build()))
    elif list_shipped:
        print_table(["name", "what it is"], shipped_summaries().items(), left=2)
    else:
        print(to_yaml(o.request_of(cfg, overrides).build()), end="")
