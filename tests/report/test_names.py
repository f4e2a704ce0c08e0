"""Users' names stay text in the report, in drawings and in the terminal."""

import html.parser
from dataclasses import replace
from pathlib import Path

from matplotlib import font_manager

from rcnn_cli.report import drawing
from rcnn_cli.report.drawing import legible
from tests.scenes import TRAIN
from tests.support import small_coco, write_coco


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_page_the_pictures_and_the_terminal(rcnn):
    names = ["<script>alert(1)</script>", "[red]$x^$ 猫 {{7*7}}\x1b[2J"]
    data = write_coco(
        Path("data"), small_coco([[[5, 5, 40, 30], [50, 40, 30, 30]]] * 3, prefix="<img src=x>&", names=names)
    )
    runs = [rcnn(*TRAIN, "--data", data, "--val", data, "-o", "run")]
    runs += [rcnn(command, "--cfg", "demo", "--data", data) for command in ("check", "inspect-anchors", "dump-blobs")]
    assert not any("\x1b" in ran.out + ran.err for ran in runs)
    assert all("[red]$x^$ 猫" in ran.out for ran in runs[:3])
    page = Page(Path("run/report.html"))
    assert [tag for tag in page.tags if tag in ("script", "img", "link")] == ["script"]  # the page's own
    assert all(name in page.text for name in [*names, "<img src=x>&1.png", "Learning rate"])
    assert page.links
    assert all(link.startswith(("data:image/jpeg", "#")) for link in page.links)


def test_a_name_that_no_font_can_show_gives_way_to_its_number(monkeypatch):
    """The font that can is not on matplotlib's list, and one that is has been uninstalled."""
    listed = next(font for font in font_manager.fontManager.ttflist if font.fname.endswith("DejaVuSans.ttf"))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [replace(listed, fname="gone.ttf")])
    monkeypatch.setattr(drawing, "_system_fonts", lambda: [listed.fname])
    assert [legible(name, "class 2") for name in ("cuña блок", "a\nb", "鱼")] == ["cuña блок", "a b", "class 2"]
