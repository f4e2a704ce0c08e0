"""The manual's own commands and code run, with the demo's network and a few steps in place of the real ones."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import rcnn_cli
from tests.manual import blocks
from tests.support import ROOT, slow_but
from tests.torchvision_models import photograph

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_hold(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", slow_but([PAGES[0], ROOT / "docs" / "python.md"], PAGES), ids=lambda page: page.name)
def test_a_pages_commands_run(page, rcnn, shapes, quick, monkeypatch):
    def train(overrides=(), train=rcnn_cli.train, **arguments):
        return train(
            **arguments | {"cfg": "demo"}, overrides={**dict(overrides), "SOLVER.MAX_ITER": 2, "TEST.EVAL_COUNT": 0}
        )

    monkeypatch.setattr(rcnn_cli, "train", train)
    shutil.copytree(shapes, "my_data")
    shutil.copy("my_data/images/val_001.jpg", "photo.jpg")
    Path("new_photos").mkdir()
    photograph(160, 128).save("new_photos/new.jpg")
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rcnn ")]
    if next((command[0] for command in commands if "runs/mine" in command), "train") != "train":
        rcnn(*quick, "--data", "my_data", "-o", "runs/mine")
    for command in commands:
        rcnn(*command, *["--cfg", "demo", "SOLVER.MAX_ITER=2", "TEST.EVAL_COUNT=0"] * (command[0] == "train"))
    exec("\n".join(blocks(page, "python")), {})
    for config in blocks(page, "yaml"):
        Path("mine.yaml").write_text(config)
        rcnn("config", "--cfg", "mine.yaml")


def test_the_key_reference_is_the_schemas():
    script = runpy.run_path(str(ROOT / "scripts" / "key_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/key_reference.py"


def test_the_tour_quotes_the_code_as_it_is():
    quoted = re.findall(r"^(.*?) +# steps? \d", (ROOT / "docs" / "tour.md").read_text("utf-8"), re.MULTILINE)
    assert quoted == [line.strip() for line in inspect.getsourcelines(rcnn_cli.FasterRcnn.losses)[0][1:-1]]
