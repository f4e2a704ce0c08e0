"""No command writes over a file that someone else made or changed."""

import os
from pathlib import Path

import pytest

from rcnn_cli.files.outputs import guard_outputs
from rcnn_cli.messages import InputError
from tests.scenes import split
from tests.support import write_coco
from tests.torchvision_models import photograph
from tests.untrained import untrained

HERE = Path()


def write(name, text):
    with guard_outputs(HERE, [name]):
        Path(name).write_text(text)


def test_a_change_is_told_by_content_and_not_by_length_or_time():
    write("a.json", "one")
    os.utime("a.json", (1, 1))
    write("a.json", "two")
    status = Path("a.json").stat()
    Path("a.json").write_text("six")
    os.utime("a.json", ns=(status.st_atime_ns, status.st_mtime_ns))
    write("b.json", "another command's")
    with pytest.raises(InputError, match=r"overwrite its a\.json"):
        write("a.json", "ten")
    Path("a.json").unlink()
    write("a.json", "ten")


def test_a_ledger_of_names_vouches_only_for_files_older_than_itself():
    Path("pictures").mkdir()
    for name, time in {"old.json": 10, "pictures/a.jpg": 10, "edited.json": 30, ".rcnn-files": 20}.items():
        Path(name).write_text("old.json\nedited.json")
        os.utime(name, (time, time))
    write("old.json", "new")
    write("pictures/a.jpg", "new")
    with pytest.raises(InputError, match=r"edited\.json"):
        write("edited.json", "new")


@pytest.mark.parametrize("name", ["detections.json", "pictures/a.jpg", "pictures/b.jpg"])
def test_predict_keeps_what_the_user_changed_or_added(name, rcnn):
    for each in ("a.png", "b.png"):
        photograph(40, 30).save(each)
    for _ in range(2):
        rcnn("predict", untrained(), "a.png", "-o", "out")
    Path("out", name).write_text("mine")
    assert f"overwrite its {name}" in rcnn("predict", "model.safetensors", "a.png", "b.png", "-o", "out", status=2).err
    assert Path("out", name).read_text() == "mine"


def test_export_keeps_a_file_that_is_not_its_own(rcnn):
    Path("mine[1].pth").write_text("mine")
    assert "overwrite its mine[1].pth" in rcnn("export", untrained(), "-o", "mine[1].pth", status=2).err


def test_no_command_overwrites_a_file_that_it_did_not_write(rcnn):
    data = write_coco(Path("data"), split(4, "p"), "boxes.json")
    assert "would overwrite its boxes.json" in rcnn("inspect-anchors", "--data", data, "-o", "data", status=2).err
    for _ in range(2):
        rcnn("inspect-anchors", "--data", data, "-o", "out")
    Path("out/train.png").touch()
    assert "would overwrite its train.png" in rcnn("check", "--data", data, "-o", "out", status=2).err
