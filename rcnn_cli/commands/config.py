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
    from rcnn_cli.config.building import to_yaml
    from rcnn_cli.config.keys import flatten
    from rcnn_cli.config.reading import shipped_summaries

    if list_shipped:
        about = shipped_summaries()
        return print_json(about) if as_json else print_table(["name", "what it is"], about.items(), left=2)
    built = o.request_of(cfg, overrides).build()
    return print_json(flatten(built)) if as_json else print(to_yaml(built), end="")
