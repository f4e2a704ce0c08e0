"""The code in the manual's pages."""

import ast
import re

from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def extensions():
    """The classes and functions of docs/extending.md. As in a notebook, no other process can import them."""
    code = ast.parse("\n".join(blocks(ROOT / "docs" / "extending.md", "python")))
    code.body = [
        each for each in code.body if isinstance(each, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef)
    ]
    exec(compile(code, "extending.md", "exec"), scope := {"__name__": "__main__"})
    return {"backbone": scope["PlainNet"], "detector": scope["WithIouHead"], "augment": scope["upside_down"]}
