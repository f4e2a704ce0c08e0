"""Write the tables of docs/configs.md from the schema and the shipped configs."""

from itertools import groupby
from pathlib import Path

from rcnn_cli.config.keys import KEYS
from rcnn_cli.config.parse import shipped_summaries

PAGE = Path(__file__).parents[1] / "docs" / "configs.md"
MARK = "<!-- What follows is written by scripts/key_reference.py. -->\n"


def page():
    lines = ["", "## Shipped configs", "", "| Name | What it is |", "| --- | --- |"]
    lines += [f"| `{name}` | {summary} |" for name, summary in shipped_summaries().items()]
    read = [name for name, key in KEYS.items() if key.description]
    for section, names in groupby(read, lambda name: name.partition(".")[0] if "." in name else "Top level"):
        lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for name in names:
            key = KEYS[name]
            default = f"{key.default:.4g}" if isinstance(key.default, float) else repr(key.default)
            choices = (
                f" One of {', '.join(f'`{value}`' for value in key.kind.values)}."
                if hasattr(key.kind, "values")
                else ""
            )
            lines.append(f"| `{name}` | `{default}` | {key.description}{choices} |")
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
